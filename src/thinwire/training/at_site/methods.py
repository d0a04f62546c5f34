"""Getting a method ready for sites."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from thinwire.compressors import Context
from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.methods.base import Method
from thinwire.sites.network import unlinked_network
from thinwire.sites.team import SiteTeam
from thinwire.training.automatic import automatic_values, pinned

log = logging.getLogger("thinwire")

M = TypeVar("M", bound=Method)


def prepare_at_site(
    method: M,
    prepare: Callable[[M, Network], M],
    team: SiteTeam,
    context: Context,
    device: torch.device,
    seed: int,
    try_step: Callable[[M, Network], object],
) -> M:
    """With the founders' automatic settings, though the graph may have grown since.

    A method that cannot do without a link puts the team in lockstep. `try_step` shows that, by an `InputError`.
    """
    if method.family == "server":
        serve_all(team, context.size)
    if team.is_in_lockstep:
        return prepare(method, team.network(context, device, seed))
    place = team.sites.linked.index(team.name)
    ours = prepare(method, unlinked_network(team.graph, place, context, device, seed, team.conditions))
    method = pinned(method, team.gather(automatic_values(method, ours))[0])
    try:
        network = team.network(context, device, seed)
        try_step(prepared := prepare(method, network), network)
    except InputError as error:
        team.lock_step(context.size)
        prepared = prepare(method, team.network(context, device, seed))
        log.warning("%s needs every site, so all stop when one is lost: %s", method.name, error)
    return prepared


def serve_all(team: SiteTeam, parameters: int) -> None:
    served = {0, *(max(link) for link in team.graph.links.tolist() if 0 in link)}
    names = team.sites.linked
    if unserved := [name for agent, name in enumerate(names) if agent not in served]:
        raise InputError(
            f"its server is the first site, {names[0]}, which {unserved[0]} does not have as a neighbour. Add that "
            "link to the sites file, or put the hub first"
        )
    team.lock_step(parameters)
