"""Fractional derivatives of one agent's loss, where the model is a module."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.backends.base import Workload
from thinwire.objectives.backends.loop import AgentStep, LoopBackend
from thinwire.objectives.backends.probe import probe
from thinwire.objectives.backends.vmap_layers import SafeLayers
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.shards import Batch, map_tensors

PROBED_BATCH_SIZE = 4


class ModuleFractional:
    """Evaluates a Caputo rule, which needs a derivative at several moved points for each coordinate.

    If a probe shows that the loss can be differentiated as a pure function of the point, many moved points run at once.
    Otherwise each costs a whole gradient in the loop, which is much slower.
    """

    def __init__(self, workload: Workload, loop: LoopBackend, penalty: Callable[[Tensor], Tensor]) -> None:
        self._workload = workload
        self._replica = workload.replica
        self._loop = loop
        self._penalty = penalty
        self._why_not_pure = probe(workload, self._pure_gradients, PROBED_BATCH_SIZE, moves_statistics=False)

    def derivatives(self, rule: Caputo, agent: AgentStep, x: Tensor, coordinates: Tensor) -> Tensor:
        """Return the fractional derivatives of the agent's `f_i` at `x`, along `coordinates`."""
        if self._why_not_pure is None:
            return self._from_pure_function(rule, agent, x, coordinates)
        if rule.delta:
            raise InputError(f"a delta needs second derivatives, which this model lacks: {self._why_not_pure}")
        gradient = partial(self._loop_gradient, agent)
        return rule.of_gradient(gradient, x, gradient(x), coordinates.tolist())

    def _from_pure_function(self, rule: Caputo, agent: AgentStep, x: Tensor, coordinates: Tensor) -> Tensor:
        workload = self._workload
        shards = workload.task.train
        with random.seeded(agent.key, self._replica.device):
            if agent.rows is None:
                batches = list(workload.shard_runner.batches(shards, agent.place))
                rows = shards.sizes[agent.place]
            else:
                batches = [(self._replica.convert(shards.take(agent.place, agent.rows)), 1.0)]
                rows = len(agent.rows)
        weight = workload.weights[agent.place]
        terms = [partial(self._loss_at, agent.key, batch, weight * share, agent.statistics) for batch, share in batches]
        return rule.of_sum([*terms, self._penalty], x, coordinates, at_once=max(1, workload.group_size(rows)))

    @torch.enable_grad()
    def _loop_gradient(self, agent: AgentStep, x: Tensor) -> Tensor:
        result = torch.empty_like(x)
        self._loop.write_gradient(agent, x, result)
        return self._workload.add_nonconvex(result, x)

    def _loss_at(self, key: int, batch: Batch, factor: float, statistics: Tensor, x: Tensor) -> Tensor:
        """Return `factor` times the loss on a batch, as a pure function of `x`."""
        replica = self._replica
        inputs, targets = batch
        tensors = replica.stand_ins(replica.parameters.views(x), statistics)
        with random.seeded(key, replica.device), SafeLayers():
            return factor * replica.loss(replica(inputs, tensors), targets)

    def _pure_gradients(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        """Differentiate `_loss_at` in the form of `FastBackend.on_batch`, for the probe. Its weights are all 1."""
        points = x.detach().requires_grad_()
        agent_losses = []
        for i, point in enumerate(points):
            agent_batch = map_tensors(itemgetter(i), batch)
            agent_losses.append(self._loss_at(0, agent_batch, 1.0, statistics[i], point))
        losses = torch.stack(agent_losses)
        (gradients,) = torch.autograd.grad(losses.sum(), points)
        result.copy_(gradients + self._workload.task.l2 * x)
        return losses
