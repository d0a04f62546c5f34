"""95% intervals for accuracy and AUC. They say how much a result owes to which rows happen to be there.

Both are *score* intervals: the true values from which the measured one lies within 1.96 standard errors. Unlike
"measured ± 1.96 errors", these stay within [0, 1], and do not shrink to nothing at a perfect result on a few rows.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from thinwire.metrics.auc import ranked_classes

Z = 1.959963984540054
HALVINGS = 40

Interval = list[float]


def intervals(metrics: Mapping[str, float], labels: np.ndarray) -> dict[str, Interval]:
    """Return `NAME_interval` for those of "accuracy" and "auc" that are among the metrics.

    `labels` has each class's number of rows.
    """
    found = {}
    if "accuracy" in metrics and labels.sum():
        found["accuracy_interval"] = accuracy_interval(metrics["accuracy"], labels.sum())
    if math.isfinite(metrics.get("auc", math.nan)):
        found["auc_interval"] = auc_interval(metrics["auc"], labels)
    return found


def accuracy_interval(accuracy: float, rows: float) -> Interval:
    """Return Wilson's interval."""
    return _score_interval(accuracy, lambda p: p * (1 - p) / rows)


def auc_interval(auc: float, labels: np.ndarray) -> Interval:
    """Return the score interval with Hanley and McNeil's variance, in Newcombe's symmetric form.

    With over two classes, the AUC is a mean over classes, and its standard error is at most the mean of theirs.
    """
    positives = labels[ranked_classes(len(labels))].astype(float)
    positives = positives[positives > 0]
    pairs = positives * (labels.sum() - positives)
    mean_of_errors = float(np.mean(pairs**-0.5))
    half_the_rows = labels.sum() / 2

    def variance(a: float) -> float:
        shared_rows = (half_the_rows - 1) * ((1 - a) / (2 - a) + a / (1 + a))
        return a * (1 - a) * (1 + shared_rows) * mean_of_errors**2

    return _score_interval(auc, variance)


def _score_interval(measured: float, variance: Callable[[float], float]) -> Interval:
    """Find by bisection how far the true value may lie on each side."""
    ends = []
    for outside in (0.0, 1.0):
        inside = measured
        for _ in range(HALVINGS):
            middle = (inside + outside) / 2
            if (middle - measured) ** 2 <= Z**2 * variance(middle):
                inside = middle
            else:
                outside = middle
        ends.append(float(inside))
    return ends
