"""The back end for the built-in linear models: compiled formulas, in which sparse rows stay sparse.

`kernels/linear.py` does the arithmetic. It takes a `Design`, which is the rows as a matrix, and `Terms`, which say
which of those rows each agent's function sums over. Besides gradients it gives losses and fractional gradients.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from thinwire.kernels import linear
from thinwire.objectives.backends.base import FastBackend, Gradients
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.models import WeightedLoss
from thinwire.objectives.shards import Batch, Pool, Shards


class KernelData(NamedTuple):
    """Whole shards, as the kernels take them."""

    design: linear.Design
    terms: linear.Terms


class _Permutation(NamedTuple):
    to_kernel: np.ndarray
    from_kernel: np.ndarray


class ClosedFormBackend(FastBackend):
    name = "closed form"
    is_compiled = True
    _last_batch: tuple[np.ndarray, linear.Terms] | None = None
    """The last rows with their terms, which a step's second gradient takes again."""

    @cached_property
    def train(self) -> KernelData:
        return self._kernel_data(self._workload.task.train, self._workload.weights)

    @cached_property
    def test(self) -> KernelData:
        shards = self._workload.task.test
        assert shards is not None
        return self._kernel_data(shards, np.ones(len(shards.sizes)))

    def gradients(self, t: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor) -> Gradients:
        values = linear.gradients(self.train.design, self._terms_for(rows), self._to_kernel(x))
        return Gradients(self._from_kernel(values), statistics)

    def on_batch(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        inputs, labels = batch
        batch_size = labels.shape[1]
        design = self._design(inputs.flatten(0, 1).numpy(), labels.flatten().numpy())
        bounds = np.arange(0, labels.numel() + 1, batch_size)
        terms = linear.Terms(np.arange(labels.numel()), bounds, weights.double().numpy(), float(self._l2), 0.0)
        points = self._to_kernel(x)
        result.copy_(self._from_kernel(linear.gradients(design, terms, points)))
        return torch.from_numpy(linear.losses(design, terms, points)[:, 0] / batch_size)

    def gradient_sum(self, x: Tensor, present: np.ndarray) -> Tensor:
        """Return the sum of the gradients of the agents that are `present`, on all their rows."""
        values = linear.gradients(self.train.design, self.train.terms, self._to_kernel(x))
        return self._from_kernel(values[present]).sum(0)

    def clipped_sums(
        self, rows: Sequence[np.ndarray], x: Tensor, x_old: Tensor | None, old_weight: float, clip: float
    ) -> Tensor:
        """Sum `g_row(x) - old_weight * g_row(x_old)` over each agent's `rows`, with each cut to the length `clip`."""
        whole = self.train.terms
        pooled_rows = np.concatenate([own + first for own, first in zip(rows, whole.bounds, strict=False)])
        bounds = np.cumsum([0, *map(len, rows)])
        points = self._to_kernel(x)
        old_points = points if x_old is None else self._to_kernel(x_old)
        sums = linear.clipped_sums(self.train.design, pooled_rows, bounds, points, old_points, old_weight, clip)
        return self._from_kernel(sums)

    def losses(self, rows: np.ndarray | None, x: Tensor) -> Tensor:
        """Return each agent's mean loss on these rows, times its weight, without the penalties."""
        terms = self._terms_for(rows)
        means = linear.losses(self.train.design, terms, self._to_kernel(x))[:, 0] / np.diff(terms.bounds)
        return torch.from_numpy(terms.weights * means).to(x.dtype)

    def shard_sums(self, x: Tensor, data: KernelData) -> np.ndarray:
        """Return, in two columns, each shard's summed loss and its count of correct predictions."""
        points = self._to_kernel(x)
        if len(points) > len(data.terms.weights):  # each agent's own model on the one test set
            return np.vstack([linear.losses(data.design, data.terms, point[None]) for point in points])
        return linear.losses(data.design, data.terms, points)

    def fractional_gradients(self, rows: np.ndarray | None, x: Tensor, rule: Caputo, wanted: np.ndarray) -> Tensor:
        """Return each agent's fractional gradient, which is computed at the coordinates `wanted[i]` only."""
        if self._permutation is not None:
            wanted = self._permutation.from_kernel[wanted]
        kernel_rule = (*rule.quadrature, float(rule.mu), float(rule.delta))
        columns = self._columns if rows is None else None
        terms = self._terms_for(rows)
        values = linear.fractional_gradients(self.train.design, columns, terms, self._to_kernel(x), wanted, kernel_rule)
        return self._from_kernel(values)

    @cached_property
    def _columns(self) -> linear.Columns | None:
        """The training rows by column, if they are sparse."""
        design = self.train.design
        if not len(design.columns):
            return None
        shape = (len(design.labels), design.width)
        by_column = csr_array((design.values, design.columns, design.starts), shape).tocsc()
        return linear.Columns(by_column.data, by_column.indices.astype(np.int64), by_column.indptr.astype(np.int64))

    def _terms_for(self, rows: np.ndarray | None) -> linear.Terms:
        """Return the terms of a batch, whose `rows` count from the start of each agent's shard."""
        whole = self.train.terms
        if rows is None:
            return whole
        if not self._last_batch or self._last_batch[0] is not rows:
            pooled_rows = (rows + whole.bounds[:-1, None]).ravel()
            bounds = np.arange(0, rows.size + 1, rows.shape[1])
            self._last_batch = (rows, linear.Terms(pooled_rows, bounds, whole.weights, whole.l2, whole.nonconvex))
        return self._last_batch[1]

    @cached_property
    def _permutation(self) -> _Permutation | None:
        """How to reorder a point, if the model has an intercept.

        The module has all intercepts after all weights. The kernels take each as the weight of a last, constant
        feature.
        """
        parameters = self._replica.parameters
        if "bias" not in parameters.tensors:
            return None
        weight, bias = parameters.views(torch.arange(sum(parameters.sizes))).values()
        order = torch.column_stack([weight, bias]).flatten().numpy()
        return _Permutation(order, order.argsort())

    def _to_kernel(self, x: Tensor) -> np.ndarray:
        points = x.numpy().reshape(-1, x.shape[-1])
        if self._permutation is not None:
            points = points[:, self._permutation.to_kernel]
        return np.ascontiguousarray(points)

    def _from_kernel(self, values: np.ndarray) -> Tensor:
        if self._permutation is not None:
            values = values.take(self._permutation.from_kernel, axis=1)
        return torch.from_numpy(values)

    def _kernel_data(self, pool: Shards, weights: np.ndarray) -> KernelData:
        assert isinstance(pool, Pool)
        all_rows = np.arange(pool.inputs.shape[0])
        terms = linear.Terms(all_rows, pool.bounds, weights, float(self._l2), float(self._workload.task.nonconvex))
        return KernelData(self._design(pool.inputs, pool.targets), terms)

    def _design(self, inputs: np.ndarray | csr_array, labels: np.ndarray) -> linear.Design:
        link = self._workload.task.link
        assert link is not None
        dtype = np.dtype(f"f{self._replica.dtype.itemsize}")
        rows = inputs.shape[0]
        constant_features = 0 if self._permutation is None else 1
        ones = np.ones((rows, constant_features), dtype)
        if isinstance(inputs, np.ndarray):
            matrix = np.hstack([inputs.reshape(rows, -1), ones], dtype=dtype, casting="unsafe")
            values = matrix.ravel()
            columns = np.zeros(0, np.uint32)
            starts = np.arange(rows + 1) * matrix.shape[1]
        else:
            matrix = hstack([inputs, csr_array(ones)], format="csr", dtype=dtype)
            matrix.sum_duplicates()
            values = matrix.data
            columns = matrix.indices.astype(np.uint32)
            starts = matrix.indptr.astype(np.int64)
        parameters = self._replica.parameters
        width = matrix.shape[1]
        blocks = sum(parameters.sizes) // width
        outputs = parameters.shapes[0][0]
        loss = self._replica.loss
        class_weights = loss.weights.double().numpy() if isinstance(loss, WeightedLoss) else np.ones(max(outputs, 2))
        return linear.Design(
            values, columns, starts, labels.astype(np.int64), class_weights, width, blocks, outputs, link
        )
