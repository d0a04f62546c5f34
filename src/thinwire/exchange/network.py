"""What a method sees of the other agents."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.errors import InputError
from thinwire.exchange.changing import ChangingLinks
from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import hand_over
from thinwire.exchange.fixed import FixedLinks
from thinwire.exchange.server import Server
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.wire import NO_FAULT, Wire
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Moment, Timetable
from thinwire.kernels import random
from thinwire.transport.collectives import Collectives


class Links(Protocol):
    """What makes a network's streams."""

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> Any: ...
    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]: ...
    def extra_rows(self, is_sparse: bool) -> int:
        """About how many rows of `d` values two streams hold at their peak, beyond a method's own count."""


class Network:
    """Mixes with neighbours or talks to the server, and counts what is sent.

    Methods use `agents`, `local`, `graph`, `mix`, `mix_later`, `average`, `coin`, `uniform` and `normal`. The rest
    serves the shared parts.
    """

    def __init__(
        self,
        agents: int,
        graph: Graph | None,
        context: Context,
        device: torch.device,
        seed: int,
        team: Collectives,
        timetable: Timetable | None = None,
    ) -> None:
        self.agents, self._graph, self.context, self.timetable = agents, graph, context, timetable
        self.team = team
        """For a method's set-up. A step never uses it."""
        self.wire = Wire(team.transport, team.place(agents), seed, device)
        self.local = self.wire.placement.local
        """The numbers of this process's agents, in the order of their rows."""
        self._changing = timetable and ChangingLinks(self.wire, timetable, timetable.graph.links)
        self._averages: dict[tuple[torch.Size, torch.dtype], Channel] = {}
        self._mixes, self._draws = {"mix": 0, "tracker": 0}, 0
        self.gauge: Gauge | None = None
        """Measures all that is sent, if a front end has set it. The simulator has none."""

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise InputError('a gossip method needs a graph: [network] with topology = "ring", or thinwire.ring(n)')
        return self._graph

    def mix(self, x: Tensor, *, tracker: bool | None = None) -> Tensor:
        """`W x`, uncompressed. `tracker` says whether the rows' sum must survive a link that closes."""
        return self.mix_later(x, tracker=tracker)()

    def mix_later(self, x: Tensor, *, tracker: bool | None = None) -> Callable[[], Tensor]:
        """Start `mix(x)`, so that other work can overlap it. Call the result to wait for it.

        Each step's first call for a tracker is one stream, its second another, and so on. The same holds for the rest.
        """
        kind = "tracker" if tracker else "mix"
        self._mixes[kind] += 1
        context = self.context_of(x)
        self.measure(x, tracker)
        mixed = self.links.mix(f"{kind}-{self._mixes[kind]}", x, context, tracker)
        gauge = self.gauge_of_point(x, tracker)
        if gauge is None:
            return mixed

        def mixed_and_noted() -> Tensor:
            result = mixed()
            gauge.start_at([result])
            return result

        return mixed_and_noted

    def average(self, rows: Tensor) -> Tensor:
        """The mean of all agents' rows, uncompressed, by way of the server."""
        if rows.dim() > 2:
            return self.average(rows.flatten(1)).view(rows.shape[1:])
        if (layout := (rows.shape, rows.dtype)) not in self._averages:
            self._averages[layout] = Channel(self.wire, "average", Identity(), self.context_of(rows))
        self.measure(rows, tracker=None)
        return self.server.average(self._averages[layout], rows)[1]

    def coin(self, probability: float) -> bool:
        """This step's coin, which falls the same way for all agents."""
        keys = random.make_keys(self.wire.seed, 0, 1, self.wire.step, random.COIN)
        return bool(random.uniform(keys, 1)[0, 0] < probability)

    def uniform(self, count: int) -> Tensor:
        """`count` numbers in [0, 1) for each local agent. They follow from seed, agent, step and call."""
        dtype = self.context.dtype
        return self._draw(count).to(dtype).clamp_(max=1 - torch.finfo(dtype).eps / 2)  # float32 may round up to 1

    def normal(self, count: int) -> Tensor:
        """Like `uniform`, from the standard normal distribution."""
        return random.as_normal(self._draw(count)).to(self.context.dtype)

    def measure(self, rows: Tensor, tracker: bool | None) -> None:
        """Show the gauge what is about to be sent. Rows of an undeclared kind get a tracker's wider limits."""
        if self.gauge is None:
            return
        if rows.shape[1] != self._size:
            self.gauge.note_other(rows)
        elif tracker is False:
            self.gauge.note_point([rows])
        else:
            self.gauge.note_tracker([rows])

    def gauge_of_point(self, rows: Tensor, tracker: bool | None) -> Gauge | None:
        """The gauge, if there is one and these rows are the point. It must be told what gossip adds to them."""
        return self.gauge if self.gauge and tracker is False and rows.shape[1] == self._size else None

    def require_fixed(self, reason: str) -> None:
        if self.timetable:
            keys = " or ".join(self.timetable.conditions.changes)
            raise InputError(f"it cannot run with {keys}, as {reason}. Remove that, or use a method such as docom")

    @cached_property
    def links(self) -> Links:
        return self._changing or FixedLinks(self.wire, self.graph)

    @cached_property
    def server(self) -> Server:
        self.require_fixed("a server waits for every agent at every step")
        return Server(self.wire)

    @property
    def moment(self) -> Moment | None:
        """Who takes part in this step, if that can change."""
        return self._changing.moment if self._changing else None

    def begin(self, step: int) -> None:
        self.wire.begin(step)
        self._mixes, self._draws = {"mix": 0, "tracker": 0}, 0
        if self._changing:
            self._changing.begin(step)

    def hand_over(self, x: Tensor, pairs: np.ndarray) -> Tensor:
        """The points that local agents take from their neighbours as they join."""
        return hand_over(self.wire, "join", self.wire.step, x, pairs)

    def unlinked(self) -> "Network":
        """One with no link, on which an agent that joins can start its method without disturbing the others."""
        assert self.timetable
        network = Network(self.agents, self.graph, self.context, self.wire.device, self.wire.seed, self.team)
        network.timetable = self.timetable
        network._changing = ChangingLinks(network.wire, self.timetable, self.graph.links[:0])
        return network

    def context_of(self, rows: Tensor) -> Context:
        """Rows as wide as the model hold its parameter tensors, and any other row is one tensor."""
        shape, dtype = rows.shape, rows.dtype
        if shape == (len(self.local), self._size) and dtype == self.context.dtype:
            return self.context
        if (
            len(shape) != 2
            or shape[0] != len(self.local)
            or not shape[1]
            or dtype not in (torch.float32, torch.float64)
        ):
            raise InputError(
                f"a message is a float32 or float64 matrix with a row for each of the {len(self.local)} local agents, "
                f"not {dtype} of shape {list(shape)}. Cast it, or reshape it to [agents, values]"
            )
        return Context(self.context.shapes if shape[1] == self._size else ((shape[1],),), dtype)

    def state_dict(self) -> dict[str, Any]:
        """The counts, and what lives on links. A stream on a fixed graph is saved with the method that holds it."""
        wire = self.wire
        wire.settle()
        counts = {"rounds": wire.rounds, "bytes": wire.bytes_sent, "bytes_down": wire.bytes_down}
        return counts | (self._changing.state_dict() if self._changing else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        wire = self.wire
        wire.settle()
        wire.begin(saved["step"])
        wire.faults.fill_(NO_FAULT)
        wire.rounds = wire.rounds_done = saved["rounds"]
        wire.bytes_sent, wire.bytes_down = saved["bytes"], saved["bytes_down"]
        if self._changing:
            self._changing.load_state_dict(saved, saved["step"])

    def _draw(self, count: int) -> Tensor:
        keys = random.make_keys(self.wire.seed, self.local.start, len(self.local), self.wire.step, random.METHOD)
        self._draws += 1
        return random.to_device(random.uniform(random.split_keys(keys, self._draws), count), self.wire.device)

    @cached_property
    def _size(self) -> int:
        return self.context.size
