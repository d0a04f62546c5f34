"""The back end that runs a group of agents at once, by `torch.vmap` over the module as a pure function."""

import numpy as np
import torch
from torch import Tensor

from thinwire.objectives.backends.base import StackedBackend
from thinwire.objectives.backends.vmap_layers import BatchedLayers
from thinwire.objectives.chunking import even_parts
from thinwire.objectives.shards import Batch


class VmapBackend(StackedBackend):
    name = "vmap"

    def on_batch(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        replica = self._replica
        leaves = {name: view.requires_grad_() for name, view in replica.parameters.views(x.detach()).items()}
        with BatchedLayers():
            losses, new_buffers = torch.vmap(self._agent_loss)(replica.stand_ins(leaves, statistics), batch)

        total = losses @ weights.to(losses.dtype)
        gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        outs = replica.parameters.views(result).values()
        for gradient, leaf, out in zip(gradients, leaves.values(), outs, strict=True):
            torch.add(gradient, leaf.detach(), alpha=self._l2, out=out)
        if new_buffers:
            statistics.copy_(replica.buffers.flatten(torch.float64, new_buffers, (len(x),)))
        return losses

    def _fill(self, t: int, rows: np.ndarray, x: Tensor, result: Tensor, statistics: Tensor) -> None:
        """Call `on_batch` for one group of agents after another, so that the activations fit the cache."""
        for group in even_parts(len(x), self._workload.group_size(rows.shape[1])):
            batch = self._workload.stacked_batch(group, rows[group])
            self.on_batch(batch, x[group], self._weights[group], result[group], statistics[group])

    def _agent_loss(self, tensors: dict[str, Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return one agent's loss, and its buffers as the forward pass left them."""
        replica = self._replica
        inputs, targets = batch
        loss = replica.loss(replica(inputs, tensors), targets)
        return loss, [tensors[name] for name in replica.buffers.tensors]
