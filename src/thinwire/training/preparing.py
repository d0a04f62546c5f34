"""Gets a method ready for a team: works out its automatic settings, and finds out whether it needs every link.

A method declares that need in its `prepare`, with `network.require_fixed`, or by having a server. A user's method may
not say, and show it only by what its step asks of the network. So on links that can change, one step is tried and
thrown away. Either way the network raises `NeedsFixedLinksError`. A simulation with changing links is then refused,
and sites fall back on lockstep.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from thinwire.exchange.network import NetworkPlan
from thinwire.exchange.streams import NeedsFixedLinksError
from thinwire.methods.automatic import automatic_values, pinned
from thinwire.methods.base import Method
from thinwire.objectives.objective import Objective
from thinwire.teams.team import Team
from thinwire.training.stepper import Stepper

log = logging.getLogger("thinwire")

M = TypeVar("M", bound=Method)


@torch.no_grad()
def prepare_method(method: M, team: Team, plan: NetworkPlan, objective: Objective, x: Tensor) -> M:
    """Return the method with every setting filled in, for training from the rows `x`. Call it during the set-up."""
    if method.family == "server":
        team.link_to_server(plan.context.size)
    try:
        return _prepare_and_try(method, team, plan, objective, x)
    except NeedsFixedLinksError as need:
        if team.is_in_lockstep:  # so the changes are simulated ones, which the user has asked for
            raise
        team.lock_step(plan.context.size)
        log.warning("%s needs every site, so all stop when one is lost: %s", method.name, need)
    return _prepare_and_try(method, team, plan, objective, x)


def prepare_as_founders(method: M, team: Team, prepare: Callable[[M], M]) -> M:
    """Return `prepare(method)`, but with the first founder's automatic settings.

    A site that comes later may know of a larger graph, and would work out other values.
    """
    prepared = prepare(method)
    if team.is_in_lockstep:  # which nobody joins later
        return prepared
    founders_values = team.everyone.gather(automatic_values(method, prepared))[0]
    return prepare(pinned(method, founders_values))


def _prepare_and_try(method: M, team: Team, plan: NetworkPlan, objective: Objective, x: Tensor) -> M:
    network = team.network(plan)
    if method.family != "alone":
        _ = network.graph if method.family == "gossip" else network.server  # each raises if the plan has none to give
    prepared = prepare_as_founders(method, team, lambda given: given.prepare(x, objective, network))
    if network.can_change:
        rows = x.clone(memory_format=torch.contiguous_format)
        Stepper(prepared, objective.for_trial(len(rows)), network, rows).advance(1)
        network.traffic.settle()
    return prepared
