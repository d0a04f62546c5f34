"""The objective of the built-in linear models, which have closed forms."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels import linear
from thinwire.objectives.backends.closed_form import ClosedFormBackend
from thinwire.objectives.backends.selector import BackendSelector
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.models import WeightedLoss
from thinwire.objectives.module import ModuleObjective
from thinwire.objectives.predictions import Answers
from thinwire.objectives.sampled import Scores
from thinwire.objectives.shards import Pool, Shards
from thinwire.objectives.smoothness import LogisticSmoothness, Smoothness


class LinearObjective(ModuleObjective):
    """Offers the closed form to the selector, and if that is taken, uses it for losses and scores too.

    Off the CPU, and for a user's own metrics, these models run as the modules that they also are.
    """

    def _set_up(self) -> None:
        # The module is profiled only if it is used.
        self._formulas = ClosedFormBackend(self.workload)
        self.backends = BackendSelector(self.workload, self._formulas)
        self._exact_smoothness: dict[bool, Smoothness] = {}

    def loss(self, x: Tensor, t: int) -> Tensor:
        closed_form = self.backends.closed_form
        if closed_form is None:
            return super().loss(x, t)
        return closed_form.losses(self.rows_at(t, self.batch_size), x) + self.penalty(x)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        closed_form = self.backends.closed_form
        if closed_form is None:
            return super().fractional_gradient(x, t, rule, only)
        if only is None and rule.order == 1:
            return self.gradient(x, t)
        return closed_form.fractional_gradients(self.draw(t, None), x, rule, self._coordinates(only))

    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        closed_form = self.backends.closed_form
        if closed_form is None or self.task.metrics:
            return super().scores(x, statistics, test=test, gradient=gradient)
        data = closed_form.test if test else closed_form.train
        sums = closed_form.shard_sums(x, data)
        labels = np.broadcast_to(np.diff(data.terms.bounds), len(sums))
        gradient_sum = self.full_gradient(x, statistics) if gradient else None
        return Scores({"loss": sums[:, 0], "accuracy": sums[:, 1]}, labels, gradient_sum)

    def full_gradient(self, x: Tensor, statistics: Tensor) -> Tensor:
        closed_form = self.backends.closed_form
        if closed_form is None:
            return super().full_gradient(x, statistics)
        return closed_form.gradient_sum(x, self.present)

    def outcomes(
        self, x: Tensor, statistics: Tensor, shards: Shards, places: range
    ) -> Iterator[tuple[int, Answers | Tensor]]:
        assert isinstance(shards, Pool)
        layers = self.parameters.views(x.cpu())
        bias = layers.pop("bias", 0)
        weight = torch.stack(list(layers.values())).sum(0)  # the two-layer model scores with the sum of its layers
        bounds = shards.bounds[places.start : places.stop + 1]
        rows = slice(bounds[0], bounds[-1])
        inputs = shards.inputs.reshape(len(shards.targets), weight.shape[1])[rows]
        scores = torch.from_numpy(inputs @ weight.numpy().T) + bias
        labels = torch.from_numpy(shards.targets[rows].astype(np.int64))
        counted = torch.ones(len(scores), dtype=torch.bool)
        if self.task.link == linear.LOGISTIC:
            answers = Answers(scores[:, 0], labels, counted, threshold=0.0)
        else:
            answers = Answers(scores, labels, counted)
        starts = (bounds - bounds[0]).tolist()
        return zip(places, (answers.of_rows(slice(*ends)) for ends in pairwise(starts)), strict=True)

    def batch_bytes(self, batch_size: int) -> float:
        if self.device.type != "cpu":
            return super().batch_bytes(batch_size)
        return 16.0 * batch_size * len(self.local)  # the rows are not copied, only their numbers

    def activation_bytes(self, rows: int) -> float:
        return 0 if self.backends.closed_form else super().activation_bytes(rows)

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self.task.link != linear.LOGISTIC or isinstance(self.task.loss, WeightedLoss):
            return super().smoothness(x, layerwise)
        if layerwise not in self._exact_smoothness:
            design, terms = self._formulas.train
            start = x.double().cpu().numpy()
            self._exact_smoothness[layerwise] = LogisticSmoothness(design, terms, start, layerwise)
        return self._exact_smoothness[layerwise]
