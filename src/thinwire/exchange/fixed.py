"""Runs streams on a graph that never changes.

This is the cheap case of `link_state.py`: an agent's public copies on all its links are equal, so it keeps just one.
`M` is `W - I`, so that `M x` is the weighted sum of the neighbours' differences from an agent's own row.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.exchange.channel import Channel, Message
from thinwire.exchange.relay_stream import FixedRelay
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.graphs.graph import Graph
from thinwire.kernels.combine import combine
from thinwire.kernels.mixing import Mixer
from thinwire.kernels.rows import Entries, stacked

FEW_NEIGHBOURS = 4
T = TypeVar("T")


class FixedLinks:
    """Knows which rows cross to which process, and the weights with which the local agents mix them."""

    def __init__(self, traffic: Traffic, graph: Graph) -> None:
        self.traffic = traffic
        self._mix_channels: dict[tuple[Any, ...], Channel] = {}
        local = traffic.placement.local
        weights = graph.matrix[local.start : local.stop].tocoo()
        is_link = weights.col != weights.row + local.start
        agents = weights.row[is_link]
        neighbours = weights.col[is_link]
        self.routes = Routes.of(traffic.placement, agents, neighbours, np.unique(neighbours))
        self.degrees = np.bincount(agents, minlength=len(local)).tolist()

        # What is mixed has the local agents' rows first, and then those that come from other processes.
        senders = [*local, *self.routes.heard]
        row_of_agent = np.zeros(graph.agents, np.int64)
        row_of_agent[senders] = np.arange(len(senders))
        # Links stay in the order of the agents' numbers, so that sums round alike on any number of processes.
        first_links = np.cumsum([0, *self.degrees])
        matrix = csr_array((weights.data[is_link], row_of_agent[neighbours], first_links), (len(local), len(senders)))
        self.mixer = Mixer(matrix, traffic.device)

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> "FixedStream":
        channel = Channel(self.traffic, self.traffic.name_stream("gossip"), compressor, context)
        return FixedStream(self, channel, start)

    def relay(self, channel: Channel, start: Tensor, hops: int) -> FixedRelay:
        return FixedRelay(self.traffic, channel, start, hops)

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        key = (name, x.shape, x.dtype)
        if key not in self._mix_channels:
            self._mix_channels[key] = Channel(self.traffic, name, Identity(), context)
        channel = self._mix_channels[key]
        message = channel.compress(x.clone() if self.routes.incoming else x)  # the caller may change it as we wait
        return self.share(channel, message, lambda rows: self.mixer.mix(rows.values))

    def share(self, channel: Channel, message: Message, use: Callable[[Entries], T]) -> Exchange[T]:
        """Send each agent's row to its neighbours. `use` gets the local rows, followed by those that were heard."""
        self.traffic.bytes_sent += channel.cost(message, self.degrees)
        if not self.routes.incoming:
            result = use(message.rows)
            return Exchange(self.traffic, lambda: result)
        local_rows = message.rows
        arrive = channel.carry(message, self.routes)
        return Exchange(self.traffic, lambda: use(stacked([local_rows, *arrive()])))

    def extra_rows(self, is_sparse: bool) -> int:
        """Allow for two streams' dense rows from other processes, each as bytes and as values."""
        return 0 if is_sparse else 4 * len(self.routes.heard)


class FixedStream:
    """Keeps a public copy `Xh` that trails each agent's row, and the running sum `M Xh` over its neighbours."""

    def __init__(self, links: FixedLinks, channel: Channel, start: Tensor) -> None:
        self._links = links
        self._channel = channel
        self.public = start.clone(memory_format=torch.contiguous_format)
        # If all neighbours' copies are at hand, reading a few of them is quicker than keeping a sum. In float64 the
        # sum is kept all the same, so as to round as several processes do.
        are_few = sum(links.degrees) <= FEW_NEIGHBOURS * len(start)
        at_hand = not links.routes.incoming and are_few and start.dtype != torch.float64
        # Rounding error never leaves a running sum, and in float32 it makes long runs drift.
        self._sum = None if at_hand else torch.zeros_like(self.public, dtype=torch.float64)
        self._wait: Callable[[], object] = lambda: None
        self._sent = Entries(self.public.new_zeros(()).expand_as(start))
        """The last round's rows of the local agents."""
        self._heard: Entries | None = None
        """Those, followed by the rows of their neighbours in other processes."""
        self._due_at: int | None = None

    @property
    def is_due(self) -> bool:
        return self._due_at == self._links.traffic.step

    def send(self, x: Tensor, rate: float) -> None:
        def add_to_sum(rows: Entries) -> None:
            self._heard = rows
            if self._sum is not None:
                self._links.mixer.accumulate(self._sum, rows.scaled(rate))

        self._wait()
        message = self._channel.compress(x, self.public, may_add=rate == 1)
        self._sent = message.rows
        self._wait = self._links.share(self._channel, message, add_to_sum)
        if not message.packet.is_added:
            self._sent.scaled(rate).add_to(self.public)
        self._due_at = self._links.traffic.step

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
        self._links.traffic.settle()
        total = self._times_m(Entries(self.public)) if self._sum is None else self._sum
        return {"public": self.public, "sum": total, "compressor": self._channel.state}

    def _times_m(self, rows: Entries | None) -> Tensor:
        total = torch.zeros_like(self.public, dtype=torch.float64)
        if rows is not None:
            self._links.mixer.accumulate(total, rows)
        return total
