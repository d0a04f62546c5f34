"""Comparing the learning rates of the sites' own optimizers, which no shared settings hold."""

import logging
from numbers import Real

import torch
from torch import Tensor

from thinwire.sites.messages import printable
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

FACTOR = 5
"""A zero too many or too few makes it ten."""


def warn_of_unlike_rates(optimizer: torch.optim.Optimizer, name: str, team: Collectives) -> None:
    """Tell every site if one has a far larger learning rate than another. `name` is what the others call this site.

    Steps that are too short, or only somewhat too long, are not wild. So no later check would notice them.
    """
    ours = (name, _base_rate(optimizer))
    # A site that comes late is not among those whose values it is given.
    rates = {site: rate for site, rate in (*team.gather(ours), ours) if rate > 0}
    if not rates:
        return
    slowest = min(rates, key=rates.__getitem__)
    fastest = max(rates, key=rates.__getitem__)
    if rates[fastest] > FACTOR * rates[slowest]:
        log.warning(
            "the learning rate is %g at %s, but %g at %s. Unless that is meant, stop and correct it: "
            "the wrong one can cost every site accuracy",
            rates[fastest],
            printable(fastest),
            rates[slowest],
            printable(slowest),
        )


def _base_rate(optimizer: torch.optim.Optimizer) -> float:
    """Return the largest rate of any group, as it was before a scheduler changed it. That is 0 if there is none."""
    rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
    return max((float(rate) for rate in rates if isinstance(rate, Real | Tensor)), default=0.0)
