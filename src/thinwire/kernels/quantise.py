"""Rounding each block of a row to a few levels, times a scale. `compressors/bits.py` has the formula.

The levels are the half-integers from `-top` to `top`. A value's *code* is its level plus `top`, which fits in a byte.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

BLOCK = 256
"""The values that share a scale. A row's last block may be shorter."""


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def quantise(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return each value's code and each block's scale. A block with NaN or infinity gets a scale that is not finite."""
    top = _top_level(bits)
    clip = (bits + 1) / 2  # the levels reach at most this many times the block's root mean square
    if kernels.is_compiled(rows):
        codes = torch.empty(rows.shape, dtype=torch.uint8)
        scales = rows.new_empty(len(rows), count_blocks(rows.shape[1]))
        _quantise(rows.contiguous().numpy(), top, clip, codes.numpy(), scales.numpy())
        return codes, scales
    x = _in_blocks(rows)
    is_value = _in_blocks(torch.ones_like(rows[:1]))  # 0 in the padding
    rms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float64) / is_value.sum(2).double().sqrt()
    step = (torch.minimum(x.abs().amax(2), clip * rms) / top).to(x.dtype)[..., None]
    levels = (x / torch.where(step > 0, step, 1)).floor_().add_(0.5).clamp_(-top, top).mul_(is_value)
    scales = (x.double() * levels).sum(2) / levels.square().sum(2, dtype=torch.float64)
    codes = levels.add_(top).flatten(1)[:, : rows.shape[1]]
    return codes.to(torch.uint8), scales.to(x.dtype)


def dequantise(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the rows that the codes stand for: each level times its block's scale."""
    top = _top_level(bits)
    if kernels.is_compiled(scales):
        rows = scales.new_empty(codes.shape)
        _dequantise(codes.numpy(), scales.numpy(), top, rows.numpy())
        return rows
    levels = codes.to(scales.dtype) - top
    return levels * scales.repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]


def _top_level(bits: int) -> float:
    return 2 ** (bits - 1) - 0.5


def _in_blocks(rows: Tensor) -> Tensor:
    """Pad the rows with zeros to whole blocks, and return them in the shape [row, block, value]."""
    return F.pad(rows, (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


@compiled(parallel=True)
def _quantise(rows: np.ndarray, top: float, clip: float, codes: np.ndarray, scales: np.ndarray) -> None:
    for number in prange(scales.size):  # the blocks of all rows, so that even one row keeps every thread busy
        i = number // scales.shape[1]
        block = number % scales.shape[1]
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        scales[i, block] = _quantise_block(rows[i, span], top, clip, codes[i, span])


@compiled(fastmath={"reassoc"}, error_model="numpy")  # sums may be taken in any order, so as to use vector instructions
def _quantise_block(x: np.ndarray, top: float, clip: float, codes: np.ndarray) -> float:
    """Write one block's codes, and return the scale that brings its levels nearest to `x`."""
    real = x.dtype.type
    squares = 0.0
    for j in range(len(x)):
        squares += np.float64(x[j]) * np.float64(x[j])
    reach = clip * np.sqrt(squares / len(x))

    # The step is min(reach, max|x|) / top. Counting uses vector instructions, so the maximum is found only if needed.
    above = 0
    for j in range(len(x)):
        above += abs(x[j]) >= reach
    step = real((reach if above else np.abs(x).max()) / top)
    step = step if step > 0 else real(1)

    highest = real(top)
    product = 0.0
    squared_levels = 0.0
    for j in range(len(x)):
        level = max(-highest, min(highest, np.floor(x[j] / step) + real(0.5)))
        codes[j] = np.int32(level + highest)
        product += np.float64(x[j]) * np.float64(level)
        squared_levels += np.float64(level) * np.float64(level)
    return product / squared_levels


@compiled(parallel=True)
def _dequantise(codes: np.ndarray, scales: np.ndarray, top: float, rows: np.ndarray) -> None:
    real = rows.dtype.type
    for number in prange(scales.size):
        i = number // scales.shape[1]
        block = number % scales.shape[1]
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        values = rows[i, span]
        block_codes = codes[i, span]
        scale = scales[i, block]
        for j in range(len(values)):
            values[j] = (real(block_codes[j]) - real(top)) * scale
