"""The sites of one run, as one of them sees it."""

import logging
import secrets
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.differences import differences, short
from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.link_events import FINISHED
from thinwire.memory import memory_limit
from thinwire.sites.averaging import COUNT, Averaging
from thinwire.sites.facts import Facts, Values
from thinwire.sites.frames import Kind, frame_limits
from thinwire.sites.lockstep import Lockstep
from thinwire.sites.member import LostError, Member, Point
from thinwire.sites.network import SiteNetwork
from thinwire.sites.peers import Peer, Peers
from thinwire.transport.collectives import Collectives
from thinwire.transport.tensors import Tensors, raw_bytes

log = logging.getLogger("thinwire")


class SiteTeam(Collectives):
    """Set up with `gather` and `start_alike`, then `begin`, and `keep_up` between steps. Or else `lock_step`.

    `gather` returns the founders' values, which lack ours if we came later, and after `seal` only ours. The other
    collectives need lockstep.
    """

    transport: Lockstep

    def __init__(
        self,
        peers: Peers,
        names: Sequence[str],
        name: str,
        graph: Graph,
        conditions: Conditions,
        timeout: float,
        patience: float,
        facts: Sequence[Values] = (),
    ) -> None:
        """`conditions` has the lag as its `delay`. `facts` are those of a run that is resumed."""
        self.names, self.name, self.graph, self.conditions = names, name, graph, conditions
        self.member = Member(peers, f"{name}-{secrets.token_hex(4)}", names.index(name), timeout)
        super().__init__(Lockstep(self.member, graph, names.index(name)))
        self.facts, self.averaging = Facts(peers, name, names, timeout, facts), Averaging(self.member)
        self.is_founder = self.is_in_lockstep = self._is_sealed = self._is_closed = False
        self.lacks_mean = False
        """Whether a user's loop has stepped since the last mean."""
        self._peers, self._patience, self._is_resumed, self._values = peers, patience, bool(facts), 0

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        if self._is_sealed:
            return [value]
        if error:
            self.facts.fail()
            return []
        return self.facts.gather(value, self._meanwhile)

    def require_alike(self, settings: dict[str, Any]) -> None:
        """For what is known only after the links are up. `settings` must be the same after a trip through JSON."""
        for key, there, here in differences(self.gather(settings)[0], settings):
            first = self.facts.founders[0]
            raise InputError(f"the sites differ in {key}: {short(there)} at {first}, {short(here)} here")

    def start_alike(self, tensors: Tensors, trained: Collection[str]) -> None:
        """Take the first site's `tensors` from a neighbour. A latecomer gets the `trained` ones with its point."""
        self._values = sum(tensor.numel() for tensor in tensors.values())
        self._peers.limits |= frame_limits(self._values)
        forms = {name: f"{tuple(t.shape)} {t.dtype} {name in trained}" for name, t in tensors.items()}
        checksums = {name: zlib.crc32(raw_bytes(tensor)) for name, tensor in tensors.items()}
        everyones = self.gather([self.member.name, forms, checksums])
        self.is_founder = self.member.name in [member for member, _, _ in everyones]
        _, first_forms, first_checksums = everyones[0]
        for name in (name for name in first_forms | forms if first_forms.get(name) != forms.get(name)):
            raise InputError(
                f"the models of {self.facts.founders[0]} and {self.name} differ in the shape, type or freezing of "
                f"{name!r}"
            )
        differing = [name for name in tensors if checksums[name] != first_checksums[name]]
        wanted = {name: tensors[name] for name in differing if self.is_founder or name not in trained}
        if wanted and not (self._is_resumed and self.leads):
            for name, value in self._fetch(wanted).items():
                tensors[name].copy_(value)
        self.member.tensors = tensors
        self.gather(None)  # the neighbours have theirs before training changes ours

    def network(self, context: Context, device: torch.device, seed: int) -> Network:
        if self.is_in_lockstep:
            return Network(self.size, self.graph, context, device, seed, self)
        return SiteNetwork(self.member, self.graph, self.rank, context, device, seed, self.conditions)

    def lock_step(self, parameters: int) -> None:
        """Open all links for good. From now on the loss of one stops this site."""
        matrix = min(8 * parameters**2, memory_limit())  # until the first step: a server asks for the smoothness
        self._peers.limits |= frame_limits(self._values, matrix)
        if self.is_in_lockstep:
            return
        if not self.is_founder:
            raise InputError("the others are in mid-run, and this method takes no site then. Start all with --resume")
        if self.conditions.delay:
            raise InputError("it waits for every site at every step, so it cannot run with a lag. Remove that")
        self.member.point, self.member.facts = lambda: torch.zeros(0), ""
        self.member.found(self.facts.founders, None, self.member.timeout)
        if len(self.member.links) < len(self._peers.lines.neighbours):
            raise LostError(f"this method needs every link. {self._peers.missing()}")
        self.transport.use_open_links()
        self.is_in_lockstep = True

    def seal(self) -> None:
        """End the set-up. Except in lockstep, nothing after it is global."""
        if not self.is_in_lockstep:
            self.member.facts, self._is_sealed = self.facts.seal(), True

    def begin(self, point: Callable[[], Tensor] | None, is_start: bool) -> None:
        """`point` gives ours to a neighbour. `is_start` says that it is the one that all begin with."""
        if self.is_in_lockstep:
            return
        self._require_open()
        member = self.member
        self.seal()
        member.point, member.position = point, (0, 0)
        member.has_missed_round = not self.is_founder
        if self.is_founder:
            start = zlib.crc32(raw_bytes(point())) if point and is_start else None
            member.found(self.facts.founders, start, self._patience)
            for link in member.links.values():
                if None not in (start, link.theirs.start) and not link.is_founding:
                    log.warning("the weights of %s have come to differ from ours before the start", link.peer.name)

    def keep_up(self, step: int, like: Callable[[], Tensor], is_stopped: Callable[[], bool] = bool) -> Point:
        """The step to go on from, with a neighbour's point if the method is to start afresh there.

        A site with no link waits here.
        """
        self._require_open()
        member = self.member
        member.step = step
        if self.is_in_lockstep:
            self._peers.limits[Kind.POST] = frame_limits(self._values)[Kind.POST]
            return Point(step, None)
        if member.tend():
            return member.join(like(), is_stopped) or Point(step, None)
        assert isinstance(self.conditions.delay, int)
        member.step = member.step_to_skip_to(self.conditions.delay)
        return Point(member.step, None)

    def mean(self, ours: Tensors, is_stopped: Callable[[], bool] = bool) -> Tensors:
        """Over the sites that are connected, as `Averaging` says. A site with no link waits for one."""
        self._require_open()
        if not (self.is_in_lockstep or self.averaging.has_missed_mean):
            self.member.join(None, is_stopped)
        if (mean := self.averaging.mean(ours, is_stopped)) is None:
            raise LostError("it was stopped while it waited for the other sites' mean")
        if (sites := int(mean.pop(COUNT))) < (listed := len(self._peers.lines.sites)):
            log.warning("the model is the mean of %d of the %d sites, as the rest were not connected", sites, listed)
        return mean

    def close(self, has_finished: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if not has_finished:
            self.facts.fail()
        elif self.lacks_mean:
            log.warning("this site ends with its own model. For the sites' mean, call finish() or mean_model() at all")
        self._peers.lines.close(FINISHED if has_finished else "it has stopped")

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError(
                "the Site has hung up. Train and take the mean inside its `with` block, before another use"
            )

    def _meanwhile(self) -> None:
        self.member.serve()
        self.transport.require_links()

    def _fetch(self, wanted: Tensors) -> Tensors:
        began = self._peers.now()
        while self._peers.now() - began < self.member.timeout:
            if (peer := self._source()) and (answer := self.member.ask(peer, list(wanted), wanted)):
                return answer[1]
            self._peers.listen()
        raise LostError(f"no neighbour gave us the first site's weights. {self._peers.missing()}")

    def _source(self) -> Peer | None:
        """A neighbour that is training, or else one nearer to the first site, so that no two ask each other."""
        hops = nx.shortest_path_length(nx.from_edgelist(self.graph.links.tolist()), 0)
        nearer = {self.names[agent] for agent in hops if hops[agent] < hops[self.rank]}
        peers = [*self.member.ready, *(peer for name, peer in self._peers.connected.items() if name in nearer)]
        return next(iter(peers), None)
