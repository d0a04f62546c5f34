"""What a method sees of the other agents."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.compressors.identity import Identity
from thinwire.errors import InputError
from thinwire.exchange.changing import ChangingLinks
from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import hand_over
from thinwire.exchange.fixed import FixedLinks
from thinwire.exchange.server import Server
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.streams import Links
from thinwire.exchange.timetabled import TimetableLinks
from thinwire.exchange.traffic import NO_FAULT, Traffic
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import StepPlan, Timetable
from thinwire.kernels import random
from thinwire.transport.collectives import Collectives


@dataclass(frozen=True)
class NetworkPlan:
    """All that a `Network` is made from, except the processes. A method gets a new network each time it starts."""

    agents: int
    graph: Graph | None
    """A method with a server needs none."""
    context: Context
    """The shapes and the type of the model's parameters."""
    device: torch.device
    seed: int
    timetable: Timetable | None = None
    """When simulated links are on, and how slow they are. Without one, all are on at every step."""
    forget: float = Conditions().forget
    """At a site, a tracker pays back `1 / forget` of its debt at a time. A timetable has its own value."""


class Network:
    """Mixes rows with the neighbours' or averages them at the server, and counts what is sent.

    A method gets one in `prepare`, `init` and `step`. It uses `agents`, `local`, `graph`, `mix`, `mix_later`,
    `average`, `coin`, `uniform`, `normal` and `require_fixed`, or hands it to a `CompressedGossip`, a
    `RelayedPoint` or an `Uplink`. The other members serve those shared parts.

    Args:
        processes: those that take every step together.
        make_links: for links that are not the plan's, such as a site's real ones.
    """

    def __init__(
        self,
        plan: NetworkPlan,
        processes: Collectives,
        make_links: Callable[[Traffic], ChangingLinks[Any]] | None = None,
    ) -> None:
        self._plan = plan
        self.agents = plan.agents
        self.context = plan.context
        self.timetable = plan.timetable
        self.processes = processes
        """For a method's set-up. A step never uses them."""
        self.traffic = Traffic(processes.transport, processes.place(plan.agents), plan.seed, plan.device)
        self.local = self.traffic.placement.local
        """The numbers of this process's agents, in the order of their rows."""
        self.gauge: Gauge | None = None
        """Measures all that is sent, once a `Part` has put its team's gauge here. `Gossip` measures for itself."""
        self.shared_points: list[Tensor] = []
        """The `S` of each `RelayedPoint`. An agent that joins is given that, in place of its neighbour's own point."""
        if plan.timetable and not make_links:
            make_links = partial(TimetableLinks, timetable=plan.timetable, links=plan.timetable.graph.links)
        self._changing = make_links(self.traffic) if make_links else None
        self._model_size = plan.context.size
        self._averages: dict[tuple[torch.Size, torch.dtype], Channel] = {}
        self._calls = Counter[str]()
        """How often each kind of call has been made in this step."""

    # What a method calls

    @property
    def graph(self) -> Graph:
        if self._plan.graph is None:
            raise InputError('a gossip method needs a graph: [network] with topology = "ring", or thinwire.ring(n)')
        return self._plan.graph

    def mix(self, x: Tensor, *, tracker: bool | None = None) -> Tensor:
        """Return `W x`, sending `x` whole. `tracker` says whether the rows' sum must survive a link that closes."""
        return self.mix_later(x, tracker=tracker)()

    def mix_later(self, x: Tensor, *, tracker: bool | None = None) -> Callable[[], Tensor]:
        """Start `mix(x)`, so that other work can overlap it. Call the result to wait for it.

        A step's first call for a tracker is one stream, its second another, and so on. Other calls count likewise.
        """
        kind = "tracker" if tracker else "mix"
        self._calls[kind] += 1
        context = self.context_of(x)
        self.measure(x, tracker)
        mixed = self.links.mix(f"{kind}-{self._calls[kind]}", x, context, tracker)
        gauge = self.gauge_of_point(x, tracker)
        if gauge is None:
            return mixed

        def mixed_and_noted() -> Tensor:
            result = mixed()
            gauge.start_at([result])
            return result

        return mixed_and_noted

    def average(self, rows: Tensor) -> Tensor:
        """Return the mean of all agents' rows, which travel whole to the server and back."""
        if rows.dim() > 2:
            return self.average(rows.flatten(1)).view(rows.shape[1:])
        layout = (rows.shape, rows.dtype)
        if layout not in self._averages:
            self._averages[layout] = Channel(self.traffic, "average", Identity(), self.context_of(rows))
        self.measure(rows, tracker=None)
        _, mean = self.server.average(self._averages[layout], rows)
        return mean

    def coin(self, probability: float) -> bool:
        """Toss this step's coin, which falls the same way for all agents."""
        keys = random.make_keys(self.traffic.seed, 0, 1, self.traffic.step, random.COIN)
        return bool(random.uniform(keys, 1)[0, 0] < probability)

    def uniform(self, count: int) -> Tensor:
        """Draw `count` numbers in [0, 1) for each local agent. They follow from seed, agent, step and call."""
        dtype = self.context.dtype
        below_one = 1 - torch.finfo(dtype).eps / 2  # float32 may round up to 1
        return self._draw(count).to(dtype).clamp_(max=below_one)

    def normal(self, count: int) -> Tensor:
        """Draw like `uniform`, from the standard normal distribution."""
        return random.as_normal(self._draw(count)).to(self.context.dtype)

    def require_fixed(self, reason: str) -> None:
        """Declare, in `prepare`, that the method needs every link at every step.

        It is then refused on a timetable, and sites run it in lockstep.
        """
        if self._changing:
            self._changing.refuse_method(reason)

    # What the shared parts call

    @cached_property
    def links(self) -> Links:
        return self._changing or FixedLinks(self.traffic, self.graph)

    @cached_property
    def server(self) -> Server:
        self.require_fixed("a server waits for every agent at every step")
        return Server(self.traffic)

    def add_relay_channel(self, channel: Channel) -> None:
        """Tell the links how to decode a relayed stream that another rank of this site applies."""
        if self._changing:
            self._changing.add_relay_channel(channel)

    def measure(self, rows: Tensor, tracker: bool | None) -> None:
        """Show the gauge what is about to be sent. Rows of an undeclared kind get a tracker's wider limits."""
        if self.gauge is None:
            return
        if rows.shape[1] != self._model_size:
            self.gauge.note_other(rows)
        elif tracker is False:
            self.gauge.note_point([rows])
        else:
            self.gauge.note_tracker([rows])

    def gauge_of_point(self, rows: Tensor, tracker: bool | None) -> Gauge | None:
        """Return the gauge, if there is one and these rows are the point. It must be told what gossip adds to them."""
        if self.gauge and tracker is False and rows.shape[1] == self._model_size:
            return self.gauge
        return None

    def context_of(self, rows: Tensor) -> Context:
        """Describe rows to a compressor. Those as wide as the model hold its tensors, and others are one tensor."""
        shape = rows.shape
        if shape == (len(self.local), self._model_size) and rows.dtype == self.context.dtype:
            return self.context
        has_a_row_each = len(shape) == 2 and shape[0] == len(self.local) and shape[1] > 0
        if not has_a_row_each or rows.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"a message is a float32 or float64 matrix with a row for each of the {len(self.local)} local agents, "
                f"not {rows.dtype} of shape {list(shape)}. Cast it, or reshape it to [agents, values]"
            )
        shapes = self.context.shapes if shape[1] == self._model_size else ((shape[1],),)
        return Context(shapes, rows.dtype)

    # What training calls

    @property
    def can_change(self) -> bool:
        """Whether links may be off, slow or closed."""
        return self._changing is not None

    @property
    def step_plan(self) -> StepPlan | None:
        """Who takes part in this step, if a timetable says so."""
        return self._changing.step_plan if self._changing else None

    def begin(self, step: int) -> None:
        """Get ready for this step, before the method takes it."""
        self.traffic.begin(step)
        self._calls.clear()
        if self._changing:
            self._changing.begin(step)

    def hand_over(self, x: Tensor, pairs: np.ndarray) -> Tensor:
        """Return the points that local agents take from their neighbours as they join. A pair is (giver, taker)."""
        return hand_over(self.traffic, "join", self.traffic.step, x, pairs)

    def unlinked(self) -> "Network":
        """Return a network with no link, on which an agent that joins starts its method without disturbing others."""
        assert self.timetable
        no_links = partial(TimetableLinks, timetable=self.timetable, links=self.graph.links[:0])
        return Network(self._plan, self.processes, no_links)

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, and what lives on links. A stream on a fixed graph is saved with its method."""
        self.traffic.settle()
        return self.traffic.counts() | (self._changing.state_dict() if self._changing else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.traffic.settle()
        self.traffic.begin(saved["step"])
        self.traffic.faults.fill_(NO_FAULT)
        self.traffic.count_on_from(saved)
        if self._changing:
            self._changing.load_state_dict(saved)

    def _draw(self, count: int) -> Tensor:
        keys = random.make_keys(self.traffic.seed, self.local.start, len(self.local), self.traffic.step, random.METHOD)
        self._calls["draw"] += 1
        draws = random.uniform(random.split_keys(keys, self._calls["draw"]), count)
        return random.to_device(draws, self.traffic.device)
