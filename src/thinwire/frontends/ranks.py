"""The ranks of a user's own script, as agents."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from thinwire.errors import InputError
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.sites import site as sites
from thinwire.sites.team import SiteTeam
from thinwire.training.settings import require_agreement
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect, is_grouped


def meet(
    graph: Any, timeout: float, settings: dict[str, Any], conditions: Conditions, refuse_wild: bool
) -> Collectives:
    """All of the job's ranks, or a `Site`'s fellows, who must have these `settings` and `conditions`.

    A graph of one agent asks for no rank, unless the script has a group of its own.
    """
    if not isinstance(graph, sites.Site):
        return Collectives(None if getattr(graph, "agents", None) == 1 and not is_grouped() else connect(timeout))
    team = sites.connect(graph, settings | {"lag": conditions.delay}, timeout, conditions, refuse_wild=refuse_wild)
    sites.require_one_roster(graph)
    return team


def require_alike(team: Collectives, settings: dict[str, Any]) -> None:
    if isinstance(team, SiteTeam):
        team.require_alike(settings)
    else:
        require_agreement(settings, team)


def require_one_step(team: Collectives, step: int, whose: str) -> None:
    if len(steps := set(team.gather(step))) > 1:
        raise InputError(f"the {whose}' states are from the steps {sorted(steps)}. All must load the same step")


def graph_over(graph: Any, agents: int, seed: int, what: str = "processes") -> Graph:
    graph = graph if isinstance(graph, Graph) else Graph("ring" if graph is None else graph, agents, seed=seed)
    if graph.agents != agents:
        raise InputError(
            f"the graph has {graph.agents} agents, but there are {agents} {what}. Start one per agent with torchrun, "
            "or simulate them with thinwire.run"
        )
    return graph


class Crew:
    """The ranks of one site, which keep their models equal among themselves. The first holds the site's links."""

    def __init__(self, group: Any, everyone: Collectives, timeout: float) -> None:
        self._group, self.site, self.sites = group, everyone.rank, everyone.size
        self.ranks = [dist.get_rank() if is_grouped() else 0]
        self.team: Collectives | None = everyone
        """The first ranks of all sites. None at the other ranks."""
        if isinstance(everyone, SiteTeam):
            return
        with everyone.barrier():
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise InputError("group must be this site's own process group, from torch.distributed.new_group")
            self.ranks = [everyone.rank] if group is None else sorted(dist.get_process_group_ranks(group))
            crews = everyone.gather(self.ranks)
            if any(crews[rank] != self.ranks for rank in self.ranks):
                raise InputError(f"the ranks {self.ranks} must all pass the same group")
        firsts = sorted({crew[0] for crew in crews})
        self.site, self.sites = firsts.index(self.ranks[0]), len(firsts)
        if self.sites < everyone.size:
            self.team = Collectives(connect(timeout, firsts)) if everyone.rank in firsts else None

    def share(self, tensor: Tensor) -> None:
        """Give the first rank's values to the others, in place."""
        if len(self.ranks) > 1:
            dist.broadcast(whole := tensor.contiguous(), self.ranks[0], self._group)
            tensor.copy_(whole)
