"""Carries rows to the server, and their mean back."""

import numpy as np
from torch import Tensor

from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Traffic
from thinwire.kernels.rows import Entries, stacked
from thinwire.transport.base import Label

SERVER_RANK = 0


class Server:
    """Every process's way to the server. The process of rank 0 is the server too, beside holding its agents."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        placement = traffic.placement
        self._is_here = placement.rank == SERVER_RANK
        rows = np.arange(len(placement.local))
        first_agent = np.zeros_like(rows)  # which the server's process holds
        senders = np.arange(placement.agents if self._is_here else 0)
        self._routes = Routes.of(placement, rows, receivers=first_agent, senders=senders)

    def average(self, channel: Channel, rows: Tensor) -> tuple[Entries, Tensor]:
        """Send rows up. Return them as the server decodes them, and the mean that it sends back."""
        traffic = self._traffic
        width = rows.shape[1]
        message = channel.compress(rows)
        traffic.bytes_sent += channel.cost(message)
        traffic.bytes_down += rows.nbytes
        traffic.rounds_done += 2  # up, and down
        traffic.rounds = max(traffic.rounds, traffic.rounds_done)
        if traffic.placement.processes == 1:
            return message.rows, message.rows.mean(width)
        heard = channel.carry(message, self._routes)()

        if not self._is_here:
            arrive = traffic.transport.post(_down(channel), {}, {SERVER_RANK: width * rows.element_size()})
            mean = unpack_floats(arrive()[SERVER_RANK], rows.dtype, width)
            return message.rows, mean.to(rows.device)

        mean = stacked([message.rows, *heard]).mean(width)
        frames = dict.fromkeys(self._routes.incoming, pack_floats(mean))
        traffic.transport.post(_down(channel), frames, {})()
        return message.rows, mean


def _down(channel: Channel) -> Label:
    return Label(f"{channel.name}/down", channel.round)
