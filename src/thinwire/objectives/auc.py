"""The area under the ROC curve of rows that stay at their sites.

Sites pool a histogram of their scores. Bins in which the order of the two classes still matters are cut up, and
pooled again. So the error has a bound however the scores are spread.
"""

import math
from collections.abc import Callable

import numpy as np

Total = Callable[[np.ndarray], np.ndarray]
"""The sum of an array over all processes. One that has nothing to add may pass an empty array."""

TOLERANCE = 4e-4
"""A bin stays whole if it has less than this share of either class. That is also the most that the area is off."""
BITS = 4
PARTS = 2**BITS


def areas(scores: np.ndarray, is_positive: np.ndarray, total: Total) -> np.ndarray:
    """For each column of `[rows, columns]`. It is NaN where a score is, or where the rows are all of one class."""
    counts = total(np.stack([~is_positive, is_positive, np.isnan(scores)]).sum(1))
    sizes, columns = counts[:2].T, scores.shape[1]
    keys, labels = _in_order(scores).ravel(), is_positive.ravel()
    column_of_bin, bin_of_key = np.arange(columns), np.tile(np.arange(columns), len(scores))
    pairs_in_order = np.zeros(columns)
    for shift in range(64 - BITS, -1, -BITS):
        parts = bin_of_key * PARTS + (keys >> np.uint64(shift) & np.uint64(PARTS - 1)).astype(np.int64)
        histogram = total(np.bincount(2 * parts + labels, minlength=2 * PARTS * len(column_of_bin)))
        histogram = histogram.reshape(-1, PARTS, 2).astype(float)
        negatives, positives = histogram[..., 0], histogram[..., 1]
        is_open = (histogram > TOLERANCE * sizes[column_of_bin, None]).all(2) & (shift > 0)
        below = negatives.cumsum(1) - negatives + np.where(is_open, 0, negatives / 2)  # a tie counts half
        np.add.at(pairs_in_order, column_of_bin, (positives * below).sum(1))
        if not is_open.any():
            break
        stays = is_open.ravel()[parts]
        keys, labels, bin_of_key = keys[stays], labels[stays], (is_open.cumsum() - 1)[parts[stays]]
        column_of_bin = column_of_bin[np.nonzero(is_open)[0]]
    pairs = sizes.prod(1, dtype=float)
    return np.divide(pairs_in_order, pairs, out=np.full(columns, math.nan), where=(pairs > 0) & (counts[2] == 0))


def _in_order(scores: np.ndarray) -> np.ndarray:
    """Whole numbers that rise as the scores do."""
    bits, sign = (scores.astype(np.float64) + 0.0).view(np.uint64), np.uint64(2**63)  # the sum turns -0 into 0
    return np.where(bits >= sign, ~bits, bits | sign)
