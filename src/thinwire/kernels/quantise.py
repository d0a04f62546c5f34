"""Rounding each block of a row to a few levels, times a scale. `compressors/bits.py` has the formula.

The levels are the half-integers from `-top` to `top`. A value's *code* is its level plus `top`, which fits in a byte.
"""

import math

import numpy as np
import torch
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
    pieces = [_plain_quantise(blocks, top, clip) for blocks in _in_blocks(rows)]
    return _side_by_side([codes for codes, _ in pieces]), _side_by_side([scales for _, scales in pieces])


def _plain_quantise(x: Tensor, top: float, clip: float) -> tuple[Tensor, Tensor]:
    """Quantise blocks of one length, in the shape [row, block, value]."""
    norm = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float64)
    largest = torch.linalg.vector_norm(x, torch.inf, dim=2, keepdim=True)
    step = (torch.minimum(largest, norm * (clip / math.sqrt(x.shape[2]))) / top).to(x.dtype)
    levels = (x / step.masked_fill(step == 0, 1)).floor_().add_(0.5).clamp_(-top, top)
    shares = levels / levels.square().sum(2, keepdim=True)  # divided first, so that no product overflows
    scales = (x * shares).sum(2)
    return levels.add_(top).to(torch.uint8).flatten(1), scales


def dequantise(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the rows that the codes stand for: each level times its block's scale."""
    top = _top_level(bits)
    if kernels.is_compiled(scales):
        rows = scales.new_empty(codes.shape)
        _dequantise(codes.numpy(), scales.numpy(), top, rows.numpy())
        return rows
    levels = _in_blocks(codes.to(scales.dtype).sub_(top))
    own_scales = scales[..., None].split([blocks.shape[1] for blocks in levels], 1)
    return _side_by_side([(blocks * scale).flatten(1) for blocks, scale in zip(levels, own_scales, strict=True)])


def _top_level(bits: int) -> float:
    return 2 ** (bits - 1) - 0.5


def _in_blocks(rows: Tensor) -> list[Tensor]:
    """Return views in the shape [row, block, value]: one of any whole blocks, and one of any shorter last."""
    whole = rows.shape[1] - rows.shape[1] % BLOCK
    views = [rows[:, :whole].unflatten(1, (whole // BLOCK, BLOCK)), rows[:, None, whole:]]
    return [blocks for blocks in views if blocks.shape[1] and blocks.shape[2]]


def _side_by_side(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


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
