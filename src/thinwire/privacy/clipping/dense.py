"""The clipper for networks of linear layers and activations, which never forms a row's gradient.

For one row, the gradient of a layer's weight is an outer product `s aᵀ`, of the *slopes* `s` at the layer's output and
its input `a`. So its norm is `|s| |a|`. Once each row's slopes are scaled by that row's clip factor, one matrix product
gives the sum over the rows, at the cost of an ordinary gradient.

A layer that is used at several positions, or at two points, gives a sum of such products.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.objectives.backends.base import CPU_GROUP_BYTES, GPU_GROUP_BYTES, UnsupportedModelError
from thinwire.objectives.backends.dense import DenseLayers, LayerGradient, losses_of_groups
from thinwire.objectives.chunking import even_parts
from thinwire.objectives.shards import Batch, map_tensors
from thinwire.privacy.clipping.base import Clipper, Query, Sample, clip_factors, exact_norms, without_non_finite

MOST_PRODUCTS = 64
"""The norm of a sum of products costs the square of their number. With more, `vmap` is quicker."""


class Products(NamedTuple):
    """A weight's gradient for each row, as a sum of outer products. Both are `[agents, rows, products, width]`."""

    slopes: Tensor
    inputs: Tensor

    def norms(self) -> Tensor:
        """Return each row's norm without forming its gradient, by `|Σ_i s_i a_iᵀ|² = Σ_ij (s_i · s_j) (a_i · a_j)`."""
        if self.slopes.shape[2] == 1:
            return exact_norms(self.slopes[:, :, 0]) * exact_norms(self.inputs[:, :, 0])
        if self.slopes.shape[2] > MOST_PRODUCTS:
            raise UnsupportedModelError("a layer is used at too many positions")
        slopes = self.slopes.double()
        inputs = self.inputs.double()
        squares = (slopes @ slopes.mT * (inputs @ inputs.mT)).sum((2, 3))
        return torch.where(exact_norms(inputs.flatten(2)).isfinite(), squares.abs().sqrt(), torch.inf)


class RowGradients:
    """Every row's gradient, by parameter. Those of the biases are small enough to be held as they are."""

    def __init__(self, agents: int, rows: int) -> None:
        self._lead = (agents, rows, -1)
        self._weights: dict[Tensor, list[Products]] = defaultdict(list)
        self._biases: dict[Tensor, Tensor] = {}

    def add(self, layer: LayerGradient, slopes: Tensor, inputs: Tensor, with_bias: bool = True) -> None:
        """Add the products of these slopes and inputs to a layer's gradient."""
        slopes = slopes.reshape(*self._lead, slopes.shape[-1])
        inputs = inputs.reshape(*self._lead, inputs.shape[-1])
        self._weights[layer.weight].append(Products(slopes, inputs))
        if with_bias and layer.bias is not None:
            self._biases[layer.bias] = slopes.sum(2) + self._biases.get(layer.bias, 0)

    def add_difference(self, new: LayerGradient, old: LayerGradient, old_weight: float) -> None:
        """Add a layer's `new - old_weight * old`, in a form in which no large terms cancel:

        s aᵀ - c s_old a_oldᵀ = (s - c s_old) aᵀ + c s_old (a - a_old)ᵀ
        """
        if new.weight is not old.weight or new.bias is not old.bias:
            raise UnsupportedModelError("it takes other layers from call to call")
        old_slopes = old_weight * old.slopes
        self.add(new, new.slopes - old_slopes, new.inputs)
        if not torch.equal(new.inputs, old.inputs):  # they are equal in the first layer, which is often the widest
            self.add(new, old_slopes, new.inputs - old.inputs, with_bias=False)

    def clipped(self, clip: float, is_taken: Tensor) -> tuple[dict[Tensor, Products], dict[Tensor, Tensor]]:
        """Return the weights' and the biases' gradients, with each row's cut to this length, or zero if not taken."""
        weights = {weight: _joined(parts) for weight, parts in self._weights.items()}
        layer_norms = [products.norms() for products in weights.values()]
        layer_norms += [exact_norms(gradients) for gradients in self._biases.values()]
        norms = exact_norms(torch.stack(layer_norms, -1))
        factors = clip_factors(norms, clip) * is_taken
        are_finite = bool(norms.isfinite().all())

        def scaled(values: Tensor) -> Tensor:
            values = values if are_finite else without_non_finite(values)
            return values * factors.to(values.dtype).view(*factors.shape, *[1] * (values.dim() - 2))

        for weight, (slopes, inputs) in weights.items():
            weights[weight] = Products(scaled(slopes), inputs if are_finite else without_non_finite(inputs))
        return weights, {bias: scaled(gradients) for bias, gradients in self._biases.items()}


class DenseClipper(Clipper):
    """Runs several agents' samples as one batch. The shorter ones are padded with a row that then counts as zero."""

    name = "dense"

    def add_clipped_gradients(self, query: Query, samples: Sequence[Sample], total: Tensor) -> None:
        room = CPU_GROUP_BYTES if self._replica.device.type == "cpu" else GPU_GROUP_BYTES
        rows_at_once = max(1, self._workload.profile.whole_pass.rows_within(room))
        longest = max(len(sample.rows) for sample in samples)
        if not longest:
            return
        for agents in even_parts(len(samples), max(1, rows_at_once // longest)):
            rows, is_taken = _padded([sample.rows for sample in samples[agents]])
            for part in even_parts(rows.shape[1], rows_at_once) if rows.size else ():
                batch = self._workload.stacked_batch(agents, rows[:, part])
                gradients = self._row_gradients(query, agents, batch)
                is_in_sum = torch.from_numpy(is_taken[:, part]).to(total.device)
                self._add_sums(*gradients.clipped(query.clip, is_in_sum), total[agents])

    def _row_gradients(self, query: Query, agents: slice, batch: Batch) -> RowGradients:
        inputs, targets = batch
        gradients = RowGradients(*inputs.shape[:2])
        if query.x_old is None:
            for layer in self._backpropagate(query.x[agents], inputs, targets):
                gradients.add(layer, layer.slopes, layer.inputs)
            return gradients
        olds = self._backpropagate(query.x_old[agents], inputs.clone(), targets)  # a model may change its input
        news = self._backpropagate(query.x[agents], inputs, targets)
        for new, old in zip(news, olds, strict=True):
            gradients.add_difference(new, old, query.old_weight)
        return gradients

    def _backpropagate(self, x: Tensor, inputs: Tensor, targets: Tensor) -> list[LayerGradient]:
        """Return each layer's slopes and inputs, where every row has a loss of its own."""
        replica = self._replica
        all_rows = inputs.flatten(0, 1)
        targets_of_each_row = map_tensors(lambda tensor: tensor.flatten(0, 1)[:, None], targets)
        with torch.enable_grad():
            with DenseLayers(replica.parameters, x, len(all_rows)) as layers:
                outputs = replica.module(all_rows)
            losses = losses_of_groups(replica.loss, outputs, targets_of_each_row, len(all_rows))
            return layers.backpropagate(losses, torch.ones_like(losses))

    def _add_sums(self, weights: dict[Tensor, Products], biases: dict[Tensor, Tensor], total: Tensor) -> None:
        layout = self._replica.parameters
        for weight, (slopes, inputs) in weights.items():
            layout.view(total, weight).baddbmm_(slopes.flatten(1, 2).mT, inputs.flatten(1, 2))
        for bias, gradients in biases.items():
            layout.view(total, bias).add_(gradients.sum(1))


def _joined(parts: list[Products]) -> Products:
    if len(parts) == 1:
        return parts[0]
    return Products(torch.cat([part.slopes for part in parts], 2), torch.cat([part.inputs for part in parts], 2))


def _padded(samples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples as one matrix, and which of its entries are no padding."""
    lengths = np.array([len(rows) for rows in samples])
    is_taken = np.arange(lengths.max()) < lengths[:, None]
    rows = np.zeros(is_taken.shape, np.int64)
    rows[is_taken] = np.concatenate(samples)
    return rows, is_taken
