"""The sites of one run, as one of them sees it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import networkx as nx
import torch

from thinwire.compressors import Context
from thinwire.differences import differences, short
from thinwire.errors import InputError
from thinwire.exchange.gauged import GaugedTransport
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Extremes, Gauge
from thinwire.exchange.statistics import LEFT_OUT
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.link_events import FINISHED
from thinwire.memory import memory_limit
from thinwire.sites.facts import Facts, Values
from thinwire.sites.frames import Kind, frame_limits
from thinwire.sites.lockstep import Lockstep
from thinwire.sites.member import Member, never
from thinwire.sites.membership import LostError, Rules
from thinwire.sites.messages import printable
from thinwire.sites.model import Part, of_part, wire_name
from thinwire.sites.network import SiteNetwork
from thinwire.sites.peers import Peer, Peers
from thinwire.sites.starting_weights import StartingWeights
from thinwire.transport.collectives import Collectives
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, checksum

log = logging.getLogger("thinwire")


class Sites(NamedTuple):
    """What the sites file says."""

    names: Sequence[str]
    """In the order of the agents."""
    linked: Sequence[str]
    """Those that have not been taken out."""
    graph: Graph
    """Over the linked ones."""


class MeanModel(NamedTuple):
    tensors: Tensors
    sites: list[str]


class SiteTeam(Collectives):
    """What a front end calls at a site, in this order:

    1. `gather` and `start_alike`, to set up. `gather` returns the founders' values, which lack ours if we came later.
    2. `lock_step`, if the method needs every site. Only then do the other collectives work.
    3. `add_part`, which ends the set-up. From then on `gather` returns only our own value, except in lockstep.
    4. `begin`, then `keep_up` after every step, and `mean`.

    Args:
        conditions: has the lag as its `delay`.
        facts: those of a run that is resumed.
    """

    transport: Lockstep

    def __init__(
        self,
        peers: Peers,
        sites: Sites,
        rules: Rules,
        gauge: Gauge,
        conditions: Conditions,
        facts: Sequence[Values] = (),
    ) -> None:
        self._peers = peers
        self._rules = rules
        self.sites = sites
        self.name = rules.name
        self.graph = sites.graph
        self.conditions = conditions
        self.gauge = gauge
        self.facts = Facts(peers, rules.name, sites.linked, rules.timeout, facts)
        self.member = Member(peers, rules, gauge)
        self._membership = self.member.membership
        self._starting_weights = StartingWeights(peers, rules.timeout)
        super().__init__(Lockstep(peers, self.member, rules.agent, len(sites.names)))
        self.is_founder = False
        self.is_in_lockstep = False
        self.has_begun = False
        self.takes_more_parts = False
        """Whether another optimizer may still join in. That ends with the first step."""
        self.is_closed = False
        self._is_resumed = bool(facts)
        self._is_setting_up = True
        self._run = ""
        self._values = 0
        self._last_mean_of: dict[int, int] = {}
        """For each part, the number of the last mean that it was given."""
        self._is_in_own_loop = False
        self._has_stepped_since_mean = False

    @property
    def step(self) -> int:
        return self.member.model.step

    @property
    def has_point(self) -> bool:
        """Whether the model is fit to be saved. It is not if it has broken, or if we have come late and have none."""
        return self._membership.has_point

    @property
    def links(self) -> list[str]:
        return [link.name for link in self._membership.links]

    @property
    def parts(self) -> list[Part]:
        return self.member.model.parts

    # Setting up

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        if not (self._is_setting_up or self.is_in_lockstep):
            return [value]
        if error:
            self.facts.fail()
            return []
        return self.facts.gather(value, self.transport.require_links)

    def require_alike(self, settings: dict[str, Any]) -> None:
        """For what is known only after the links are up. `settings` must be the same after a trip through JSON."""
        if difference := next(differences(self.gather(settings)[0], settings), None):
            key, there, here = difference
            first = self.facts.founders[0]
            raise InputError(f"the sites differ in {key}: {short(there)} at {first}, {short(here)} here")

    def start_alike(self, tensors: Tensors, trained: Collection[str]) -> None:
        """Take the first site's `tensors` from a neighbour. A latecomer gets the `trained` ones with its point."""
        self._values += sum(tensor.numel() for tensor in tensors.values())
        self._peers.limits |= frame_limits(self._values)
        forms = {name: f"{tuple(t.shape)} {t.dtype} {name in trained}" for name, t in tensors.items()}
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        everyones = self.gather([self._membership.process, forms, checksums])
        self.is_founder = self._membership.process in [process for process, _, _ in everyones]
        _, first_forms, first_checksums = everyones[0]
        if other := [name for name in first_forms | forms if first_forms.get(name) != forms.get(name)]:
            raise InputError(
                f"the models of {self.facts.founders[0]} and {self.name} differ in the shape, type or freezing of "
                f"{other[0]!r}"
            )
        part = len(self.parts)
        differing = [name for name in tensors if checksums[name] != first_checksums[name]]
        wanted = {wire_name(part, name): tensors[name] for name in differing if self.is_founder or name not in trained}
        is_the_source = self._is_resumed and self.name == self.facts.founders[0]
        if wanted and not is_the_source:
            for name, value in self._starting_weights.fetch(wanted, self._source).items():
                wanted[name].copy_(value)
        self._starting_weights.ours |= {wire_name(part, name): tensor for name, tensor in tensors.items()}
        self.gather(None)  # the neighbours have theirs before training changes ours

    def lock_step(self, parameters: int) -> None:
        """Open all links for good. From now on the loss of one stops this site."""
        matrix = min(8 * parameters**2, memory_limit())  # until the first step: a server asks for the smoothness
        self._peers.limits |= frame_limits(self._values, matrix)
        if self.is_in_lockstep:
            return
        if taken_out := [name for name in self.sites.names if name not in self.sites.linked]:
            raise InputError(f"this method needs every site, and {taken_out[0]} has no link. Remove it from the file")
        if not self.is_founder:
            raise InputError("the others are in mid-run, and this method takes no site then. Start all with --resume")
        if self.conditions.delay:
            raise InputError("it waits for every site at every step, so it cannot run with a lag. Remove that")
        neighbours = self._peers.lines.neighbours
        self._membership.start_from(0)
        self._membership.begin(self._run, {}, neighbours, self._rules.timeout)
        self.member.settle()
        if len(self.links) < len(neighbours):
            raise LostError(f"this method needs every link. {self._peers.missing()}")
        self.transport.use_open_links(self.graph)
        self._membership.lock_step()
        self.is_in_lockstep = True
        self.has_begun = True

    def add_part(self, part: Part, is_in_own_loop: bool = False, may_share: bool = False) -> int:
        """End the set-up, with a part of the model to train. Returns its number.

        Args:
            is_in_own_loop: whether it is up to the user to call for the mean.
            may_share: whether other parts may be added before the first step.
        """
        self._is_in_own_loop = is_in_own_loop
        self.takes_more_parts = may_share
        part.step = self.step
        self.parts.append(part)
        self._is_setting_up = False
        if not self.is_in_lockstep:
            self._run = self._run or self.facts.digest()
            if self.is_founder and not self.has_point:
                self._membership.start_from(0)
        return len(self.parts) - 1

    def set_up_another_part(self, refuse_wild: bool) -> None:
        self.gauge.refuses_wild &= refuse_wild
        self._is_setting_up = True

    def join(self) -> None:
        """Take a neighbour's point and step now, if this site has come late."""
        if not self.is_founder:
            self._membership.join(self._run)
            self.member.settle()

    def network(
        self, context: Context, device: torch.device, seed: int, conditions: Conditions | None = None, part: int = 0
    ) -> Network:
        if self.is_in_lockstep:
            network = Network(self.size, self.graph, context, device, seed, self)
            network.wire.transport = GaugedTransport(self.transport, self.gauge, self.sites.names.__getitem__)
            return network
        placement = Placement(self.size, self.rank, self.size)
        return SiteNetwork(
            self.member, self.graph, placement, context, device, seed, conditions or self.conditions, part
        )

    # Saved states

    def history(self) -> dict[str, Any]:
        """What must be saved with our point, beside its step."""
        return self._membership.history()

    def go_back_to(self, part: Part, step: int, history: Mapping[str, Any] | None) -> None:
        """A saved state is about to be loaded. Those of older formats have no `history`."""
        part.step = step
        if self.is_in_lockstep:
            self._membership.count_to(self.step)
            self.gauge.restart(Extremes(*history["extremes"]) if history else Extremes())
            return
        self._membership.start_from(self.step, history)
        self.has_begun = False
        self.member.listen()

    # Training

    def begin(self, is_stopped: Callable[[], bool] = never) -> None:
        """Open the links, unless that is done. Call it before a step, when the model holds what it is to start from."""
        self._require_open()
        if self.has_begun:
            return
        if self.facts.has_unread_entries:
            raise InputError("the other sites have more optimizers, each with a Gossip. Make the same here")
        self.has_begun = True
        self.takes_more_parts = False
        copies = self.member.model.copies(self._peers.lines.neighbours)
        if any(part.saved_copies() for part in self.parts):
            # To resume exactly takes all neighbours, and their operators may be slower than a first start's end.
            self._membership.begin(self._run, copies, copies, self._rules.timeout)
        else:
            founders = set(self.facts.founders) & set(self._peers.lines.neighbours) if self.is_founder else set()
            self._membership.begin(self._run, copies, founders, self._rules.patience)
        self.member.settle(is_stopped)

    def keep_up(self, part: Part, step: int, is_stopped: Callable[[], bool] = never) -> None:
        """Say that a part has come to this step. Its step may then jump, and it may have to adopt another point.

        A site with no link waits here.
        """
        self._require_open()
        part.step = step
        self._has_stepped_since_mean = True
        if self.is_in_lockstep:
            self._peers.limits[Kind.POST] = frame_limits(self._values)[Kind.POST]
            self._membership.count_to(self.step)
            return
        self._membership.reach(self.step)
        self.member.settle(is_stopped)

    def mean(self, part: int, is_stopped: Callable[[], bool] = never) -> MeanModel:
        """A part's mean over the connected sites. A site with no link waits for one.

        All parts are averaged at once, and the calls for the others then get that result.
        """
        self._require_open()
        membership = self._membership
        step = self.step
        if not membership.result or membership.result.mean.number == self._last_mean_of.get(part):
            membership.average()
            self.member.settle(is_stopped)
        if not membership.result:
            raise LostError("it was stopped while it waited for the other sites' mean")
        mean, tensors = membership.result
        if self.step == step:  # else the mean of that step was over, and the loop is yet to call for this one
            self._last_mean_of[part] = mean.number
        self._has_stepped_since_mean = False
        listed = list(self._peers.lines.sites)
        if absent := [name for name in listed if name not in mean.sites]:
            counts = len(mean.sites), len(listed)
            log.warning("the model is the mean of %d of the %d sites, without %s", *counts, ", ".join(absent))
        if mean.bad_statistics:
            log.warning(LEFT_OUT, ", ".join(map(printable, mean.bad_statistics)))
        sites = sorted(mean.sites, key=lambda name: listed.index(name) if name in listed else len(listed))
        return MeanModel(of_part(part, tensors), sites)

    def close(self, cause: str) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if cause != FINISHED and self._is_setting_up:
            self.facts.fail()
        if cause == FINISHED and self._is_in_own_loop and self._has_stepped_since_mean:
            log.warning(
                "this site ends with its own model. For the sites' mean, all must call finish() or mean_model()"
            )
        self._peers.lines.close(cause)

    def _require_open(self) -> None:
        if self.is_closed:
            raise InputError(
                "the Site has hung up. Train and take the mean inside its `with` block, before another use. "
                "Several Gossips share a Site only if all are made before the first step"
            )

    def _source(self) -> Peer | None:
        """A neighbour that is training, or else one nearer to the first site, so that no two ask each other."""
        linked = self.sites.linked
        hops = nx.shortest_path_length(nx.from_edgelist(self.graph.links.tolist()), 0)
        nearer = [linked[agent] for agent in hops if hops[agent] < hops[linked.index(self.name)]]
        training = [name for name, neighbour in self._membership.neighbours.items() if neighbour.status.has_point]
        connected = self._peers.connected
        return next((connected[name] for name in (*training, *nearer) if name in connected), None)
