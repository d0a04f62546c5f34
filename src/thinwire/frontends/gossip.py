"""`LocalGossip` around a user's own optimizer."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from thinwire.compressors import Compressor
from thinwire.frontends.around_optimizer import AroundOptimizer, Options
from thinwire.frontends.gossip_part import GossipPart
from thinwire.frontends.meeting import lag_for
from thinwire.frontends.optimizer_part import Trained
from thinwire.frontends.point_copies import Findings
from thinwire.frontends.rehearsal import refuse_self_tuning, refuse_undoing_weights
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.schedule import Schedule

log = logging.getLogger("thinwire")


class Gossip(AroundOptimizer[LocalGossip]):
    """Lets sites train one model, each with its own loop and optimizer. Every few steps, neighbours exchange a round.

    It hooks into the optimizer's `step`, so the loop needs no change. `LocalGossip` has the equations. Every rank must
    make it, and take the same number of steps. With a `Site`, loop `while site.step < steps`, as that jumps ahead after
    an outage. At the end, all call `finish`.

    Args:
        model: its weights become rank 0's.
        optimizer: any `torch.optim.Optimizer`, or a wrapper of one. The parameters that it trains are exchanged.
        graph: a `Graph` over the sites, or anything that `Graph` takes. By default a ring. Or a `Site`.
        local_steps, compressor, consensus_step, tracking, outer_momentum: as in `LocalGossip`.
        weight: how much this site's data counts, such as its number of rows. By default all count alike.
        personal: the names of parameters and buffers that stay with this site, in which `*` stands for anything.
        lag: the steps that training runs on while a round travels.
        group: this site's process group, if it is a DDP or FSDP2 job of its own.
        offload: keep the links' state in host memory, though the model is on a GPU.
        seed: for the compressor's draws.
        timeout: the seconds after which a silent peer counts as lost.
        refuse_wild: whether to refuse a round that moves over ten times as far as ours ever have.

    Example:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        >>> gossip = thinwire.Gossip(model, optimizer)
        >>> for step in range(50):
        ...     optimizer.zero_grad()
        ...     (model.weight - 3).square().sum().backward()
        ...     optimizer.step()
        >>> gossip.finish()  # under torchrun there would be a site for each process
        ['0']
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        graph: Any = None,
        *,
        local_steps: int = 10,
        compressor: Compressor | str = "bits:2",
        consensus_step: Schedule | float | str = "auto",
        tracking: bool = True,
        outer_momentum: float = 0.0,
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
            "tracking": tracking,
            "consensus_step": consensus_step,
            "outer_momentum": outer_momentum,
        }
        method = LocalGossip(**keys, lr=Schedule(value=1.0))  # the optimizer has its own
        lag = lag_for(graph, lag)
        options = Options(lag=lag, offload=offload, seed=seed, timeout=timeout, refuse_wild=refuse_wild, weight=weight)
        if lag >= local_steps:
            log.warning("a link carries one round at a time, so with lag = %d some are left out. Lower it", lag)
        self._has_rounds_alone = outer_momentum > 0
        super().__init__(model, optimizer, graph, method, keys, options, personal, group)

    def _require_suited_optimizer(self, findings: Findings, is_weighted: bool) -> None:
        refuse_self_tuning(self._optimizer, findings, self._given.tracking)
        if is_weighted and not self._given.tracking:
            refuse_undoing_weights(self._optimizer)

    def _prepared(self, method: LocalGossip) -> LocalGossip:
        has_others = self._team.group.sites > 1
        return super()._prepared(method.model_copy(update={"tracking": method.tracking and has_others}))

    def _make_part(self, trained: Trained, method: LocalGossip, options: Options) -> GossipPart:
        return GossipPart(trained, method, self._team, self._plan, options.lag, options.offload)
