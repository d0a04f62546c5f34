"""`LocalRelay` around a user's own optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from thinwire.compressors import Compressor
from thinwire.frontends.around_optimizer import AroundOptimizer, Options
from thinwire.frontends.meeting import lag_for
from thinwire.frontends.optimizer_part import Trained
from thinwire.frontends.point_copies import Findings
from thinwire.frontends.rehearsal import refuse_self_tuning
from thinwire.frontends.relay_part import RelayPart
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.methods.schedule import Schedule


class Relay(AroundOptimizer[LocalRelay]):
    """Lets sites train one model, each with its own loop and optimizer. Every few steps, each sends a little to all.

    It is used as `Gossip` is, and `LocalRelay` has the equations. It sends far fewer bytes for a lower loss, but has no
    tracking. So it suits sites whose data is alike, as shards of one kind of text are.

    After a long run, which by default is 1,000 steps or more, `finish` makes every model the shared point. As a rule
    that sends no weights. After a shorter one it takes the sites' mean, as `Gossip` does.

    Args:
        local_steps, compressor, outer_lr, error_decay, keep: as in `LocalRelay`.
        weight: how much this site's messages count, such as its number of rows. By default all count alike.
        lag: the steps that training runs on while the others' messages travel.
        model, optimizer, graph, personal, group, offload, seed, timeout, refuse_wild: as in `Gossip`.

    Example:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        >>> relay = thinwire.Relay(model, optimizer)
        >>> for step in range(50):
        ...     optimizer.zero_grad()
        ...     (model.weight - 3).square().sum().backward()
        ...     optimizer.step()
        >>> relay.finish()  # under torchrun there would be a site for each process
        ['0']
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        graph: Any = None,
        *,
        local_steps: int = 5,
        compressor: Compressor | str = "sign-top-k:1.5%",
        outer_lr: float | str = "auto",
        error_decay: float = 0.95,
        keep: float = 0.3,
        weight: float | None = None,
        personal: Sequence[str] | str = (),
        lag: int = 0,
        group: Any = None,
        offload: bool = False,
        seed: int = 0,
        timeout: float = 300.0,
        refuse_wild: bool = True,
    ) -> None:
        keys: dict[str, Any] = {
            "local_steps": local_steps,
            "compressor": compressor,
            "outer_lr": outer_lr,
            "error_decay": error_decay,
            "keep": keep,
        }
        method = LocalRelay(**keys, lr=Schedule(value=1.0))  # the optimizer has its own
        lag = lag_for(graph, lag)
        options = Options(lag=lag, offload=offload, seed=seed, timeout=timeout, refuse_wild=refuse_wild, weight=weight)
        super().__init__(model, optimizer, graph, method, keys, options, personal, group)

    def _require_suited_optimizer(self, findings: Findings, is_weighted: bool) -> None:
        refuse_self_tuning(self._optimizer, findings, tracking=False)

    def _make_part(self, trained: Trained, method: LocalRelay, options: Options) -> RelayPart:
        return RelayPart(trained, method, self._team, self._plan, options.lag, options.offload)
