"""The stage of one site."""

from functools import partial

from thinwire.exchange.network import Network
from thinwire.methods.base import Method
from thinwire.sites.team import SiteTeam
from thinwire.training.at_site.methods import prepare_at_site, serve_all
from thinwire.training.stage import Stage
from thinwire.transport.collectives import Collectives


class SiteStage(Stage):
    team: SiteTeam

    @property
    def reporters(self) -> Collectives:
        return Collectives()

    @property
    def reported_agents(self) -> int:
        return 1

    def network(self) -> Network:
        return self.team.network(self.context, self.objective.device, self.seed)

    def _require_network(self, method: Method) -> None:
        if method.family == "server":
            serve_all(self.team, self.objective.size)

    def _filled_in(self, method: Method) -> Method:
        prepare = partial(prepare_at_site, method, self._prepare_on, self.team)
        return prepare(self.context, self.objective.device, self.seed, self._try_step)


def stage_for(team: Collectives) -> type[Stage]:
    return SiteStage if isinstance(team, SiteTeam) else Stage
