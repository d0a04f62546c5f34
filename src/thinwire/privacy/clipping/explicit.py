"""The two clippers that compute each row's gradient in full: a plain loop, and `torch.vmap`."""

import logging
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from thinwire.kernels.random import seeded
from thinwire.objectives.backends.base import CPU_GROUP_BYTES, GPU_GROUP_BYTES
from thinwire.objectives.backends.vmap_layers import SafeLayers
from thinwire.objectives.shards import Batch, copy_of, map_tensors
from thinwire.privacy.clipping.base import Clipper, Query, Sample, clip_factors, exact_norms, without_non_finite

log = logging.getLogger("thinwire")


class ExplicitClipper(Clipper):
    """Takes one agent after another, and some of its rows at a time."""

    @property
    @abstractmethod
    def rows_at_once(self) -> int: ...

    @abstractmethod
    def row_gradients(self, batch: Batch, x: Tensor) -> Tensor:
        """Return `[rows, d]`: the gradient at `x` of the loss on each row, run as a batch of its own."""

    def add_clipped_gradients(self, query: Query, samples: Sequence[Sample], total: Tensor) -> None:
        replica = self._replica
        for place, sample in enumerate(samples):
            with seeded(sample.seed, replica.device):
                for first in range(0, len(sample.rows), self.rows_at_once):
                    batch = replica.convert(self._shards.take(place, sample.rows[first : first + self.rows_at_once]))
                    u = self._combined_gradients(query, place, batch)
                    factors = clip_factors(exact_norms(u), query.clip)
                    total[place] += factors.to(u.dtype) @ without_non_finite(u)

    def _combined_gradients(self, query: Query, place: int, batch: Batch) -> Tensor:
        masks = int(torch.randint(2**62, ()))  # both points get the same dropout

        def gradients_at(points: Tensor) -> Tensor:
            with seeded(masks, self._replica.device):
                return self.row_gradients(copy_of(batch), points[place])

        u = gradients_at(query.x)
        if query.x_old is not None:
            u.sub_(gradients_at(query.x_old), alpha=query.old_weight)
        return u


class LoopClipper(ExplicitClipper):
    name = "loop"
    rows_at_once = 1
    _has_warned = False

    def row_gradients(self, batch: Batch, x: Tensor) -> Tensor:
        replica = self._replica
        replica.install(x, replica.start_statistics)
        inputs, targets = batch
        gradient = torch.zeros_like(x)
        try:
            with torch.enable_grad():
                replica.add_gradient(replica.loss(replica(inputs), targets), 1.0, gradient)
        except Exception as error:  # to stop here would tell the neighbours that this row was in the sample
            gradient.fill_(torch.nan)
            if not self._has_warned:
                self._has_warned = True
                log.warning("the model failed on a row, and under privacy such rows count as zero: %r", error)
        return gradient[None]


class VmapClipper(ExplicitClipper):
    name = "vmap"

    @property
    def rows_at_once(self) -> int:
        room = CPU_GROUP_BYTES if self._replica.device.type == "cpu" else GPU_GROUP_BYTES
        bytes_per_row = self._workload.profile.whole_pass.bytes_for(1) + self._replica.start.nbytes
        return max(1, room // bytes_per_row)

    def row_gradients(self, batch: Batch, x: Tensor) -> Tensor:
        layout = self._replica.parameters
        gradient_of_each = torch.vmap(torch.func.grad(self._row_loss), in_dims=(None, 0), randomness="different")
        with sdpa_kernel(SDPBackend.MATH):  # `vmap` has no rule for fused attention
            gradients = list(gradient_of_each(layout.views(x), batch).values())
        return layout.flatten(x.dtype, gradients, lead=gradients[0].shape[:1])

    def _row_loss(self, parameters: dict[str, Tensor], row: Batch) -> Tensor:
        replica = self._replica
        inputs, targets = map_tensors(lambda tensor: tensor[None], row)
        tensors = replica.stand_ins(parameters, replica.start_statistics)
        with SafeLayers():
            return replica.loss(replica(inputs, tensors), targets)
