"""The metrics that go by name. They follow from sums over rows, as scikit-learn defines them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from thinwire.errors import InputError, unknown
from thinwire.objectives.answers import Answers
from thinwire.objectives.auc import Total, areas

OF_CLASSES = ("auc", "precision", "recall", "f1", "balanced_accuracy")
OF_NUMBERS = ("rmse", "mae")
MOST_CONFUSED = 30
MOST_RANKED = 1000


def known_metric(name: str) -> str:
    if name.lower() not in (*OF_CLASSES, *OF_NUMBERS):
        raise unknown("metric", name, (*OF_CLASSES, *OF_NUMBERS))
    return name.lower()


def _nothing() -> np.ndarray:
    return np.zeros(0)


@dataclass
class Tally:
    """Of some rows. An array stays empty until there is something to count in it."""

    keeps_scores: bool = False
    counts: np.ndarray = field(default_factory=_nothing)
    """For each class: its labels, the times that it is predicted, and the right ones among those."""
    confusion: np.ndarray = field(default_factory=_nothing)
    """By label, then by prediction."""
    errors: np.ndarray = field(default_factory=_nothing)
    """Their number, the sum of their sizes, and that of their squares."""
    ranked: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Scores and labels, which never travel."""

    def add(self, outcome: Answers | Tensor) -> None:
        if isinstance(outcome, Tensor):
            errors = np.array([outcome.numel(), outcome.abs().sum().item(), outcome.square().sum().item()])
            self.errors = sum_of([self.errors, errors])
            return
        actual, predicted, classes = outcome.actual().cpu().numpy(), outcome.predicted().cpu().numpy(), outcome.classes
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
        for name in names:
            if name in OF_CLASSES and not self.counts.size:
                raise InputError(
                    f"{name} is for a classifier, and neither the loss nor the labels show this model to be one"
                    + f". For regression there are {' and '.join(OF_NUMBERS)}" * bool(self.errors.size)
                )
            if name in OF_NUMBERS and not self.errors.size:
                raise InputError(f"{name} is for regression, with one output for each target. Remove it")

    def metrics(self, names: Mapping[str, str], positive: int, total: Total) -> dict[str, float]:
        """By column, over all processes. One that these rows leave undefined is left out."""
        counts, errors, values = total(self.counts), total(self.errors), {}
        if counts.size and counts.any():
            values = _of_counts(counts, positive)
            if "auc" in names.values() and np.count_nonzero(counts[0]) > 1:
                values["auc"] = self._auc(counts[0], total)
        elif errors.size and errors[0]:
            values = {"mae": errors[1] / errors[0], "rmse": math.sqrt(errors[2] / errors[0])}
        return {column: float(values[name]) for column, name in names.items() if name in values}

    def _auc(self, labels: np.ndarray, total: Total) -> float:
        """With more than two classes, the mean of each that occurs against the rest."""
        classes = np.arange(len(labels))[int(len(labels) == 2) :]
        none = np.zeros((0, len(classes))), np.zeros(0, int)
        scores, actual = map(np.concatenate, zip(none, *self.ranked, strict=True))
        return float(areas(scores, actual[:, None] == classes, total)[labels[classes] > 0].mean())


def sum_of(arrays: Iterable[np.ndarray]) -> np.ndarray:
    filled = [array for array in arrays if array.size]
    return np.sum(filled, 0) if filled else _nothing()


def _of_counts(counts: np.ndarray, positive: int) -> dict[str, float]:
    """Of two classes, for the `positive` one. Of more, the mean over those that occur or are predicted."""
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
