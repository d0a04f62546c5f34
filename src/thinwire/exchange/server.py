"""The way to the server, which is rank 0, and back."""

import numpy as np
from torch import Tensor

from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.wire import Wire
from thinwire.kernels.rows import Entries, stacked
from thinwire.transport.base import Label


class Server:
    def __init__(self, wire: Wire) -> None:
        self._wire, placement = wire, wire.placement
        rows, senders = np.arange(len(placement.local)), np.arange(placement.agents if placement.rank == 0 else 0)
        self._routes = Routes.of(placement, rows, np.zeros_like(rows), senders)

    def average(self, channel: Channel, rows: Tensor) -> tuple[Entries, Tensor]:
        """Send rows up. Returns them as the server decodes them, and the mean that it sends back."""
        wire, message, d = self._wire, channel.compress(rows), rows.shape[1]
        wire.bytes_sent += channel.cost(message)
        wire.bytes_down += rows.nbytes
        wire.rounds_done += 2
        wire.rounds = max(wire.rounds, wire.rounds_done)
        heard = channel.carry(message, self._routes)()
        if self._routes.outgoing:
            data = wire.transport.post(_down(channel), {}, {0: d * rows.element_size()})()[0]
            return message.rows, unpack_floats(data, rows.dtype, d).to(rows.device)
        mean = stacked([message.rows, *heard]).mean(d)
        if heard:
            wire.transport.post(_down(channel), dict.fromkeys(self._routes.incoming, pack_floats(mean)), {})()
        return message.rows, mean


def _down(channel: Channel) -> Label:
    return Label(f"{channel.name}/down", channel.round)
