"""What a method sees of the other sites."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.errors import InputError
from thinwire.exchange.changing import BY_AGENT, once, require_declared
from thinwire.exchange.network import Network
from thinwire.exchange.wire import Wire
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.sites.member import Member
from thinwire.sites.rounds import SiteRounds
from thinwire.transport.collectives import Collectives
from thinwire.transport.placement import Placement

DEBT = ".debt"


class _OneSite(Collectives):
    """Holds one of the agents, and asks nothing of the others."""

    def __init__(self, agent: int) -> None:
        super().__init__()
        self._agent = agent

    def place(self, agents: int) -> Placement:
        return Placement(agents, self._agent, agents)


def conditions_at_site(given: Conditions | None, lag: int) -> Conditions:
    given = given or Conditions()
    for key in given.changes:
        raise InputError(
            f"{key} is for simulated links, and a site's are real. Remove it" + ", or use lag" * (key == "delay")
        )
    return Conditions(delay=lag, forget=given.forget)


def unlinked_network(
    graph: Graph, agent: int, context: Context, device: torch.device, seed: int, conditions: Conditions
) -> Network:
    """The one that the simulator would prepare a method on."""
    timetable = Timetable(conditions, graph, seed) if conditions.changes else None
    return Network(graph.agents, graph, context, device, seed, _OneSite(agent), timetable)


class SiteNetwork(Network):
    """On links that may close at any time. `conditions` has the lag as its `delay`."""

    def __init__(
        self,
        member: Member,
        graph: Graph,
        agent: int,
        context: Context,
        device: torch.device,
        seed: int,
        conditions: Conditions,
    ) -> None:
        super().__init__(graph.agents, graph, context, device, seed, _OneSite(agent))
        self.timetable = Timetable(conditions, graph, seed) if conditions.changes else None
        self.links = self._site_links = SiteLinks(member, self.wire, conditions)

    def require_fixed(self, reason: str) -> None:
        raise InputError(reason)

    def state_dict(self) -> dict[str, Any]:
        """Links do not outlive a process. All that is left of them is a tracker's debt."""
        return super().state_dict() | self._site_links.debts()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._site_links.owe({name: rows for name, rows in saved.items() if name.startswith(BY_AGENT)})


class SiteLinks:
    def __init__(self, member: Member, wire: Wire, conditions: Conditions) -> None:
        assert isinstance(conditions.delay, int)
        self._member, self._wire, self._lag, self._forget = member, wire, conditions.delay, conditions.forget
        self._streams: dict[str, SiteRounds] = {}
        self._saved: dict[str, Tensor] = {}
        """The debts of streams that have not been made yet."""

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> SiteRounds:
        return self._add(self._wire.name_stream("gossip"), compressor, context, start, tracker)

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        name = f"{name}-{context.size}"  # rows of another width are another stream
        rounds = self._streams.get(name) or self._add(name, Identity(), context, None, tracker)
        mixed = x.clone(memory_format=torch.contiguous_format)
        rounds.send(x, 1.0)
        return once(lambda: rounds.pull(mixed, 1.0), mixed)

    def extra_rows(self, is_sparse: bool) -> int:
        return (5 + 4 * (not is_sparse)) * len(self._member.peers.lines.neighbours)

    def debts(self) -> dict[str, Tensor]:
        owed = {f"{BY_AGENT}{name}{DEBT}": stream.owed() for name, stream in self._streams.items()}
        return self._saved | {name: rows for name, rows in owed.items() if rows is not None}

    def owe(self, debts: dict[str, Tensor]) -> None:
        self._saved = {name: rows.to(self._wire.device, copy=True) for name, rows in debts.items()}
        for name, stream in self._streams.items():
            stream.debt = self._saved.pop(f"{BY_AGENT}{name}{DEBT}", None)

    def _add(
        self, name: str, compressor: Compressor, context: Context, start: Tensor | None, tracker: bool | None
    ) -> SiteRounds:
        require_declared(tracker)
        options: dict[str, Any] = {"tracker": bool(tracker), "lag": self._lag, "forget": self._forget}
        stream = self._streams[name] = SiteRounds(self._member, self._wire, name, compressor, context, start, **options)
        stream.debt = self._saved.pop(f"{BY_AGENT}{name}{DEBT}", None)
        return stream
