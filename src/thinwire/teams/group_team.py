"""The team of a site that has several ranks. Its head is in a real team, and the others follow what that does."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn

from thinwire.errors import InputError, ThinwireError
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import Gauge
from thinwire.graphs.graph import Graph
from thinwire.teams.cluster import Cluster
from thinwire.teams.frame_mailbox import FrameMailbox, MailboxTransport
from thinwire.teams.groups import Ranks, SiteGroup
from thinwire.teams.part import Part
from thinwire.teams.sums import Sums, add_over_ranks
from thinwire.teams.team import IsStopped, Mean, Rejoin, Team, never
from thinwire.transport.collectives import Collectives, OneAgent
from thinwire.transport.tensors import Tensors

T = TypeVar("T")


class HeadsView(NamedTuple):
    """What any call may change at the head's team, and the other ranks must know."""

    step: int
    links: list[str] | None
    is_founder: bool
    is_in_lockstep: bool
    has_point: bool


class GroupTeam:
    """A `Team` whose every call is made by all of a site's ranks, and carried out by its head.

    The head makes just the calls that a site of one rank would, so the others cannot tell the difference.

    Args:
        meet: makes the head's team.
        graph: the links, if that team brings its own.
    """

    def __init__(self, ranks: Ranks, meet: Callable[[], Team], graph: Graph | None = None) -> None:
        self._ranks = ranks
        self._heads_team = ranks.at_head(meet)
        self._part: Part | None = None
        self.graph = graph
        self.gauge = self._heads_team.gauge if self._heads_team else Gauge()
        self.name, site, sites = ranks.lead(lambda: (self._head.name, self._head.group.site, self._head.group.sites))
        self.group = SiteGroup(site, sites, ranks)
        self.everyone = ThroughHead(ranks, lambda: self._head.everyone)
        self.in_step = ThroughHead(ranks, lambda: self._head.in_step)
        self.reporters = ThroughHead(ranks, lambda: self._head.reporters)
        self._lead(lambda: None)

    @property
    def _head(self) -> Team:
        assert self._heads_team
        return self._heads_team

    def _lead(self, work: Callable[[], T]) -> T:
        """Do some work at the head, and bring the other ranks up to date with what it has changed."""

        def work_and_look() -> tuple[T, HeadsView]:
            result = work()
            team = self._head
            step = self._part.step if self._part else 0
            return result, HeadsView(step, team.links, team.is_founder, team.is_in_lockstep, team.has_point)

        result, told = self._ranks.lead(work_and_look)
        view = HeadsView(*told)
        self.step = view.step
        self.links = view.links
        self.is_founder = view.is_founder
        self.is_in_lockstep = view.is_in_lockstep
        self.has_point = view.has_point
        if self._part:
            self._part.step = self.step
        return result

    # Setting up

    def require_alike(self, settings: dict[str, Any]) -> None:
        try:
            Cluster(self._ranks.together).require_alike(settings)
        except InputError as error:
            self.everyone.report(error)
            raise
        self._lead(lambda: self._head.require_alike(settings))

    def start_alike(self, module: nn.Module, foreign: Collection[str] = ()) -> None:
        self._lead(lambda: self._head.start_alike(module, foreign))

    def link_to_server(self, parameters: int) -> None:
        self._lead(lambda: self._head.link_to_server(parameters))

    def lock_step(self, parameters: int) -> None:
        self._lead(lambda: self._head.lock_step(parameters))

    def network(self, plan: NetworkPlan, part: int = 0) -> Network:
        """Return this rank's network, whose messages go through the head. This is for a cluster."""
        site, sites, _ = self.group
        mailbox = FrameMailbox(self._head.network(plan, part).traffic.transport) if self._heads_team else None
        network = Network(plan, OneAgent(site))
        network.traffic.transport = MailboxTransport(self._ranks.calls.stand_in(FrameMailbox, mailbox), site, sites)
        return network

    def add_part(self, part: Part, rejoin: Rejoin) -> None:
        def rejoin_at_rank(had_broken: bool, tensors: Tensors | None = None) -> None:
            rejoin(tensors or {}, had_broken)

        rejoin_all = self._ranks.shared(rejoin_at_rank)
        self._part = part
        self._lead(
            lambda: self._head.add_part(part, lambda tensors, had_broken: rejoin_all(had_broken, tensors=tensors))
        )

    def join(self) -> None:
        self._lead(lambda: self._head.join())

    # Training

    def open_links(self, is_stopped: IsStopped = never) -> None:
        self._lead(lambda: self._head.open_links(is_stopped))

    def require_equal_start(self, part: Part) -> None:
        self._lead(lambda: self._head.require_equal_start(part))

    def keep_up(self, part: Part, is_stopped: IsStopped = never) -> None:
        self._lead(lambda: self._head.keep_up(part, is_stopped))

    def mean(self, part: Part, is_stopped: IsStopped = never) -> Mean:
        """Return the mean. Only the head gets its tensors."""
        tensors: Tensors = {}

        def take_mean() -> list[str]:
            mean = self._head.mean(part, is_stopped)
            tensors.update(mean.tensors)
            return mean.sites

        return Mean(tensors, self._lead(take_mean))

    def pool(self, tensors: Tensors) -> Sums:
        """Return the sums over all ranks, and not only the heads, as each has rows of its own."""
        ours = add_over_ranks(tensors, self._ranks.together)
        totals: Tensors = {}

        def add_up() -> tuple[list[str], list[str]]:
            sums = self._head.pool(ours.tensors)
            totals.update(sums.tensors)
            return sums.sites, sorted({*sums.clashes, *ours.clashes})

        sites, clashes = self._lead(add_up)
        return Sums(self._ranks.together.broadcast_tensors(totals), sites, clashes)

    # Saving. A rank may do that by itself, so the first two need no other.

    def history(self) -> dict[str, Any] | None:
        return self._heads_team.history() if self._heads_team else None

    def shared_facts(self) -> list[Any] | None:
        return self._heads_team.shared_facts() if self._heads_team else None

    def go_back_to(self, part: Part, history: Mapping[str, Any] | None) -> None:
        self._lead(lambda: self._head.go_back_to(part, history))


class ThroughHead(Collectives):
    """Gathers one value from each site, which is its head's. An error at any of a site's ranks becomes the site's."""

    def __init__(self, ranks: Ranks, heads: Callable[[], Collectives]) -> None:
        super().__init__()
        self._ranks = ranks
        self._heads = heads

    def gather(self, value: Any, error: Exception | None = None) -> list[Any]:
        try:
            self._ranks.together.gather(None, error)
        except ThinwireError as of_another_rank:
            self.report(of_another_rank)
            raise
        if error:
            self.report(error)
            return []
        return self._ranks.lead(lambda: self._heads().gather(value))

    def report(self, error: Exception) -> None:
        """Tell the other sites, in the gather that they are waiting in, of an error that all our ranks know."""
        if self._ranks.is_head:
            self._heads().gather(None, error)
