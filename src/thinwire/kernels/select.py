"""Top-k selection without a sort. For each row:

1. A sample of the row gives a threshold that a few more than k entries are likely to reach.
2. One scan collects the *candidates*, which reach it. If they are too few, every entry becomes a candidate.
3. A bisection finds a *cut* that parts the k largest candidates from the rest.

A *magnitude* here is a float's bits without the sign, read as an integer. These have the order of the absolute values,
with NaN above all. Wherever `minus` is not None, the loops work on `row - minus` without ever storing it.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
from thinwire.kernels.scan import LANES, SET_BITS, append_large

ALL_BUT_SIGN = {4: np.int32(2**31 - 1), 8: np.int64(2**63 - 1)}
"""The mask that makes a magnitude of a float's bits, by the float's size in bytes. Its type is that of magnitudes."""
INTEGERS = {4: torch.int32, 8: torch.int64}


def top_k(rows: Tensor, k: int, minus: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the ascending positions, and the values, of the k largest magnitudes in each row of `rows - minus`.

    Ties go to the lower position. `k` must be from 1 to the length of a row, which is not checked.
    """
    if not kernels.is_compiled(rows):
        return plain_top_k(rows if minus is None else rows - minus, k)
    return _in_loop(rows, k, None if minus is None else minus.contiguous().numpy(), adds=False)


def plain_top_k(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Do what `top_k` does, in PyTorch. `torch.topk` breaks ties in any way, so it gives only the k-th magnitude."""
    magnitudes = rows.abs().view(INTEGERS[rows.element_size()])
    cut = magnitudes.topk(k, sorted=False).values.amin(1, keepdim=True)
    above_so_far = (magnitudes > cut).cumsum(1, dtype=torch.int32)
    ties_so_far = (magnitudes == cut).cumsum(1, dtype=torch.int32)
    ties_to_keep = k - above_so_far[:, -1:]
    kept_so_far = above_so_far + torch.minimum(ties_so_far, ties_to_keep)
    ranks = torch.arange(1, k + 1, dtype=torch.int32, device=rows.device).repeat(len(rows), 1)
    positions = torch.searchsorted(kept_so_far, ranks)  # where the count reaches 1, 2 and so on
    return positions, rows.gather(1, positions)


def top_k_added(rows: Tensor, k: int, copy: Tensor) -> tuple[Tensor, Tensor]:
    """Return `top_k(rows, k, copy)`, and add each row's values to `copy` if they are finite. This is for the CPU.

    Each row of the copy is then written while it is still in the cache. The copy must be contiguous.
    """
    return _in_loop(rows, k, copy.numpy(), adds=True)


def _in_loop(rows: Tensor, k: int, minus: np.ndarray | None, adds: bool) -> tuple[Tensor, Tensor]:
    array = rows.contiguous().numpy()
    positions = np.empty((len(array), k), np.int64)
    values = np.empty((len(array), k), array.dtype)
    _top_k(array, minus, adds, ALL_BUT_SIGN[array.itemsize], positions, values)
    return torch.from_numpy(positions), torch.from_numpy(values)


@compiled(parallel=True)
def _top_k(
    rows: np.ndarray, minus: np.ndarray | None, adds: bool, mask: Any, positions: np.ndarray, values: np.ndarray
) -> None:
    for i in prange(len(rows)):
        if minus is None:
            _top_k_row(rows[i], None, mask, positions[i], values[i])
        else:
            _top_k_row(rows[i], minus[i], mask, positions[i], values[i])
            if adds:
                _add_if_finite(minus[i], positions[i], values[i])


@compiled(allocates=False)
def _add_if_finite(row: np.ndarray, positions: np.ndarray, values: np.ndarray) -> None:
    is_finite = True
    for c in range(len(values)):
        is_finite &= values[c] - values[c] == 0
    if is_finite:
        for c in range(len(values)):
            row[np.uint64(positions[c])] += values[c]


@compiled()
def _top_k_row(row: np.ndarray, minus: np.ndarray | None, mask: Any, positions: np.ndarray, values: np.ndarray) -> None:
    """Fill `positions` and `values`, whose length is k, for one row."""
    k = len(positions)
    candidates = _candidates(row, minus, _threshold(row, minus, mask, k))
    untested = len(row) % LANES
    if len(candidates) - untested < k:  # the sample misled us
        candidates = _candidates(row, minus, 0)
    entries, magnitudes = _gather(row, minus, mask, candidates)
    cut, ties_to_keep = _cut(magnitudes, k)
    kept = np.uint64(0)
    for c in range(len(candidates)):
        # Every candidate is written, and the next overwrites it unless it is kept: a branch would be too erratic.
        positions[kept] = candidates[c]
        values[kept] = entries[c]
        is_tie = magnitudes[c] == cut
        kept += np.uint64((magnitudes[c] > cut) | (is_tie & (ties_to_keep > 0)))
        ties_to_keep -= is_tie  # which may fall below 0
        if kept == np.uint64(k):
            break


@compiled()
def _threshold(row: np.ndarray, minus: np.ndarray | None, mask: Any, k: int) -> int:
    """Return a magnitude that at least k entries reach, unless the sample is over two standard deviations off."""
    d = len(row)
    size = min(d // 4, 4 * int(np.sqrt(d)))
    expected = size * k / d  # how many of the top k the sample holds
    rank = int(expected + 2 * np.sqrt(expected)) + 2
    if rank >= size:
        return 0
    sample = np.empty(size, np.uint32)
    for s in range(size):
        # Steps of the golden ratio cover the row evenly, and fall in step with no layer's width.
        fraction = ((s * 0x9E3779B9) & 0xFFFFFFFF) >> 8  # of the row's length, in 24 bits
        sample[s] = (fraction * d) >> 24
    _, magnitudes = _gather(row, minus, mask, sample)
    cut, ties = _cut(magnitudes, rank)
    return cut if ties else cut + 1


@compiled()
def _candidates(row: np.ndarray, minus: np.ndarray | None, threshold: int) -> np.ndarray:
    """Return the positions whose magnitudes reach the threshold, and untested, the last few that fill no lanes."""
    found = np.empty(len(row) + LANES, np.uint32)
    count = 0
    tested = len(row) - len(row) % LANES
    for start in range(0, tested, LANES):
        count = append_large(row, minus, start, threshold, SET_BITS, found, count)  # type: ignore[call-arg]
    for j in range(tested, len(row)):
        found[count + j - tested] = j
    return found[: count + len(row) - tested]


@compiled()
def _gather(row: np.ndarray, minus: np.ndarray | None, mask: Any, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries at these positions, and their magnitudes."""
    entries = np.empty(len(at), row.dtype)
    magnitudes = np.empty(len(at), type(mask))
    for c in range(len(at)):
        entries[c] = row[at[c]] if minus is None else row[at[c]] - minus[at[c]]
    bits = entries.view(magnitudes.dtype)
    for c in range(len(at)):
        magnitudes[c] = bits[c] & mask
    return entries, magnitudes


@compiled(allocates=False)
def _cut(magnitudes: np.ndarray, k: int) -> tuple[int, int]:
    """Return `cut` and `ties`. The k largest are all magnitudes above the cut, and the first `ties` that equal it.

    It halves the range of possible cuts until one fits. That takes many passes, but each is in vector instructions.
    """
    low = magnitudes[0]
    high = magnitudes[0]
    for c in range(len(magnitudes)):
        low = min(low, magnitudes[c])
        high = max(high, magnitudes[c])

    cut = low  # this first try settles it if at most k entries are not zero
    above_high = 0  # how many magnitudes exceed `high`
    while low < high:  # the k-th largest is always from `low` to `high`
        above = _count_above(magnitudes, cut)
        if above == k:
            return int(cut), 0
        if above > k:
            low = magnitudes.dtype.type(cut + 1)
        else:
            high = cut
            above_high = above
        cut = magnitudes.dtype.type(low + (high - low) // 2)
    return int(high), k - above_high


@compiled(allocates=False)
def _count_above(magnitudes: np.ndarray, cut: Any) -> int:
    count = np.uint32(0)  # with 64 bits, a vector would hold only half as many float32 magnitudes
    for c in range(len(magnitudes)):
        count = np.uint32(count + (magnitudes[c] > cut))
    return int(count)
