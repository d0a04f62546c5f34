"""The team of a real site that has several ranks."""

from collections.abc import Callable

from thinwire.exchange.network import Network, NetworkPlan
from thinwire.graphs.graph import Graph
from thinwire.sites.mailbox import RoundMailbox
from thinwire.sites.relay.mailbox import RelayMailbox
from thinwire.sites.streams import SiteAccess, site_network
from thinwire.sites.team import SiteTeam
from thinwire.teams.group_team import GroupTeam
from thinwire.teams.groups import Ranks


class SiteGroupTeam(GroupTeam):
    """A `GroupTeam` whose head is in a `SiteTeam`. Each rank's streams use the head's mailboxes."""

    _heads_team: SiteTeam | None

    def __init__(self, ranks: Ranks, connect: Callable[[], SiteTeam], graph: Graph) -> None:
        super().__init__(ranks, connect, graph)
        heads = self._heads_team.access if self._heads_team else None
        agent, lag = ranks.lead(lambda: [heads.agent, heads.lag] if heads else [])
        self._access = SiteAccess(
            rounds=ranks.calls.stand_in(RoundMailbox, heads.rounds if heads else None),
            relayed=ranks.calls.stand_in(RelayMailbox, heads.relayed if heads else None),
            carrier=heads.carrier if heads else None,
            agent=agent,
            lag=lag,
        )

    def network(self, plan: NetworkPlan, part: int = 0) -> Network:
        return site_network(plan, self._access, part)
