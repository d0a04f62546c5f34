"""What a method sees of the other sites."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.identity import Identity
from thinwire.errors import InputError
from thinwire.exchange.changing import BY_AGENT, once, require_declared
from thinwire.exchange.channel import Channel
from thinwire.exchange.network import Network
from thinwire.exchange.wire import Wire
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.sites.member import Member
from thinwire.sites.model import wire_name
from thinwire.sites.rounds import SiteRounds, Stream
from thinwire.transport.collectives import Collectives
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, checksum

KEPT_LINKS = BY_AGENT + "links"
"""In a saved state, the neighbours whose links it holds."""


class _OneSite(Collectives):
    """Holds one of the agents, and asks nothing of the others."""

    def __init__(self, agent: int) -> None:
        super().__init__()
        self._agent = agent

    def place(self, agents: int) -> Placement:
        return Placement(agents, self._agent, agents)


def conditions_at_site(given: Conditions | None, lag: int) -> Conditions:
    given = given or Conditions()
    if given.changes:
        key = given.changes[0]
        remedy = "Remove it, or use lag" if key == "delay" else "Remove it"
        raise InputError(f"{key} is for simulated links, and a site's are real. {remedy}")
    return Conditions(delay=lag, forget=given.forget)


def unlinked_network(
    graph: Graph, agent: int, context: Context, device: torch.device, seed: int, conditions: Conditions
) -> Network:
    """The one that the simulator would prepare a method on."""
    timetable = Timetable(conditions, graph, seed) if conditions.changes else None
    return Network(graph.agents, graph, context, device, seed, _OneSite(agent), timetable)


class SiteNetwork(Network):
    """On links that may close at any time. `conditions` has the lag as its `delay`."""

    links: "SiteLinks"

    def __init__(
        self,
        member: Member,
        graph: Graph,
        placement: Placement,
        context: Context,
        device: torch.device,
        seed: int,
        conditions: Conditions,
        part: int,
    ) -> None:
        super().__init__(placement.agents, graph, context, device, seed, _OneSite(placement.rank))
        self.timetable = Timetable(conditions, graph, seed) if conditions.changes else None
        self.links = SiteLinks(member, self.wire, conditions.forget, part)

    def require_fixed(self, reason: str) -> None:
        raise InputError(reason)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.links.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.links.load_state_dict(saved)


def saved_copies(network: Network | None) -> dict[str, str] | None:
    """A part's `saved_copies`, given its network if its method has started."""
    return network.links.checksums() if isinstance(network, SiteNetwork) else None


class SiteLinks:
    """Makes one part's streams, and saves what lives on their links.

    A state has each stream's debt, and its end of each link that has no round under way. If the neighbour has saved
    the other end at the same step, the link goes on as if nothing had happened. Else it counts as closed.
    """

    def __init__(self, member: Member, wire: Wire, forget: float, part: int) -> None:
        self._member = member
        self._wire = wire
        self._forget = forget
        self._part = part
        self._streams: dict[str, SiteRounds] = {}
        self._saved: Tensors = {}
        """The loaded state of the streams that have not been made yet."""
        self._loaded_links: list[str] = []

    def stream(self, compressor: Compressor, context: Context, start: Tensor, tracker: bool | None) -> SiteRounds:
        return self._add(self._wire.name_stream("gossip"), compressor, context, start, tracker)

    def mix(self, name: str, x: Tensor, context: Context, tracker: bool | None) -> Callable[[], Tensor]:
        name = f"{name}-{context.size}"  # rows of another width are another stream
        rounds = self._streams.get(name) or self._add(name, Identity(), context, None, tracker)
        mixed = x.clone(memory_format=torch.contiguous_format)
        rounds.send(x, 1.0)
        return once(lambda: rounds.pull(mixed, 1.0), mixed)

    def extra_rows(self, is_sparse: bool) -> int:
        return (5 if is_sparse else 9) * self._member.degree

    def state_dict(self) -> dict[str, Any]:
        at_rest = [stream.links_at_rest() for stream in self._streams.values()]
        kept = set.intersection(*at_rest) if at_rest else set()
        names = {link.name for link in kept}
        if not any(stream.has_sent for stream in self._streams.values()):
            names.update(self._loaded_links)
        saved: dict[str, Any] = {KEPT_LINKS: sorted(names), **self._saved}
        for name, stream in self._streams.items():
            ends, debt = stream.save(kept)
            if debt is not None:
                saved[f"{BY_AGENT}{name}.debt"] = debt
            for neighbour, tensors in ends.items():
                saved |= {f"{BY_AGENT}{name}.link.{neighbour}.{key}": tensor for key, tensor in tensors.items()}
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loaded_links = list(saved.get(KEPT_LINKS, ()))
        self._saved = {
            key: value.to(self._wire.device, copy=True)
            for key, value in saved.items()
            if key.startswith(BY_AGENT) and isinstance(value, Tensor)
        }
        for name in self._streams:
            self._load(name)

    def checksums(self) -> dict[str, str]:
        """For each link that a state would keep, a checksum that its other end has too if the two belong together."""
        saved = self.state_dict()
        return {neighbour: self._checksum(saved, neighbour) for neighbour in saved[KEPT_LINKS]}

    def _checksum(self, saved: dict[str, Any], neighbour: str) -> str:
        """Both ends take the view of the one whose name comes first."""
        is_first = self._member.name < neighbour
        parts = []
        for key, tensor in saved.items():
            stream, _, role = key.partition(f".link.{neighbour}.")
            if role in ("copy", "far copy"):
                parts.append((stream, f"copy {(role == 'copy') == is_first}", checksum(tensor + 0.0)))
            elif role == "ledger":
                parts.append((stream, role, checksum((tensor if is_first else -tensor) + 0.0)))  # -0.0 + 0.0 is 0.0
        return str(sorted(parts))

    def _add(
        self, name: str, compressor: Compressor, context: Context, start: Tensor | None, tracker: bool | None
    ) -> SiteRounds:
        require_declared(tracker)
        stream = Stream(
            number=zlib.crc32(wire_name(self._part, name).encode()),
            context=context,
            make_channel=partial(Channel, self._wire, name, compressor, context),
            is_tracker=bool(tracker),
            is_whole=start is None,
        )
        self._streams[name] = SiteRounds(self._member, self._wire, stream, start, self._forget)
        if self._saved:
            self._load(name)
        return self._streams[name]

    def _load(self, name: str) -> None:
        prefix = f"{BY_AGENT}{name}.link."
        ends: dict[str, Tensors] = defaultdict(dict)
        for key in [key for key in self._saved if key.startswith(prefix)]:
            neighbour, _, role = key.removeprefix(prefix).partition(".")
            ends[neighbour][role] = self._saved.pop(key)
        self._streams[name].load(dict(ends), self._saved.pop(f"{BY_AGENT}{name}.debt", None))
