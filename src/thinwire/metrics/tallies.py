"""The metrics that go by name. They follow from sums over rows, and are defined as in scikit-learn."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from thinwire.errors import InputError
from thinwire.metrics.auc import Total, areas, mean_area, ranked_classes
from thinwire.objectives.predictions import Answers
from thinwire.objectives.problem import METRICS_OF_CLASSES, METRICS_OF_NUMBERS
from thinwire.objectives.sampled import SampledObjective
from thinwire.transport.collectives import Collectives

MOST_CONFUSED = 30
"""With more classes there is no confusion matrix."""
MOST_RANKED = 1000
"""The most classes for the AUC."""


def _nothing() -> np.ndarray:
    return np.zeros(0)


@dataclass
class Tally:
    """Counts and error sums over a set of rows. Tallies add up, so processes can pool them.

    An array stays empty until there is something to count in it.
    """

    keeps_scores: bool = False
    """Whether the AUC is wanted."""
    counts: np.ndarray = field(default_factory=_nothing)
    """Three rows with a column for each class: its labels, the times that it is predicted, and the right ones."""
    confusion: np.ndarray = field(default_factory=_nothing)
    """By label, then by prediction."""
    errors: np.ndarray = field(default_factory=_nothing)
    """For a regression: the number of errors, the sum of their absolute values, and the sum of their squares."""
    ranked: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Scores and labels, which never travel."""

    def add(self, outcome: Answers | Tensor) -> None:
        """Count in a classifier's answers, or a regression's errors."""
        if isinstance(outcome, Tensor):
            errors = np.array([outcome.numel(), outcome.abs().sum().item(), outcome.square().sum().item()])
            self.errors = sum_of([self.errors, errors])
            return
        actual = outcome.actual().cpu().numpy()
        predicted = outcome.predicted().cpu().numpy()
        classes = outcome.classes
        counts = [np.bincount(each, minlength=classes) for each in (actual, predicted, actual[actual == predicted])]
        self.counts = sum_of([self.counts, np.stack(counts)])
        if classes <= MOST_CONFUSED:
            confusion = np.bincount(actual * classes + predicted, minlength=classes**2).reshape(classes, classes)
            self.confusion = sum_of([self.confusion, confusion])
        if self.keeps_scores:
            if classes > MOST_RANKED:
                raise InputError(f"auc is for up to {MOST_RANKED:,} classes, and the model has {classes:,}. Remove it")
            self.ranked.append((outcome.ranking().cpu().numpy(), actual))

    def require(self, names: Iterable[str]) -> None:
        """Refuse metrics that do not suit the kind of model that this tally has counted."""
        for name in names:
            if name in METRICS_OF_CLASSES and not self.counts.size:
                hint = f". For regression there are {' and '.join(METRICS_OF_NUMBERS)}" if self.errors.size else ""
                raise InputError(
                    f"{name} is for a classifier, and neither the loss nor the labels show this model to be one{hint}"
                )
            if name in METRICS_OF_NUMBERS and not self.errors.size:
                raise InputError(f"{name} is for regression, with one output for each target. Remove it")

    def metrics(self, names: Mapping[str, str], positive: int, total: Total) -> dict[str, float]:
        """Return the metrics by column, over all rows that `total` pools. One that they leave undefined is left out.

        Args:
            names: each column's metric.
            positive: the class that precision and recall are about, if there are two.
        """
        counts = total(self.counts)
        errors = total(self.errors)
        values = {}
        if counts.size and counts.any():
            values = _of_counts(counts, positive)
            labels = counts[0]
            if "auc" in names.values() and np.count_nonzero(labels) > 1:
                values["auc"] = self.auc(labels, total)
        elif errors.size and errors[0]:
            number, sizes, squares = errors
            values = {"mae": sizes / number, "rmse": math.sqrt(squares / number)}
        return {column: float(values[name]) for column, name in names.items() if name in values}

    def auc(self, labels: np.ndarray, total: Total) -> float:
        """Return the AUC over all rows that `total` pools, given their number of `labels` of each class."""
        return mean_area(areas(*self.scores_by_class(len(labels)), total), labels)

    def scores_by_class(self, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' scores for each of the `ranked_classes`, and whether a row is of that class."""
        columns = ranked_classes(classes)
        scores = np.concatenate([np.zeros((0, len(columns))), *(scores for scores, _ in self.ranked)])
        actual = np.concatenate([np.zeros(0, int), *(actual for _, actual in self.ranked)])
        return scores, actual[:, None] == columns


def tally_of(objective: SampledObjective, x: Tensor, buffers: Tensor, test: bool, ranks: Collectives) -> Tally:
    """Return one model's tally on this process's training or test rows."""
    tally = new_tally(objective)
    for _, outcome in local_outcomes(objective, x, buffers, test, ranks):
        tally.add(outcome)
    return tally


def new_tally(objective: SampledObjective) -> Tally:
    return Tally(keeps_scores="auc" in objective.task.named_metrics.values())


def local_outcomes(
    objective: SampledObjective, x: Tensor, buffers: Tensor, test: bool, ranks: Collectives
) -> Iterator[tuple[int, Answers | Tensor]]:
    """Yield one model's outcomes on the rows that this process counts, each with its shard's place.

    Those are the rows of the agents that are present. A test set that all share falls to rank 0.
    """
    shards = objective.task.test if test else objective.task.train
    is_shared = test and objective.task.shared_test
    if not shards or (is_shared and not ranks.leads):
        return
    for place, outcome in objective.outcomes(x, buffers, shards, range(len(shards.sizes))):
        if shards.sizes[place] and (is_shared or objective.present[place]):
            yield place, outcome


def pooling(ranks: Collectives) -> Total:
    """Return the function that adds up an array over these processes."""

    def total(ours: np.ndarray) -> np.ndarray:
        return sum_of(map(np.array, ranks.gather(ours.tolist()))) if ranks.size > 1 else ours

    return total


def sum_of(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Add up those arrays that are not empty."""
    filled = [array for array in arrays if array.size]
    return np.sum(filled, 0) if filled else _nothing()


def _of_counts(counts: np.ndarray, positive: int) -> dict[str, float]:
    """Return the `positive` class's metrics. With over two classes, average over those that occur or are predicted."""
    labels, predicted, right = counts
    chosen = [positive] if len(labels) == 2 else labels + predicted > 0
    recall = right / labels.clip(1)
    return {
        "accuracy": right.sum() / labels.sum(),
        "precision": (right / predicted.clip(1))[chosen].mean(),
        "recall": recall[chosen].mean(),
        "f1": (2 * right / (labels + predicted).clip(1))[chosen].mean(),
        "balanced_accuracy": recall[labels > 0].mean(),
    }
