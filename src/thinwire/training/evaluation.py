"""The metrics of a run. Sums over rows travel between processes, and rows never do."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.exchange.network import Network
from thinwire.kernels.rows import norms
from thinwire.objectives.sampled import Scores
from thinwire.training import optimum
from thinwire.training.assessment import pooling, tally_of
from thinwire.training.replicas import mean_buffers
from thinwire.training.stage import Stage

Metrics = dict[str, Any]
ACCURACIES = ("accuracy", "test_accuracy")


class Evaluator:
    """All is over the agents that are present: their points, and their data."""

    def __init__(self, stage: Stage, network: Network) -> None:
        self._objective, self._network, self._team, self._task = stage.objective, network, stage.reporters, stage.task
        self._agents, self._optimum = stage.reported_agents, stage.optimum
        self._is_weighed_alone = stage.task.weighting == "size" and not stage.reports_all
        """Whether this is a site whose `f_i` is scaled by its share of all rows. Its own metrics leave that out."""

    @property
    def agents(self) -> int:
        moment = self._network.moment
        return int(moment.present.sum()) if moment else self._agents

    def mean_model(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The agents' mean point, and its buffers."""
        objective, agents = self._objective, self.agents
        if x.dim() == 2:
            x = self._team.reduce((self._present(x).sum(0, dtype=torch.float64) / agents).to(x.dtype))
        return x, mean_buffers(objective.buffers, self._present(objective.statistics), agents, self._team)

    def gradient(self, x: Tensor) -> Tensor:
        """`∇f` at the mean point."""
        mean, buffers = self.mean_model(x)
        return self._summed(self._objective.full_gradient(mean, buffers), mean) / self.agents

    def evaluate(self, x: Tensor, mean_model: bool, worst: Collection[str]) -> Metrics:
        task, metrics = self._task, {}
        points = x.expand(len(self._objective.local), -1)
        if mean_model:
            mean, buffers = self.mean_model(x)
            metrics = self.at(mean, buffers)
            if x.dim() == 2:
                metrics["consensus_gap"] = self._sums({"": self._present(norms(x - mean, 2)).sum().item()})[""]
        if x.dim() == 1 and not self._objective.buffers.sizes and mean_model:  # every agent holds the mean model
            own_tests = self._own_tests(points) if task.test and not task.shared_test else {}
            return metrics | {f"worst_{name}": metrics.get(name) for name in worst} | {
                "local_loss": metrics["loss"],
                "local_test_accuracy": own_tests.get("local_test_accuracy", metrics.get("test_accuracy")),
            }  # fmt: skip
        own = self._objective.scores(points, self._objective.statistics).sums["loss"]
        metrics["local_loss"] = self._sums({"": self._loss(own, points)})[""] / self.agents
        # On one test set for all, the agents' own models cost a pass each, so they wait to be asked for.
        if task.test and (not task.shared_test or "test_accuracy" in worst or not mean_model):
            metrics |= self._own_tests(points)
        travelling = [name for name in worst if not (name == "test_accuracy" and task.shared_test)]
        metrics |= self._worst(points, travelling) if travelling else {}
        if "test_accuracy" not in worst:
            metrics.pop("worst_test_accuracy", None)
        return metrics

    def measure(self, x: Tensor, column: str) -> float | None:
        """One column, at less cost than all of them."""
        name = column.removeprefix("worst_")
        train, gradient, points = (
            not name.startswith("test_"),
            name == "grad_norm",
            x.expand(len(self._objective.local), -1),
        )
        if column.startswith("worst_"):
            return self._worst(points, [name]).get(column)
        if column.startswith(("local_", "consensus_")):
            return self.evaluate(x, column == "consensus_gap", ()).get(column)
        if column in optimum.COLUMNS and self._optimum:
            return self._from_optimum(*self.mean_model(x)).get(column)
        if column.removeprefix("test_") in self._task.named_metrics:
            return self._named(*self.mean_model(x), test=not train).get(column)
        return self._means(*self.mean_model(x), train=train, test=not train, gradient=gradient).get(column)

    def at(self, x: Tensor, buffers: Tensor) -> Metrics:
        """One model on everyone's data."""
        means = self._means(x, buffers, train=True, test=True, gradient=True)
        return means | self._named(x, buffers, False) | self._named(x, buffers, True) | self._from_optimum(x, buffers)

    def _named(self, x: Tensor, buffers: Tensor, test: bool) -> Metrics:
        names = {"test_" * test + column: name for column, name in self._task.named_metrics.items()}
        if not names or (test and not self._task.test):
            return {}
        tally = tally_of(self._objective, x, buffers, test, self._team)
        return tally.metrics(names, self._task.positive, pooling(self._team))

    def _from_optimum(self, x: Tensor, buffers: Tensor) -> Metrics:
        """While an agent is away the others minimise another `f`."""
        return self._optimum.measure(x, buffers) if self._optimum and self.agents == self._agents else {}

    def _means(self, x: Tensor, buffers: Tensor, *, train: bool, test: bool, gradient: bool) -> Metrics:
        objective, task, sums, metrics = self._objective, self._task, {}, {}
        if train:
            scores = objective.scores(x, buffers, gradient=gradient)
            sums = _totals(scores, objective.sizes, objective.present, "") | {
                "loss": self._loss(scores.sums["loss"], x)
            }
            if scores.gradient is not None:
                metrics["grad_norm"] = norms(self._summed(scores.gradient, x)[None], 2).item() / self.agents
        if test and task.test and (self._team.leads or not task.shared_test):
            counted = np.ones(1, bool) if task.shared_test else objective.present
            sums |= _totals(objective.scores(x, buffers, test=True), task.test.sizes, counted, "test_")
        totals = self._sums(sums)
        for column in (prefix + name for name in ("loss", "accuracy", *task.metrics) for prefix in ("", "test_")):
            count = self.agents if column == "loss" else totals.get(f" {column}")
            if column in totals and count and not (math.isnan(totals[column]) and column in ACCURACIES):
                metrics[column] = totals[column] / count
        return metrics

    def _own_tests(self, points: Tensor) -> Metrics:
        """Each agent's own model on its own test data. No model travels."""
        scores = self._objective.scores(points, self._objective.statistics, test=True)
        counted = self._objective.present & ((scores.labels > 0) | np.isnan(scores.sums["accuracy"]))
        ours = (scores.sums["accuracy"][counted] / scores.labels[counted].clip(1)).tolist()
        shares = gather_lists(self._team.gather, ours)
        if not shares or any(map(math.isnan, shares)):
            return {}
        worst = {"worst_test_accuracy": min(shares)} if self._task.shared_test else {}
        return {"local_test_accuracy": math.fsum(shares) / len(shares), **worst}

    def _worst(self, points: Tensor, names: list[str]) -> Metrics:
        train, test, gradient = names != ["test_accuracy"], "test_accuracy" in names, "grad_norm" in names
        each = [self._means(*model, train=train, test=test, gradient=gradient) for model in self._every_model(points)]
        return {
            f"worst_{name}": float((np.min if "accuracy" in name else np.max)([metrics[name] for metrics in each]))
            for name in names
            if name in each[0]
        }

    def _every_model(self, points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        ours = {"x": self._present(points), "buffers": self._present(self._objective.statistics)}
        for rank in range(self._team.size):
            block = self._team.broadcast_tensors(ours, rank)
            yield from zip(block["x"].to(points.device), block["buffers"].to(points.device), strict=True)

    def _loss(self, sums: np.ndarray, x: Tensor) -> float:
        """The sum of the local agents' `f_i`."""
        objective = self._objective
        penalties = objective.penalty(x).cpu().numpy() if self._task.l2 or self._task.nonconvex else 0.0
        weights = 1.0 if self._is_weighed_alone else objective.weights
        return float(np.sum((weights * sums / objective.sizes + penalties)[objective.present]))

    def _summed(self, gradient: Tensor, x: Tensor) -> Tensor:
        """The sum of the reported agents' `∇f_i` at `x`, from that of the local ones."""
        if not self._is_weighed_alone:
            return self._team.reduce(gradient)
        of_penalty = torch.func.grad(self._objective.penalty)(x)  # which the share does not scale
        return (gradient - of_penalty) / self._objective.weights.item() + of_penalty

    def _present(self, rows: Tensor) -> Tensor:
        present = self._objective.present
        return rows if present.all() else rows[torch.from_numpy(present)]

    def _sums(self, ours: dict[str, Any]) -> dict[str, float]:
        parts = self._team.gather({name: float(value) for name, value in ours.items()})
        return {name: sum(part.get(name, 0.0) for part in parts) for name in {name for part in parts for name in part}}


def _totals(scores: Scores, sizes: np.ndarray, counted: np.ndarray, prefix: str) -> dict[str, float]:
    """Each column's sum, and under its name with a space in front, what the sum is over."""
    counts = {
        f" {prefix}{name}": (scores.labels if name == "accuracy" else sizes)[counted].sum() for name in scores.sums
    }
    return {prefix + name: values[counted].sum() for name, values in scores.sums.items()} | counts
