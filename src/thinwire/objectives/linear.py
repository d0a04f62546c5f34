"""The linear models in closed form. Sparse rows stay sparse."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from thinwire import kernels
from thinwire.kernels import linear
from thinwire.objectives.answers import Answers
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.logistic import LogisticSmoothness
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.sampled import Scores
from thinwire.objectives.shards import Pool, Shards
from thinwire.objectives.smoothness import Smoothness


class LinearObjective(ModuleObjective):
    """Off the CPU, and for a user's own metrics, these models run as the modules that they also are."""

    def rehearse(self) -> None:
        pass

    def plan_batches(self, batch_size: BatchSize) -> None:
        if self.device.type != "cpu":
            super().plan_batches(batch_size)

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        if not kernels.is_compiled(x):
            return super().gradient(x, t, batch_size)
        terms = self._batch(self.draw(t, batch_size))
        return self._from_kernel(linear.gradients(self._train[0], terms, self._to_kernel(x)))

    def loss(self, x: Tensor, t: int) -> Tensor:
        if not kernels.is_compiled(x):
            return super().loss(x, t)
        terms = self._batch(self.rows_at(t, self.batch_size))
        means = linear.losses(self._train[0], terms, self._to_kernel(x))[:, 0] / np.diff(terms.bounds)
        return torch.from_numpy(terms.weights * means).to(x.dtype) + self.penalty(x)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        if not kernels.is_compiled(x):
            return super().fractional_gradient(x, t, rule, only)
        if only is None and rule.order == 1:
            return self.gradient(x, t)
        wanted = np.tile(np.arange(self.size), (len(self.local), 1)) if only is None else only
        if self._order is not None:
            wanted = self._order[1][wanted]
        nodes = (*rule.quadrature, float(rule.mu), float(rule.delta))
        terms = self._batch(self.draw(t, None))
        return self._from_kernel(linear.fractional_gradients(self._train[0], terms, self._to_kernel(x), wanted, nodes))

    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        if not kernels.is_compiled(x) or self.task.metrics:
            return super().scores(x, statistics, test=test, gradient=gradient)
        (design, terms), points = self._test if test else self._train, self._to_kernel(x)
        if len(points) > len(terms.weights):  # each agent's own model on the one test set
            sums = np.vstack([linear.losses(design, terms, point[None]) for point in points])
        else:
            sums = linear.losses(design, terms, points)
        labels = np.broadcast_to(np.diff(terms.bounds), len(sums))
        slope = self.full_gradient(x, statistics) if gradient else None
        return Scores({"loss": sums[:, 0], "accuracy": sums[:, 1]}, labels, slope)

    def outcomes(self, x: Tensor, statistics: Tensor, shards: Shards) -> Iterator[tuple[int, Answers | Tensor]]:
        assert isinstance(shards, Pool)
        weights = self.parameters.views(x.cpu())
        bias, inputs = weights.pop("bias", 0), shards.inputs.reshape(len(shards.targets), self.shapes[0][1])
        scores = torch.from_numpy(inputs @ torch.stack([*weights.values()]).sum(0).numpy().T) + bias
        labels, all_count = torch.from_numpy(shards.targets.astype(np.int64)), torch.ones(len(scores), dtype=torch.bool)
        is_binary = self.task.link == linear.LOGISTIC
        answers = Answers(scores[:, 0], labels, all_count, 0.0) if is_binary else Answers(scores, labels, all_count)
        return enumerate(answers.of_rows(slice(*ends)) for ends in pairwise(shards.bounds.tolist()))

    def full_gradient(self, x: Tensor, statistics: Tensor) -> Tensor:
        if not kernels.is_compiled(x):
            return super().full_gradient(x, statistics)
        return self._from_kernel(linear.gradients(*self._train, self._to_kernel(x))[self.present]).sum(0)

    def batch_bytes(self, batch_size: int) -> float:
        return 16.0 * batch_size * len(self.local) if self.device.type == "cpu" else super().batch_bytes(batch_size)

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self.task.link != linear.LOGISTIC:
            return super().smoothness(x, layerwise)
        if layerwise not in self._exact:
            self._exact[layerwise] = LogisticSmoothness(*self._train, x.double().cpu().numpy(), layerwise)
        return self._exact[layerwise]

    def _batch(self, rows: np.ndarray | None) -> linear.Terms:
        whole = self._train[1]
        if rows is None:
            return whole
        bounds = np.arange(0, rows.size + 1, rows.shape[1])
        return linear.Terms((rows + whole.bounds[:-1, None]).ravel(), bounds, *whole[2:])

    def _to_kernel(self, x: Tensor) -> np.ndarray:
        points = x.numpy().reshape(-1, x.shape[-1])
        return np.ascontiguousarray(points if self._order is None else points[:, self._order[0]])

    def _from_kernel(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows if self._order is None else rows.take(self._order[1], axis=1))

    @cached_property
    def _order(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The kernels take an intercept as the weight of a last, constant feature: that order, and its inverse."""
        if "bias" not in self.parameters.tensors:
            return None
        weight, bias = self.parameters.views(torch.arange(self.size)).values()
        order = torch.column_stack([weight, bias]).flatten().numpy()
        return order, order.argsort()

    @cached_property
    def _exact(self) -> dict[bool, Smoothness]:
        return {}

    @cached_property
    def _train(self) -> tuple[linear.Design, linear.Terms]:
        return self._prepare(self.task.train, self.weights)

    @cached_property
    def _test(self) -> tuple[linear.Design, linear.Terms]:
        assert self.task.test is not None
        return self._prepare(self.task.test, np.ones(len(self.task.test.sizes)))

    def _prepare(self, pool: object, weights: np.ndarray) -> tuple[linear.Design, linear.Terms]:
        assert isinstance(pool, Pool)
        assert self.task.link is not None
        real, count = np.dtype(f"f{self.dtype.itemsize}"), pool.inputs.shape[0]
        ones = np.ones((count, int(self._order is not None)), real)
        if isinstance(pool.inputs, np.ndarray):
            matrix = np.hstack([pool.inputs.reshape(count, -1), ones], dtype=real, casting="unsafe")
            parts = matrix.ravel(), np.zeros(0, np.uint32), np.arange(count + 1) * matrix.shape[1]
        else:
            matrix = hstack([pool.inputs, csr_array(ones)], format="csr", dtype=real)
            matrix.sum_duplicates()
            parts = matrix.data, matrix.indices.astype(np.uint32), matrix.indptr.astype(np.int64)
        width, outputs = matrix.shape[1], self.shapes[0][0]
        design = linear.Design(
            *parts, pool.targets.astype(np.int64), width, self.size // width, outputs, self.task.link
        )
        return design, linear.Terms(
            np.arange(count), pool.bounds, weights, float(self.task.l2), float(self.task.nonconvex)
        )
