"""What a method sees of the other agents."""

from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from thinwire.compressors import Context
from thinwire.compressors.identity import Identity
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel, Message
from thinwire.exchange.routes import Routes
from thinwire.graphs.graph import Graph
from thinwire.kernels import random
from thinwire.kernels.mixing import Mixer
from thinwire.kernels.rows import Entries
from thinwire.transport.collectives import Collectives

NO_FAULT = 2**62
T = TypeVar("T")


class Network:
    """Mixes with neighbours or talks to the server, and counts what is sent.

    Methods use `agents`, `graph`, `mix`, `mix_later`, `average` and `coin`. The rest serves the shared parts.
    """

    def __init__(
        self, agents: int, graph: Graph | None, context: Context, device: torch.device, seed: int, team: Collectives
    ) -> None:
        self.agents, self.context, self.seed, self.team = agents, context, seed, team
        self._graph, self._device = graph, device
        self.local = team.block(agents)
        self.faults = torch.full((len(self.local),), NO_FAULT, device=device)
        """The first step at which each local agent had a value that was not finite to send."""
        self.bytes_sent = self.bytes_down = self.rounds = self.rounds_done = 0
        self.under_way: list[Exchange] = []
        self._plain_channels: dict[tuple[torch.Size, torch.dtype], Channel] = {}
        self.begin(0)

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise InputError('a gossip method needs a graph: [network] with topology = "ring", or thinwire.ring(n)')
        return self._graph

    def mix(self, x: Tensor) -> Tensor:
        """`W x`, uncompressed."""
        return self.mix_later(x)()

    def mix_later(self, x: Tensor) -> Callable[[], Tensor]:
        """Start `mix(x)`, so that other work can overlap it. Call the result to wait for it."""
        channel = self._plain(x)
        return self.to_neighbours(channel, channel.compress(x), lambda rows: self.mixer.mix(rows.values))

    def average(self, rows: Tensor) -> Tensor:
        """The mean of all agents' rows, uncompressed, by way of the server."""
        if rows.dim() > 2:
            return self.average(rows.flatten(1)).view(rows.shape[1:])
        return self.to_server(self._plain(rows), rows)[1]

    def coin(self, probability: float) -> bool:
        """This step's coin, which falls the same way for all agents."""
        return bool(random.uniform(random.make_keys(self.seed, 0, 1, self.step, random.COIN), 1)[0, 0] < probability)

    def begin(self, step: int) -> None:
        self.step, self.next_purpose = step, random.MESSAGE

    def take_purpose(self) -> int:
        """Each message of a step has its own draws, in the order of asking."""
        self.next_purpose += 1
        return self.next_purpose - 1

    def context_of(self, rows: Tensor) -> Context:
        """Rows as wide as the model hold its parameter tensors, and any other row is one tensor."""
        is_matrix = rows.dim() == 2 and len(rows) == len(self.local) and rows.numel()
        if not is_matrix or rows.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"a message is a float32 or float64 matrix with a row for each of the {len(self.local)} local agents, "
                f"not {rows.dtype} of shape {list(rows.shape)}. Cast it, or reshape it to [agents, values]"
            )
        width = rows.shape[1]
        return Context(self.context.shapes if width == self.context.size else ((width,),), rows.dtype)

    def settle(self) -> None:
        """Wait for every message that is under way."""
        for exchange in self.under_way[:]:
            exchange.receive()

    def to_neighbours(self, channel: Channel, message: Message, use: Callable[[Entries], T]) -> "Exchange[T]":
        """Send rows along the links. `use` gets the local rows, followed by those heard from other processes."""
        self.bytes_sent += channel.cost(message, self._degrees)
        if self.team.size == 1:
            result = use(message.rows)
            return Exchange(self, lambda: result)
        arrive = self._routes.carry(channel, message)
        return Exchange(self, lambda: use(channel.decode(message, arrive())))

    def to_server(self, channel: Channel, rows: Tensor) -> tuple[Entries, Tensor]:
        """Send rows up. Returns them as the server decodes them, and the mean that it broadcasts."""
        message, d = channel.compress(rows), rows.shape[1]
        self.bytes_sent += channel.cost(message, [1] * len(self.local))
        self.bytes_down += len(rows) * d * rows.element_size()
        self.rounds_done += 2
        self.rounds = max(self.rounds, self.rounds_done)
        if self.team.size == 1:
            return message.rows, message.rows.mean(d)
        heard = self._uplinks.carry(channel, message)()
        if self.team.leads:
            mean = channel.decode(message, heard).mean(d)
            self.team.post(dict.fromkeys(self.team.others, pack_floats(mean.cpu())), {})()
            return message.rows, mean
        data = self.team.post({}, {0: d * rows.element_size()})()[0]
        return message.rows, unpack_floats(data, rows.dtype, d).to(rows.device)

    @cached_property
    def mixer(self) -> Mixer:
        block = self.graph.matrix[self.local.start : self.local.stop].tocoo()
        between = block.col != block.row + self.local.start
        place = np.zeros(self.agents, np.int64)
        senders = [*self.local, *self._routes.heard]
        place[senders] = np.arange(len(senders))
        # Links stay in the order of the agents' numbers, so that sums round alike on any number of processes.
        starts = np.concatenate([[0], np.cumsum(self._degrees)])
        weights = csr_array((block.data[between], place[block.col[between]], starts), (len(self.local), len(senders)))
        return Mixer(weights, self._device)

    @cached_property
    def _degrees(self) -> list[int]:
        return np.bincount(self.graph.links.ravel(), minlength=self.agents)[self.local].tolist()

    @cached_property
    def _routes(self) -> Routes:
        return Routes.along(self.team, self.graph.matrix)

    @cached_property
    def _uplinks(self) -> Routes:
        return Routes.to_server(self.team, self.agents)

    def _plain(self, rows: Tensor) -> Channel:
        if (layout := (rows.shape, rows.dtype)) not in self._plain_channels:
            self._plain_channels[layout] = Channel(self, Identity(), self.context_of(rows))
        return self._plain_channels[layout]


class Exchange(Generic[T]):
    """Messages under way; call it for the result. Those that are under way together count as one round."""

    def __init__(self, network: Network, finish: Callable[[], T]) -> None:
        self._network, self._round = network, network.rounds_done + 1
        self._finish: Callable[[], T] | None = finish
        network.rounds = max(network.rounds, self._round)
        network.under_way.append(self)

    def receive(self) -> None:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
            self._network.under_way.remove(self)

    def __call__(self) -> T:
        self.receive()
        self._network.rounds_done = max(self._network.rounds_done, self._round)
        return self._result
