"""Top-k selection.

A sample of the row gives a threshold that a few more than k entries pass, and a radix select finds the k-th largest of
those. Magnitudes are compared as integers, whose order is that of the floats, with NaN above all.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
from thinwire.kernels.scan import LANES, SET_BITS, append_large

BUCKETS = 512


def top_k(rows: Tensor, k: int, minus: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Positions, ascending, and values of the k largest magnitudes in each row of `rows - minus`.

    Ties go to the lower position.
    """
    if not kernels.is_compiled(rows):
        rows = rows if minus is None else rows - minus
        kept = rows.abs().sort(descending=True, stable=True).indices[:, :k].sort().values
        return kept, rows.gather(1, kept)
    array = rows.contiguous().numpy()
    positions, values = np.empty((len(array), k), np.int64), np.empty((len(array), k), array.dtype)
    _top_k(array, None if minus is None else minus.contiguous().numpy(), UNSIGNED[array.itemsize], positions, values)
    return torch.from_numpy(positions), torch.from_numpy(values)


UNSIGNED = {4: np.int32(2**31 - 1), 8: np.int64(2**63 - 1)}
"""All of a float's bits but its sign, by the float's size."""


@compiled(parallel=True)
def _top_k(
    rows: np.ndarray, minus: np.ndarray | None, unsigned: Any, positions: np.ndarray, values: np.ndarray
) -> None:
    for i in prange(len(rows)):
        if minus is None:
            _top_k_row(rows[i], None, unsigned, positions[i], values[i])
        else:
            _top_k_row(rows[i], minus[i], unsigned, positions[i], values[i])


@compiled()
def _top_k_row(
    row: np.ndarray, minus: np.ndarray | None, unsigned: Any, positions: np.ndarray, values: np.ndarray
) -> None:
    k = len(positions)
    candidates = _at_least(row, minus, _threshold(row, minus, unsigned, k))
    if len(candidates) - len(row) % LANES < k:  # the sample misled us
        candidates = _at_least(row, minus, 0)
    entries, magnitudes = _gather(row, minus, unsigned, candidates)
    cut, ties = _kth_largest(magnitudes, k)
    kept = np.uint64(0)
    for c in range(len(candidates)):
        positions[kept], values[kept] = candidates[c], entries[c]
        keep = magnitudes[c] > cut
        if magnitudes[c] == cut and ties:
            keep, ties = True, ties - 1
        kept += np.uint64(keep)  # no branch, as this test is too erratic to predict
        if kept == k:
            break


@compiled()
def _threshold(row: np.ndarray, minus: np.ndarray | None, unsigned: Any, k: int) -> int:
    """A magnitude that at least k entries reach, unless the sample is over two standard deviations off."""
    d = len(row)
    size = min(d // 4, 4 * int(np.sqrt(d)))
    rank = int(size * k / d + 2 * np.sqrt(size * k / d)) + 2
    if rank >= size:
        return 0
    sample = np.empty(size, np.uint32)
    for s in range(size):
        # Steps of the golden ratio cover the row evenly, and fall in step with no layer's width.
        sample[s] = (((s * 0x9E3779B9) & 0xFFFFFFFF) >> 8) * d >> 24
    return _kth_largest(_gather(row, minus, unsigned, sample)[1], rank)[0]


@compiled()
def _at_least(row: np.ndarray, minus: np.ndarray | None, threshold: int) -> np.ndarray:
    """The positions whose magnitudes reach the threshold, and the few that are left over at the row's end."""
    found, count = np.empty(len(row) + LANES, np.uint32), 0
    whole = len(row) - len(row) % LANES
    for start in range(0, whole, LANES):
        count = append_large(row, minus, start, threshold, SET_BITS, found, count)  # type: ignore[call-arg]
    for j in range(whole, len(row)):
        found[count + j - whole] = j
    return found[: count + len(row) - whole]


@compiled()
def _gather(row: np.ndarray, minus: np.ndarray | None, unsigned: Any, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    entries, magnitudes = np.empty(len(at), row.dtype), np.empty(len(at), type(unsigned))
    for c in range(len(at)):
        entries[c] = row[at[c]] if minus is None else row[at[c]] - minus[at[c]]
    bits = entries.view(magnitudes.dtype)
    for c in range(len(at)):
        magnitudes[c] = bits[c] & unsigned
    return entries, magnitudes


@compiled()
def _kth_largest(magnitudes: np.ndarray, k: int) -> tuple[int, int]:
    """The k-th largest value, and how many entries equal to it are among the k largest."""
    counts = np.empty(BUCKETS, np.int32)
    while True:
        low = high = magnitudes[0]
        for c in range(len(magnitudes)):
            low, high = min(low, magnitudes[c]), max(high, magnitudes[c])
        if low == high:
            return int(low), k
        shift = 0
        while (high - low) >> shift >= min(BUCKETS, 2 * len(magnitudes)):
            shift += 1
        bucket = (high - low) >> shift
        counts[: bucket + 1] = 0
        for c in range(len(magnitudes)):
            counts[np.uint64((magnitudes[c] - low) >> shift)] += 1
        while counts[bucket] < k:
            k -= counts[bucket]
            bucket -= 1
        inside, count = np.empty(counts[bucket], magnitudes.dtype), 0
        for c in range(len(magnitudes)):
            if (magnitudes[c] - low) >> shift == bucket:
                inside[count] = magnitudes[c]
                count += 1
        magnitudes = inside
