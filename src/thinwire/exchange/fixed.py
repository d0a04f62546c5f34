"""Streams on a graph that never changes. An agent's copies on all its links are equal, so it keeps just one."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.exchange.channel import Channel, Message
from thinwire.exchange.routes import Routes
from thinwire.exchange.wire import Exchange, Wire
from thinwire.graphs.graph import Graph
from thinwire.kernels.combine import combine
from thinwire.kernels.mixing import Mixer
from thinwire.kernels.rows import Entries, stacked

FEW_NEIGHBOURS = 4
T = TypeVar("T")


class FixedLinks:
    def __init__(self, wire: Wire, graph: Graph) -> None:
        self.wire, self._mixes, local = wire, dict[tuple[Any, ...], Channel](), wire.placement.local
        block = graph.matrix[local.start : local.stop].tocoo()
        between = block.col != block.row + local.start
        agents, neighbours = block.row[between], block.col[between]
        self.routes = Routes.of(wire.placement, agents, neighbours, np.unique(neighbours))
        self.degrees = np.bincount(agents, minlength=len(local)).tolist()
        senders, place = [*local, *self.routes.heard], np.zeros(graph.agents, np.int64)
        place[senders] = np.arange(len(senders))
        # Links stay in the order of the agents' numbers, so that sums round alike on any number of processes.
        entries = block.data[between], place[neighbours], np.cumsum([0, *self.degrees])
        self.mixer = Mixer(csr_array(entries, (len(local), len(senders))), wire.device)

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> "FixedStream":
        return FixedStream(self, Channel(self.wire, self.wire.name_stream("gossip"), compressor, context), start)

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        if (key := (name, x.shape, x.dtype)) not in self._mixes:
            self._mixes[key] = Channel(self.wire, name, Identity(), context)
        channel = self._mixes[key]
        message = channel.compress(x.clone() if self.routes.incoming else x)  # the caller may change it as we wait
        return self.share(channel, message, lambda rows: self.mixer.mix(rows.values))

    def share(self, channel: Channel, message: Message, use: Callable[[Entries], T]) -> Exchange[T]:
        """Send each agent's row to its neighbours. `use` gets the local rows, followed by those that were heard."""
        self.wire.bytes_sent += channel.cost(message, self.degrees)
        if not self.routes.incoming:
            result = use(message.rows)
            return Exchange(self.wire, lambda: result)
        rows, arrive = message.rows, channel.carry(message, self.routes)
        return Exchange(self.wire, lambda: use(stacked([rows, *arrive()])))

    def extra_rows(self, is_sparse: bool) -> int:
        return 0 if is_sparse else 4 * len(self.routes.heard)


class FixedStream:
    """A public copy `Xh` that trails each agent's row, and the running sum `M Xh` over its neighbours."""

    def __init__(self, links: FixedLinks, channel: Channel, start: Tensor) -> None:
        self._links, self._channel = links, channel
        self.public = start.clone(memory_format=torch.contiguous_format)
        # If all neighbours' copies are at hand, reading a few of them is quicker than keeping a sum. In float64 the
        # sum is kept all the same, so as to round as several processes do.
        are_few = sum(links.degrees) <= FEW_NEIGHBOURS * len(start)
        at_hand = not links.routes.incoming and are_few and start.dtype != torch.float64
        # Rounding error never leaves a running sum, and in float32 it makes long runs drift.
        self._sum = None if at_hand else torch.zeros_like(self.public, dtype=torch.float64)
        self._wait: Callable[[], object] = lambda: None
        self._sent = Entries(self.public.new_zeros(()).expand_as(start))
        self._heard: Entries | None = None
        self._due_at: int | None = None

    @property
    def is_due(self) -> bool:
        return self._due_at == self._links.wire.step

    def send(self, x: Tensor, rate: float) -> None:
        def add_to_sum(rows: Entries) -> None:
            self._heard = rows
            if self._sum is not None:
                self._links.mixer.accumulate(self._sum, rows.scaled(rate))

        self._wait()
        message = self._channel.compress(x, self.public)
        self._sent, self._wait = message.rows, self._links.share(self._channel, message, add_to_sum)
        self._sent.scaled(rate).add_to(self.public)
        self._due_at = self._links.wire.step

    def pull(self, x: Tensor, step: float) -> None:
        self._wait()
        self._due_at = None
        if self._sum is None:
            self._links.mixer.add_mixed(x, self.public, step)
        else:
            combine(x, step, self._sum, out=x)

    def mixed(self) -> Tensor:
        self._wait()
        return self._times_m(Entries(self.public)) if self._sum is None else self._sum.clone()

    def increment(self) -> Tensor:
        return self._sent.dense_copy(self.public.shape[1])

    def mixed_increment(self) -> Tensor:
        self._wait()
        return self._times_m(self._heard)

    def state_dict(self) -> dict[str, object]:
        self._links.wire.settle()
        total = self._times_m(Entries(self.public)) if self._sum is None else self._sum
        return {"public": self.public, "sum": total, "compressor": self._channel.state}

    def _times_m(self, rows: Entries | None) -> Tensor:
        total = torch.zeros_like(self.public, dtype=torch.float64)
        if rows is not None:
            self._links.mixer.accumulate(total, rows)
        return total
