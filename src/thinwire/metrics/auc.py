"""The area under the ROC curve, of rows that stay at their sites.

The area is the share of (negative, positive) pairs of rows whose scores are in the right order. Sites pool a histogram
of their scores, which settles all pairs that lie in different bins. A bin that holds many of both classes is cut up,
and pooled again. So the error has a bound however the scores are spread.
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
