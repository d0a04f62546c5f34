"""Computes the metrics of a run at one step."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.kernels.rows import norms
from thinwire.metrics.columns import FROM_OPTIMUM
from thinwire.metrics.optimum import Optimum
from thinwire.metrics.tallies import pooling, tally_of
from thinwire.objectives.sampled import SampledObjective, Scores
from thinwire.teams.buffers import mean_buffers
from thinwire.transport.collectives import Collectives

Metrics = dict[str, Any]
"""One row, by column."""


class Evaluator:
    """Measures over the agents that are present: their points, and their data. Every process makes each call.

    `x` has a row for each local agent, or with a server is the one point of all.

    Args:
        ranks: the processes that share these metrics.
        agents: how many agents those processes hold.
        count_present: returns how many of them have not left.
    """

    def __init__(
        self,
        objective: SampledObjective,
        ranks: Collectives,
        agents: int,
        optimum: Optimum | None,
        count_present: Callable[[], int],
    ) -> None:
        self._objective = objective
        self._task = objective.task
        self._ranks = ranks
        self._all_agents = agents
        self._optimum = optimum
        self._count_present = count_present
        self._is_weighed_alone = self._task.weighting == "size" and agents < self._task.agents
        """Whether this is a site whose `f_i` is scaled by its share of all rows. Its own metrics leave that out."""

    @property
    def agents(self) -> int:
        return self._count_present()

    def mean_model(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the agents' mean point, and its buffers."""
        objective = self._objective
        if x.dim() == 2:
            our_share = self._present(x).sum(0, dtype=torch.float64) / self.agents
            x = self._ranks.reduce(our_share.to(x.dtype))
        return x, mean_buffers(objective.buffers, self._present(objective.statistics), self.agents, self._ranks)

    def gradient(self, x: Tensor) -> Tensor:
        """Return `∇f` at the mean point."""
        mean, buffers = self.mean_model(x)
        return self._total_gradient(self._objective.full_gradient(mean, buffers), mean) / self.agents

    def evaluate(self, x: Tensor, with_mean: bool, worst: Collection[str]) -> Metrics:
        """Return the metrics of the agents' own models, and if asked those of their mean and of the `worst` agent."""
        metrics = {}
        if with_mean:
            mean, buffers = self.mean_model(x)
            metrics = self.at(mean, buffers)
            metrics |= self._consensus(x, mean)
        points = self._as_rows(x)
        if with_mean and x.dim() == 1 and not self._objective.buffers.sizes:
            return metrics | self._of_equal_models(points, metrics, worst)
        return metrics | self._of_own_models(points, with_mean, worst)

    def without_data(self, x: Tensor) -> Metrics:
        """Return the metrics that follow from the points alone."""
        mean, _ = self.mean_model(x)
        return self._consensus(x, mean)

    def measure(self, x: Tensor, column: str) -> float | None:
        """Return one column, at less cost than all of them."""
        if column.startswith("worst_"):
            return self._worst(self._as_rows(x), [column.removeprefix("worst_")]).get(column)
        if column.startswith(("local_", "consensus_")):
            return self.evaluate(x, with_mean=column == "consensus_gap", worst=()).get(column)
        mean, buffers = self.mean_model(x)
        test = column.startswith("test_")
        if column in FROM_OPTIMUM and self._optimum:
            return self._from_optimum(mean, buffers).get(column)
        if column.removeprefix("test_") in self._task.named_metrics:
            return self._named(mean, buffers, test).get(column)
        return self._means(mean, buffers, train=not test, test=test, gradient=column == "grad_norm").get(column)

    def at(self, x: Tensor, buffers: Tensor) -> Metrics:
        """Return the metrics of one model on everyone's data."""
        metrics = self._means(x, buffers, train=True, test=True, gradient=True)
        metrics |= self._named(x, buffers, test=False)
        metrics |= self._named(x, buffers, test=True)
        return metrics | self._from_optimum(x, buffers)

    # One model on everyone's data

    def _means(self, x: Tensor, buffers: Tensor, *, train: bool, test: bool, gradient: bool) -> Metrics:
        """Return the loss, the accuracy and the user's own metrics, each of which is a mean over rows or labels."""
        objective = self._objective
        task = self._task
        metrics = {}
        sums: dict[str, tuple[float, float]] = {}
        if train:
            scores = objective.scores(x, buffers, gradient=gradient)
            sums = sums_and_counts(scores, objective.sizes, objective.present, prefix="")
            sums["loss"] = (self._sum_of_losses(scores.sums["loss"], x), float(objective.present.sum()))
            if scores.gradient is not None:
                metrics["grad_norm"] = norms(self._total_gradient(scores.gradient, x)[None], 2).item() / self.agents
        if test and task.test and (self._ranks.leads or not task.shared_test):
            counted = np.ones(1, bool) if task.shared_test else objective.present
            sums |= sums_and_counts(objective.scores(x, buffers, test=True), task.test.sizes, counted, prefix="test_")
        everyones = self._ranks.gather(sums)
        for name in ("loss", "accuracy", *task.metrics):
            for column in (name, f"test_{name}"):
                total = sum(theirs[column][0] for theirs in everyones if column in theirs)
                count = sum(theirs[column][1] for theirs in everyones if column in theirs)
                is_unknown = name == "accuracy" and math.isnan(total)
                if count and not is_unknown:
                    metrics[column] = total / count
        return metrics

    def _named(self, x: Tensor, buffers: Tensor, test: bool) -> Metrics:
        prefix = "test_" if test else ""
        names = {prefix + column: name for column, name in self._task.named_metrics.items()}
        if not names or (test and not self._task.test):
            return {}
        tally = tally_of(self._objective, x, buffers, test, self._ranks)
        return tally.metrics(names, self._task.positive, pooling(self._ranks))

    def _from_optimum(self, x: Tensor, buffers: Tensor) -> Metrics:
        """Measure against the optimum, unless an agent is away. The others then minimise another `f`."""
        if self._optimum and self.agents == self._all_agents:
            return self._optimum.measure(x, buffers)
        return {}

    # Each agent's own model

    def _consensus(self, x: Tensor, mean: Tensor) -> Metrics:
        if x.dim() == 1:
            return {}
        return {"consensus_gap": self._total(self._present(norms(x - mean, 2)).sum().item())}

    def _of_equal_models(self, points: Tensor, of_mean: Metrics, worst: Collection[str]) -> Metrics:
        """Return the metrics of the agents' own models, where each is the mean model and so needs no further pass."""
        metrics = {f"worst_{name}": of_mean.get(name) for name in worst}
        metrics["local_loss"] = of_mean["loss"]
        own_tests = self._own_tests(points) if self._task.test and not self._task.shared_test else {}
        metrics["local_test_accuracy"] = own_tests.get("local_test_accuracy", of_mean.get("test_accuracy"))
        return metrics

    def _of_own_models(self, points: Tensor, with_mean: bool, worst: Collection[str]) -> Metrics:
        task = self._task
        losses = self._objective.scores(points, self._objective.statistics).sums["loss"]
        metrics = {"local_loss": self._total(self._sum_of_losses(losses, points)) / self.agents}
        # On one test set for all, the agents' own models cost a pass each, so they wait to be asked for.
        if task.test and (not task.shared_test or "test_accuracy" in worst or not with_mean):
            metrics |= self._own_tests(points)
        if "test_accuracy" not in worst:
            metrics.pop("worst_test_accuracy", None)
        # The worst accuracy on a shared test set is known by now. For the rest, the models must travel.
        if travelling := [name for name in worst if not (name == "test_accuracy" and task.shared_test)]:
            metrics |= self._worst(points, travelling)
        return metrics

    def _own_tests(self, points: Tensor) -> Metrics:
        """Return the accuracy of each agent's own model on its own test data. No model travels."""
        scores = self._objective.scores(points, self._objective.statistics, test=True)
        right = scores.sums["accuracy"]
        counted = self._objective.present & ((scores.labels > 0) | np.isnan(right))
        accuracies = gather_lists(self._ranks.gather, (right[counted] / scores.labels[counted].clip(1)).tolist())
        if not accuracies or any(map(math.isnan, accuracies)):
            return {}
        metrics = {"local_test_accuracy": math.fsum(accuracies) / len(accuracies)}
        if self._task.shared_test:
            metrics["worst_test_accuracy"] = min(accuracies)
        return metrics

    def _worst(self, points: Tensor, names: list[str]) -> Metrics:
        """Measure every agent's model on everyone's data, and return the worst value of each of these metrics."""
        train = names != ["test_accuracy"]
        test = "test_accuracy" in names
        gradient = "grad_norm" in names
        each = [self._means(*model, train=train, test=test, gradient=gradient) for model in self._every_model(points)]
        worst = {}
        for name in names:
            if name in each[0]:
                values = np.array([metrics[name] for metrics in each])
                worst[f"worst_{name}"] = float(values.min() if "accuracy" in name else values.max())
        return worst

    def _every_model(self, points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each agent's point and buffers, a process's block at a time."""
        ours = {"x": self._present(points), "buffers": self._present(self._objective.statistics)}
        for rank in range(self._ranks.size):
            block = self._ranks.broadcast_tensors(ours, rank)
            yield from zip(block["x"].to(points.device), block["buffers"].to(points.device), strict=True)

    # Sums over agents and processes

    def _sum_of_losses(self, sums: np.ndarray, x: Tensor) -> float:
        """Return the sum of the local agents' `f_i`, given each one's loss summed over its rows."""
        objective = self._objective
        penalties = objective.penalty(x).cpu().numpy() if self._task.l2 or self._task.nonconvex else 0.0
        weights = 1.0 if self._is_weighed_alone else objective.weights
        return float(np.sum((weights * sums / objective.sizes + penalties)[objective.present]))

    def _total_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """Return the sum of the reported agents' `∇f_i` at `x`, given that of the local ones."""
        if not self._is_weighed_alone:
            return self._ranks.reduce(gradient)
        of_penalty = torch.func.grad(self._objective.penalty)(x)  # which the share does not scale
        return (gradient - of_penalty) / self._objective.weights.item() + of_penalty

    def _total(self, ours: float) -> float:
        return sum(self._ranks.gather(ours))

    def _as_rows(self, x: Tensor) -> Tensor:
        return x.expand(len(self._objective.local), -1)

    def _present(self, rows: Tensor) -> Tensor:
        present = self._objective.present
        return rows if present.all() else rows[torch.from_numpy(present)]


def sums_and_counts(
    scores: Scores, sizes: np.ndarray, counted: np.ndarray, prefix: str
) -> dict[str, tuple[float, float]]:
    """Return, by column, the sum over the `counted` shards and the number of rows or labels that it is over."""
    found = {}
    for name, sums in scores.sums.items():
        counts = scores.labels if name == "accuracy" else np.broadcast_to(sizes, sums.shape)
        found[prefix + name] = (float(sums[counted].sum()), float(counts[counted].sum()))
    return found
