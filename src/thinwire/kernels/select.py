"""Top-k selection.

A sample of the row gives a threshold that a few more than k entries pass, and a radix select finds the k-th largest of
those. Magnitudes are compared as integers, whose order is that of the floats, with NaN above all.
"""

import numpy as np
import torch
from numba import njit, prange
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from thinwire import kernels

BUCKETS = 512
LANES = 32


def top_k(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Positions, ascending, and values of each row's k largest magnitudes. Ties go to the lower position."""
    if not kernels.is_compiled(rows):
        kept = rows.abs().sort(descending=True, stable=True).indices[:, :k].sort().values
        return kept, rows.gather(1, kept)
    array = rows.contiguous().numpy()
    bits = array.view(f"i{array.itemsize}")
    positions, values = np.empty((len(array), k), np.int64), np.empty((len(array), k), bits.dtype)
    _top_k(bits, bits.dtype.type(np.iinfo(bits.dtype).max), positions, values)
    return torch.from_numpy(positions), torch.from_numpy(values.view(array.dtype))


@njit(cache=True, parallel=True)
def _top_k(bits: np.ndarray, unsigned: np.integer, positions: np.ndarray, values: np.ndarray) -> None:
    for i in prange(len(bits)):
        _top_k_row(bits[i], unsigned, positions[i], values[i])


@njit(cache=True)
def _top_k_row(bits: np.ndarray, unsigned: np.integer, positions: np.ndarray, values: np.ndarray) -> None:
    k = len(positions)
    candidates = _at_least(bits, unsigned, _threshold(bits, unsigned, k))
    if len(candidates) < k:  # the sample misled us
        candidates = _at_least(bits, unsigned, 0)
    magnitudes = np.empty(len(candidates), bits.dtype)
    for c in range(len(candidates)):
        magnitudes[c] = bits[candidates[c]] & unsigned
    cut, ties = _kth_largest(magnitudes, k)
    kept = 0
    for c in range(len(candidates)):
        positions[kept] = candidates[c]
        tie = (magnitudes[c] == cut) & (ties > 0)
        ties -= tie
        kept += (magnitudes[c] > cut) | tie  # no branch, as this test is too erratic to predict
        if kept == k:
            break
    for c in range(k):
        values[c] = bits[positions[c]]


@njit(cache=True)
def _threshold(bits: np.ndarray, unsigned: np.integer, k: int) -> int:
    """A magnitude that at least k entries reach, unless the sample is three standard deviations off."""
    d = len(bits)
    size = min(d // 16, 4 * int(np.sqrt(d)))
    expected = size * k / d
    rank = int(expected + 3 * np.sqrt(expected)) + 2
    if rank >= size:
        return 0
    sample = np.empty(size, bits.dtype)
    for s in range(size):
        # Steps of the golden ratio cover the row evenly and fall in step with no layer's width.
        sample[s] = bits[(((s * 0x9E3779B9) & 0xFFFFFFFF) >> 8) * d >> 24] & unsigned
    return _kth_largest(sample, rank)[0]


@njit(cache=True)
def _at_least(bits: np.ndarray, unsigned: np.integer, threshold: int) -> np.ndarray:
    found, count = np.empty(len(bits), np.uint32), 0
    narrow = bits.dtype.type
    whole = len(bits) - len(bits) % LANES
    for start in range(0, whole, LANES):
        block = bits[start : start + LANES]
        mask = np.uint32(0)
        for lane in range(len(block)):  # compiles to vector instructions
            passes = narrow(block[lane] & unsigned) >= narrow(threshold)
            mask = np.uint32(mask | np.uint32(np.uint32(passes) << np.uint32(lane)))
        while mask:
            found[count] = start + trailing_zeros(mask)
            count += 1
            mask = np.uint32(mask & (mask - np.uint32(1)))
    for j in range(whole, len(bits)):
        found[count] = j
        count += (bits[j] & unsigned) >= threshold
    return found[:count]


@njit(cache=True)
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
