"""Finds the team for a user's own loop: the sites of a `Site`, or else the ranks of the script."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.soundness import Gauge
from thinwire.graphs.graph import Graph
from thinwire.sites import site as sites
from thinwire.sites.team import SiteTeam
from thinwire.teams.cluster import Cluster
from thinwire.teams.group_team import GroupTeam
from thinwire.teams.groups import Ranks, find_heads
from thinwire.teams.team import Team
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect, is_grouped


def meet(graph: Any, settings: dict[str, Any], timeout: float, refuse_wild: bool) -> Team:
    """Return the team for the `graph` argument of a front end, with one agent at each member.

    A site takes only neighbours that have the same `settings`.
    """
    if isinstance(graph, sites.Site):
        lag = sites.lag_of(graph)
        return sites.connect(graph, settings | {"lag": lag}, timeout, lag, refuse_wild)
    return Cluster(_ranks(graph, timeout), Gauge(refuse_wild))


def meet_for_rounds(
    graph: Any, settings: dict[str, Any], timeout: float, refuse_wild: bool, group: Any, parameters: Iterable[Tensor]
) -> Team:
    """Like `meet`, but several ranks may form a `group`, and several optimizers may share a `Site`.

    `settings` include the lag, and `parameters` are those that this optimizer trains.
    """
    if not isinstance(graph, sites.Site):
        return _meet_in_cluster(_ranks(graph, timeout), group, timeout, refuse_wild)
    lag = settings["lag"]
    team = sites.team_of(graph)
    if group is not None:

        def connect_head() -> SiteTeam:
            if team and team.takes_part_with([]):
                raise InputError("a Site with a group takes one optimizer. Put all parameters into that one")
            return sites.connect(graph, settings, timeout, lag, refuse_wild)

        return sites.connect_ranks(graph, Ranks(group), connect_head)
    if not (team and team.takes_part_with(parameters)):
        return sites.connect(graph, settings, timeout, lag, refuse_wild)
    if lag != team.lag:
        raise InputError(f"lag is {lag} here and {team.lag} in this Site's other Gossip or Relay. Give both the same")
    team.set_up_another_part(refuse_wild)
    return team


def _meet_in_cluster(everyone: Collectives, group: Any, timeout: float, refuse_wild: bool) -> Team:
    """Return a team with a member for each site, which is the head of its `group` if it has one."""
    heads = find_heads(group, everyone)

    def meet_heads() -> Team:
        members = everyone if len(heads) == everyone.size else Collectives(connect(timeout, heads))
        return Cluster(members, Gauge(refuse_wild), noun="site")

    return meet_heads() if group is None else GroupTeam(Ranks(group), meet_heads)


def lag_for(graph: Any, lag: int = 0) -> int:
    """Return the lag, which a user may give to the front end or to its `Site`."""
    sites_lag = sites.lag_of(graph) if isinstance(graph, sites.Site) else 0
    if lag and sites_lag not in (0, lag):
        raise InputError(f"lag is {lag} here and {sites_lag} in the Site. Give it once")
    return lag or sites_lag


def graph_over(graph: Any, agents: int, seed: int, what: str = "processes") -> Graph:
    """Return the user's graph, or by default a ring. It must have an agent for each of the `agents` that are there."""
    if isinstance(graph, str | PathLike) and str(graph).endswith(".toml"):
        raise InputError(f"to train at one of the sites in {graph}, give thinwire.Site({str(graph)!r}, NAME)")
    if not isinstance(graph, Graph):
        graph = Graph("ring" if graph is None else graph, agents, seed=seed)
    if graph.agents != agents:
        raise InputError(
            f"the graph has {graph.agents} agents, but there are {agents} {what}. Start one per agent with torchrun, "
            "or simulate them with thinwire.run"
        )
    return graph


def _ranks(graph: Any, timeout: float) -> Collectives:
    """Connect to the script's ranks. A graph of one agent asks for none, unless the script has a group of its own."""
    if getattr(graph, "agents", None) == 1 and not is_grouped():
        return Collectives()
    return Collectives(connect(timeout))
