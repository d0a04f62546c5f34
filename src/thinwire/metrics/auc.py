"""The area under the ROC curve, of rows that stay at their sites.

The area is the share of (negative, positive) pairs of rows whose scores are in the right order. Sites pool a histogram
of their scores, which settles all pairs that lie in different bins. A bin that holds many of both classes is cut up,
and pooled again. So the error has a bound however the scores are spread.

Real sites have slow links, so they first try one histogram with fixed bins, which as a rule is close enough.
"""

import math
from collections.abc import Callable

import numpy as np

Total = Callable[[np.ndarray], np.ndarray]
"""Returns the sum of an array over all processes. One that has nothing to add may pass an empty array."""

TOLERANCE = 4e-4
"""A bin stays whole if it has less than this share of either class. That is also the most that the area is off."""
BITS = 4
"""Each pass looks at so many more bits of the scores."""
PARTS = 2**BITS

FIXED_BINS = 4096
MOST_FIXED_BINS = 2**17
"""Over all classes. With many classes each gets fewer."""
FIXED_RANGE = 6.0
"""The fixed bins divide `asinh(score)` evenly between minus and plus this, which is a score of about 200."""


def ranked_classes(classes: int) -> np.ndarray:
    """Return the classes that have an area of their own. Of two classes, the second stands for both."""
    return np.array([1]) if classes == 2 else np.arange(classes)


def mean_area(by_class: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean over those of the `ranked_classes` that occur. `labels` has each class's number of rows."""
    return float(by_class[labels[ranked_classes(len(labels))] > 0].mean())


def fixed_histogram(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Count `[rows, columns]` by column, bin and class. A score that is NaN is left out."""
    columns = scores.shape[1]
    bins = min(FIXED_BINS, MOST_FIXED_BINS // columns)
    is_scored = ~np.isnan(scores)
    share_of_range = (np.arcsinh(scores[is_scored]) + FIXED_RANGE) / (2 * FIXED_RANGE)
    bin_of_score = (share_of_range * bins).clip(0, bins - 1).astype(np.int64)
    _, column_of_score = np.nonzero(is_scored)
    histogram = np.zeros((columns, bins, 2), np.int32)
    np.add.at(histogram, (column_of_score, bin_of_score, is_positive[is_scored].astype(int)), 1)
    return histogram


def areas_of_histogram(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's area from a `fixed_histogram`, and the most that it can be off."""
    histogram = histogram.astype(float)
    pairs = histogram.sum(1).prod(1).clip(1)
    in_one_bin = histogram.prod(2).sum(1)
    return _pairs_in_order(histogram, is_cut_again=np.array(False)) / pairs, in_one_bin / 2 / pairs


def areas(scores: np.ndarray, is_positive: np.ndarray, total: Total) -> np.ndarray:
    """Return the area for each column of `[rows, columns]`. It is NaN where a score is, or if a class has no row."""
    rows, columns = scores.shape
    negatives, positives, unscored = total(np.stack([~is_positive, is_positive, np.isnan(scores)]).sum(1))
    class_sizes = np.column_stack([negatives, positives])
    keys = _in_order(scores).ravel()
    labels = is_positive.ravel()
    # At first each column is one bin.
    column_of_bin = np.arange(columns)
    bin_of_key = np.tile(column_of_bin, rows)
    pairs_in_order = np.zeros(columns)
    for shift in range(64 - BITS, -1, -BITS):
        digit = (keys >> np.uint64(shift) & np.uint64(PARTS - 1)).astype(np.int64)
        part_of_key = bin_of_key * PARTS + digit
        histogram = total(np.bincount(2 * part_of_key + labels, minlength=2 * PARTS * len(column_of_bin)))
        histogram = histogram.reshape(-1, PARTS, 2).astype(float)  # by bin, part and class
        is_cut_again = (histogram > TOLERANCE * class_sizes[column_of_bin, None]).all(2) & (shift > 0)
        np.add.at(pairs_in_order, column_of_bin, _pairs_in_order(histogram, is_cut_again))
        if not is_cut_again.any():
            break
        # The parts that are cut again become the next pass's bins.
        stays = is_cut_again.ravel()[part_of_key]
        keys = keys[stays]
        labels = labels[stays]
        bin_of_key = (is_cut_again.cumsum() - 1)[part_of_key[stays]]
        column_of_bin = column_of_bin[np.nonzero(is_cut_again)[0]]
    pairs = class_sizes.prod(1, dtype=float)
    return np.divide(pairs_in_order, pairs, out=np.full(columns, math.nan), where=(pairs > 0) & (unscored == 0))


def _pairs_in_order(histogram: np.ndarray, is_cut_again: np.ndarray) -> np.ndarray:
    """Count each bin's pairs whose negative lies in a lower part. Those within a part that stays whole count half."""
    negatives = histogram[..., 0]
    positives = histogram[..., 1]
    in_lower_parts = negatives.cumsum(1) - negatives
    tied = np.where(is_cut_again, 0, negatives / 2)
    return (positives * (in_lower_parts + tied)).sum(1)


def _in_order(scores: np.ndarray) -> np.ndarray:
    """Return whole numbers that rise as the scores do."""
    bits = (scores.astype(np.float64) + 0.0).view(np.uint64)  # the sum turns -0 into 0
    sign = np.uint64(2**63)
    return np.where(bits >= sign, ~bits, bits | sign)
