"""The sites of one run, as one of them sees it."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch import Tensor, nn

from thinwire.differences import first_difference, short
from thinwire.errors import InputError, LostError
from thinwire.exchange.gauged import GaugedTransport
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import Extremes, Gauge
from thinwire.exchange.statistics import LEFT_OUT
from thinwire.graphs.graph import Graph
from thinwire.link_events import FINISHED
from thinwire.memory import memory_limit
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.facts import Facts, Values
from thinwire.sites.frames import Kind, frame_limits
from thinwire.sites.lockstep import Lockstep
from thinwire.sites.mailbox import RoundMailbox
from thinwire.sites.membership import Phase, Rules
from thinwire.sites.messages import Turn, printable
from thinwire.sites.model import of_part, wire_name
from thinwire.sites.pools import Pools
from thinwire.sites.relay.carrier import Carrier
from thinwire.sites.relay.mailbox import RelayMailbox
from thinwire.sites.runner import MembershipRunner
from thinwire.sites.starting_weights import StartingWeights
from thinwire.sites.streams import SiteAccess, link_checksums, site_network
from thinwire.teams.groups import Ranks, SiteGroup
from thinwire.teams.part import Part
from thinwire.teams.starting import forms_of, require_same_forms, starting_tensors
from thinwire.teams.sums import Sums
from thinwire.teams.team import IsStopped, Mean, Rejoin, never
from thinwire.transport.collectives import Collectives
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


@dataclass
class SharedStart:
    """What the teams of a job with several runs have in common.

    All sites first agree on the facts of every run. A run then starts from those, with whichever sites are there.
    """

    expected: Callable[[], Collection[str]]
    """Returns the neighbours that a run waits for at its start."""
    is_resumed: bool
    is_planning: bool = True
    """Whether the sites are still agreeing."""
    starting_weights: Tensors = field(default_factory=dict)


@dataclass
class _Calls:
    """What a user's loop has called for since its last step. Equal loops count alike, and so name their pools alike."""

    step: int
    means: int = 0
    pools: int = 0
    """Since the last mean."""


class NotPlannedError(Exception):
    """A method needs lockstep. Its run needs every site anyway, so they agree on it when its turn comes."""


class Founders(Collectives):
    """The sites that start a run. Their `gather` is relayed along the links, and the rest works only in lockstep."""

    def __init__(self, facts: Facts, lockstep: Lockstep) -> None:
        super().__init__(lockstep)
        self._facts = facts
        self._lockstep = lockstep

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        if error:  # its words may quote rows, so the others hear only that we have failed
            self._facts.fail()
            return []
        return self._facts.gather(value, self._lockstep.require_links)


class SiteTeam:
    """A `Team` of sites, each of which reaches only its neighbours. `Team` says what each call is for.

    This class runs the set-up: who is a founder, whose weights all start from, and whether a method needs lockstep.
    In training it passes the calls on to `Membership`, which decides when links open, who rejoins and who is in a mean.

    Args:
        facts: the `shared_facts` of a run that is resumed, or those that a `shared_start` has agreed on.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        sites: Sites,
        rules: Rules,
        gauge: Gauge,
        facts: Sequence[Values] = (),
        shared_start: SharedStart | None = None,
    ) -> None:
        self._shared_start = shared_start
        self._dispatcher = dispatcher
        self._sites = sites
        self._rules = rules
        self.name = rules.name
        self.lag = rules.lag
        self.graph = sites.graph
        self.gauge = gauge
        self.facts = Facts(dispatcher, rules.name, sites.linked, rules.timeout, facts)
        self.runner = MembershipRunner(dispatcher, rules, gauge)
        self._membership = self.runner.membership
        self._model = self.runner.model
        carrier = Carrier(dispatcher, self.runner)
        relay_mailbox = RelayMailbox(self.runner, carrier, rules.agent)
        self.access = SiteAccess(RoundMailbox(self.runner), relay_mailbox, carrier, rules.agent, rules.lag)
        self._starting_weights = StartingWeights(
            dispatcher, rules.timeout, shared_start.starting_weights if shared_start else None
        )
        self._pools = Pools(dispatcher, rules.name, self._membership.process, self._membership.processes, self._is_past)
        self._calls = _Calls(step=0)
        self._lockstep = Lockstep(dispatcher, self.runner, rules.agent, len(sites.names))
        self.everyone = Founders(self.facts, self._lockstep)
        self.reporters = Collectives()
        self.group = SiteGroup(self.everyone.rank, self.everyone.size, Ranks())

        self.is_founder = False
        self.is_in_lockstep = False
        self.is_closed = False
        self._takes_more_parts = False
        """Whether another optimizer may still join in. That ends with the first step."""
        self._is_resumed = shared_start.is_resumed if shared_start else bool(facts)
        self._is_setting_up = True
        self._has_opened_links = False
        self._has_stepped_since_mean = False
        self._run = ""
        """What tells this run from any other."""
        self._model_size = 0
        self._last_mean_of: dict[Part, int] = {}
        """For each part, the number of the last mean that it was given."""

    @property
    def in_step(self) -> Collectives:
        return self.everyone if self.is_in_lockstep else self.reporters

    @property
    def step(self) -> int:
        return self._model.step

    @property
    def has_point(self) -> bool:
        return self._membership.has_point

    @property
    def links(self) -> list[str] | None:
        if self._trains_alone:
            return None
        return [link.name for link in self._membership.links]

    @property
    def parts(self) -> list[Part]:
        return self._model.parts

    # Setting up

    def require_alike(self, settings: dict[str, Any]) -> None:
        if difference := first_difference(self.everyone.gather(settings)[0], settings):
            key, there, here = difference
            first = self.facts.founders[0]
            raise InputError(f"the sites differ in {key}: {short(there)} at {first}, {short(here)} here")

    @torch.no_grad()
    def start_alike(self, module: nn.Module, foreign: Collection[str] = ()) -> None:
        """Fetch the first site's tensors from a neighbour. A latecomer gets the trainable ones when it rejoins."""
        tensors, trainable = starting_tensors(module, foreign)
        self._model_size += sum(tensor.numel() for tensor in tensors.values())
        self._dispatcher.limits |= frame_limits(self._model_size)
        forms = forms_of(tensors, trainable)
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        founders = self.everyone.gather([self._membership.process, forms, checksums])
        self.is_founder = bool(self._shared_start) or self._membership.process in [
            process for process, _, _ in founders
        ]
        _, first_forms, first_checksums = founders[0]
        require_same_forms(first_forms, forms, self.facts.founders[0], self.name)

        wire_names = {name: wire_name(len(self.parts), f"{name} {first_checksums[name]}") for name in tensors}
        unlike = [name for name in tensors if checksums[name] != first_checksums[name]]
        wanted = {wire_names[name]: tensors[name] for name in unlike if self.is_founder or name not in trainable}
        is_the_source = self._is_resumed and self.name == self.facts.founders[0]
        if wanted and not is_the_source:
            for name, value in self._starting_weights.fetch(wanted, self._source_of_weights).items():
                wanted[name].copy_(value)
        self._starting_weights.ours |= {wire_names[name]: tensor for name, tensor in tensors.items()}
        self.everyone.gather(None)  # the neighbours have theirs before training changes ours

    def link_to_server(self, parameters: int) -> None:
        served = {0, *(max(link) for link in self.graph.links.tolist() if 0 in link)}
        names = self._sites.linked
        if unserved := [name for agent, name in enumerate(names) if agent not in served]:
            raise InputError(
                f"its server is the first site, {names[0]}, which {unserved[0]} does not have as a neighbour. Add that "
                "link to the sites file, or put the hub first"
            )
        self.lock_step(parameters)

    def lock_step(self, parameters: int) -> None:
        """Open all links for good. From now on the loss of one stops this site."""
        if self._shared_start and self._shared_start.is_planning:
            raise NotPlannedError
        matrix = min(8 * parameters**2, memory_limit())  # until the first step: a server asks for the smoothness
        self._dispatcher.limits |= frame_limits(self._model_size, matrix)
        if self.is_in_lockstep:
            return
        if taken_out := [name for name in self._sites.names if name not in self._sites.linked]:
            raise InputError(f"this method needs every site, and {taken_out[0]} has no link. Remove it from the file")
        if not self.is_founder:
            raise InputError("the others are in mid-run, and this method takes no site then. Start all with --resume")
        if self.lag:
            raise InputError("it waits for every site at every step, so it cannot run with a lag. Remove that")
        neighbours = self._dispatcher.endpoint.neighbours
        self._membership.start_from(0)
        self._membership.begin(self._run, {}, neighbours, self._rules.timeout)
        self.runner.settle()
        if len(self._membership.links) < len(neighbours):
            raise LostError(f"this method needs every link. {self._dispatcher.missing()}")
        self._lockstep.use_open_links(self.graph)
        self._membership.lock_step()
        self.is_in_lockstep = True
        self._has_opened_links = True

    def network(self, plan: NetworkPlan, part: int = 0) -> Network:
        if not self.is_in_lockstep:
            return site_network(plan, self.access, part)
        network = Network(plan, self.everyone)
        network.traffic.transport = GaugedTransport(self._lockstep, self.gauge, self._sites.names.__getitem__)
        return network

    def add_part(self, part: Part, rejoin: Rejoin) -> None:
        self._model.add(part, rejoin)
        self._membership.relayed.is_used |= part.ends_at_shared_point
        self._takes_more_parts = part.may_share
        self._is_setting_up = False
        if not self.is_in_lockstep:
            self._run = self._run or self.facts.digest()
            if self.is_founder and not self.has_point:
                self._membership.start_from(0)

    def takes_part_with(self, parameters: Iterable[Tensor]) -> bool:
        """Whether a further part may be added that trains these parameters. No other part may train them."""
        trained = {weights for part in self.parts for weights in part.weights().values()}
        return self._takes_more_parts and trained.isdisjoint(parameters)

    def set_up_another_part(self, refuse_wild: bool) -> None:
        """Go back to setting up, for a further optimizer of the same model."""
        self.gauge.refuses_wild &= refuse_wild
        self._is_setting_up = True

    def join(self) -> None:
        if not self.is_founder:
            self._membership.join(self._run)
            self.runner.settle()

    # Training

    def open_links(self, is_stopped: IsStopped = never) -> None:
        self._require_open()
        if self._has_opened_links or self._trains_alone:
            return
        if self.facts.has_unread_entries:
            raise InputError("the other sites have more optimizers, each with a Gossip or a Relay. Make the same here")
        self._has_opened_links = True
        self._takes_more_parts = False
        relayed = self._membership.relayed
        if relayed.is_used and not relayed.has_record:
            relayed.begin_anew(self.step, str([checksum(tensor) for tensor in self._model.point_to_give().values()]))
        saved_links = [self._saved_links(part) for part in self.parts]
        copies = self._checksums_of_copies(saved_links)
        if any(saved_links):
            # To resume exactly takes all neighbours, and their operators may be slower than a first start's end.
            self._membership.begin(self._run, copies, copies, self._rules.timeout)
        else:
            self._membership.begin(self._run, copies, self._fellow_starters(), self._rules.patience)
        self._settle(is_stopped)

    def require_equal_start(self, part: Part) -> None:
        """Refuse weights that differ in lockstep. Other sites mend that, by opening their links as new ones."""
        if not self.is_in_lockstep or part.step:
            return
        checksums = self.everyone.gather([checksum(weights) for weights in part.weights().values()])
        if any(theirs != checksums[0] for theirs in checksums):
            raise InputError("the sites' weights have come to differ. Load them before you make the optimizer")

    def keep_up(self, part: Part, is_stopped: IsStopped = never) -> None:
        self._require_open()
        self._has_stepped_since_mean = True
        if self.step != self._calls.step:  # else this is the same step, of a further optimizer
            self._calls = _Calls(self.step)
        if self._trains_alone:
            self._dispatcher.listen(0)
        elif self.is_in_lockstep:
            self._dispatcher.limits[Kind.POST] = frame_limits(self._model_size)[Kind.POST]
            self._membership.count_to(self.step)
        else:
            self._membership.reach(self.step)
            self._settle(is_stopped)

    def mean(self, part: Part, is_stopped: IsStopped = never) -> Mean:
        """Return a part's mean. All parts are averaged at once, and the calls for the others then get that result."""
        self._require_open()
        membership = self._membership
        step = self.step
        if not membership.result or membership.result.mean.number == self._last_mean_of.get(part):
            for each in self.parts:
                each.end_rounds()
            membership.average()
            self.runner.settle(is_stopped)
        if not membership.result:
            raise LostError("it was stopped while it waited for the other sites' mean")
        mean, tensors = membership.result
        if part.ends_at_shared_point:
            membership.begin_record_at(mean)
        if self.step == step:  # else the mean of that step was over, and the loop is yet to call for this one
            self._last_mean_of[part] = mean.number
        self._has_stepped_since_mean = False
        self._calls = _Calls(self.step, means=self._calls.means + 1)
        sites = listed_sites("the model is the mean of", mean.sites, self._dispatcher.endpoint.sites)
        if mean.bad_statistics:
            log.warning(LEFT_OUT, ", ".join(map(printable, mean.bad_statistics)))
        return Mean(of_part(part.number, tensors), sites)

    def pool(self, tensors: Tensors) -> Sums:
        self._require_open()
        self._membership.tell_position()
        self.runner.act()
        sums = self._pools.add_up(self._turn, tensors)
        self._calls.pools += 1
        if self.name not in sums.sites and tensors.keys().isdisjoint(sums.tensors):
            # We have restarted, and this is a call from before the loop, which the others made long ago.
            sums = Sums(tensors, [self.name], [])
        return sums._replace(sites=listed_sites("the sums are over", sums.sites, self._dispatcher.endpoint.sites))

    @property
    def _turn(self) -> Turn:
        """The turn that a pool would have if the user's loop called for it now.

        A loop that calls `pool`, `finish`, `pool` and `pool` after step 20 has the turns (20, 0, 0), (20, 1, 0) and
        (20, 1, 1). From its first `send` of step 21 on, its turn is (21, 0, 0).
        """
        step = self._membership.step_in_hand
        if self._membership.result or step == self._calls.step:
            return step, self._calls.means, self._calls.pools
        return step, 0, 0

    def _is_past(self, turn: Turn) -> bool:
        """Whether the user's loop will not call for this pool, as far as we can tell.

        A site that waits for a mean is past all: the mean's result would have come before a pool that follows it.
        """
        return self._membership.phase in (Phase.SETTING_UP, Phase.JOINING, Phase.AVERAGING) or turn < self._turn

    def close(self, cause: str) -> None:
        """Hang up, and tell the neighbours why."""
        if self.is_closed:
            return
        self.is_closed = True
        if cause != FINISHED and self._is_setting_up:
            self.facts.fail()
        if cause == FINISHED and self._has_stepped_since_mean and any(part.is_in_own_loop for part in self.parts):
            log.warning(
                "this site ends with its own model. For the sites' mean, all must call finish() or mean_model()"
            )
        self._dispatcher.endpoint.close(cause)

    # Saving

    def history(self) -> dict[str, Any]:
        return self._membership.history()

    def shared_facts(self) -> list[Values] | None:
        return None if self.is_in_lockstep else self.facts.log

    def go_back_to(self, part: Part, history: Mapping[str, Any] | None) -> None:
        if self.is_in_lockstep:
            self._membership.count_to(self.step)
            self.gauge.restart(Extremes(*history["extremes"]) if history else Extremes())
        else:
            self._membership.start_from(self.step, history)
            self._has_opened_links = False
            self._pools.forget()
            self._calls = _Calls(self.step)
            self.runner.listen()

    @property
    def _trains_alone(self) -> bool:
        """Whether the method needs no neighbour. The membership then never begins, and so opens no link."""
        return any(part.trains_alone for part in self.parts)

    def _fellow_starters(self) -> Collection[str]:
        """Return the neighbours that start at step 0 together with us."""
        if self._shared_start:
            return self._shared_start.expected()
        return set(self.facts.founders) & set(self._dispatcher.endpoint.neighbours) if self.is_founder else set()

    def _settle(self, is_stopped: IsStopped) -> None:
        self.runner.settle(is_stopped)
        self._calls.step = self.step
        if not self.has_point:
            raise LostError("it was stopped while it waited for a neighbour's model")

    def _require_open(self) -> None:
        if self.is_closed:
            raise InputError(
                "the Site has hung up. Train and take the mean inside its `with` block, before another use. "
                "Several Gossips share a Site only if all are made before the first step"
            )

    def _source_of_weights(self) -> Peer | None:
        """Choose a neighbour that is training, or else one nearer to the first site, so that no two ask each other."""
        linked = self._sites.linked
        hops = nx.shortest_path_length(nx.from_edgelist(self.graph.links.tolist()), 0)
        nearer = [linked[agent] for agent in hops if hops[agent] < hops[linked.index(self.name)]]
        training = [name for name, neighbour in self._membership.neighbours.items() if neighbour.status.has_point]
        connected = self._dispatcher.connected
        return next((connected[name] for name in (*training, *nearer) if name in connected), None)

    def _saved_links(self, part: Part) -> dict[str, str] | None:
        """Return a checksum for each link in the part's loaded state, or None if its method is yet to start."""
        return link_checksums(part.links_state(), self.name) if part.network else None

    def _checksums_of_copies(self, saved_links: list[dict[str, str] | None]) -> dict[str, str]:
        """For each neighbour, return a checksum of the public copies that we would go on with, if we have them.

        A link whose two ends offer the same checksum goes on from those copies. Any other opens as a new one.
        """
        found: dict[str, list[str]] = {name: [] for name in self._dispatcher.endpoint.neighbours}
        for part, known in zip(self.parts, saved_links, strict=True):
            if known is None:  # then the copies will start at the weights
                known = dict.fromkeys(found, str([checksum(tensor) for tensor in part.weights().values()]))
            found = {name: [*texts, f"{part.step} {known[name]}"] for name, texts in found.items() if name in known}
        return {name: hashlib.sha256(str(texts).encode()).hexdigest()[:16] for name, texts in found.items()}


def listed_sites(subject: str, names: Collection[str], all_sites: Collection[str]) -> list[str]:
    """Return the names in the order of the sites file. If some sites are not among them, a warning says which."""
    listed = list(all_sites)
    if absent := [name for name in listed if name not in names]:
        log.warning("%s %d of the %d sites, without %s", subject, len(names), len(listed), ", ".join(absent))
    return sorted(names, key=lambda name: listed.index(name) if name in listed else len(listed))
