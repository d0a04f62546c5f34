"""Rounding each block of a row to a few levels, which are the half-integers from `-top` to `top`, times a scale."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

BLOCK = 256


def count_blocks(size: int) -> int:
    return -(-size // BLOCK)


def quantise(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each value's level plus `top`, as a byte, and each block's scale. That is not finite unless its values are."""
    top, clip = 2 ** (bits - 1) - 0.5, (bits + 1) / 2
    if kernels.is_compiled(rows):
        codes = torch.empty(rows.shape, dtype=torch.uint8)
        scales = rows.new_empty(len(rows), count_blocks(rows.shape[1]))
        _quantise(rows.contiguous().numpy(), top, clip, codes.numpy(), scales.numpy())
        return codes, scales
    x, is_value = _in_blocks(rows), _in_blocks(torch.ones_like(rows[:1]))
    rms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float64) / is_value.sum(2).double().sqrt()
    step = (torch.minimum(x.abs().amax(2), clip * rms) / top).to(x.dtype)[..., None]
    levels = (x / torch.where(step > 0, step, 1)).floor_().add_(0.5).clamp_(-top, top).mul_(is_value)
    scales = (x.double() * levels).sum(2) / levels.square().sum(2, dtype=torch.float64)
    return levels.add_(top).flatten(1)[:, : rows.shape[1]].to(torch.uint8), scales.to(x.dtype)


def dequantise(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    top = 2 ** (bits - 1) - 0.5
    if kernels.is_compiled(scales):
        rows = scales.new_empty(codes.shape)
        _dequantise(codes.numpy(), scales.numpy(), top, rows.numpy())
        return rows
    return (codes.to(scales.dtype) - top) * scales.repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]


def _in_blocks(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


@compiled(parallel=True)
def _quantise(rows: np.ndarray, top: float, clip: float, codes: np.ndarray, scales: np.ndarray) -> None:
    for block in prange(scales.size):
        i, b = block // scales.shape[1], block % scales.shape[1]
        span = slice(b * BLOCK, (b + 1) * BLOCK)
        scales[i, b] = _quantise_block(rows[i, span], top, clip, codes[i, span])


@compiled(fastmath={"reassoc"}, error_model="numpy")  # sums may be taken in any order, so as to use vector instructions
def _quantise_block(x: np.ndarray, top: float, clip: float, codes: np.ndarray) -> float:
    real, squares = x.dtype.type, 0.0
    for j in range(len(x)):
        squares += np.float64(x[j]) * np.float64(x[j])
    reach = clip * np.sqrt(squares / len(x))
    above = 0
    for j in range(len(x)):
        above += abs(x[j]) >= reach
    step = real((reach if above else np.abs(x).max()) / top)
    step, highest = step if step > 0 else real(1), real(top)
    product = length = 0.0
    for j in range(len(x)):
        level = max(-highest, min(highest, np.floor(x[j] / step) + real(0.5)))
        codes[j] = np.int32(level + highest)
        product += np.float64(x[j]) * np.float64(level)
        length += np.float64(level) * np.float64(level)
    return product / length


@compiled(parallel=True)
def _dequantise(codes: np.ndarray, scales: np.ndarray, top: float, rows: np.ndarray) -> None:
    real = rows.dtype.type
    for block in prange(scales.size):
        i, b = block // scales.shape[1], block % scales.shape[1]
        span = slice(b * BLOCK, (b + 1) * BLOCK)
        values, levels, scale = rows[i, span], codes[i, span], scales[i, b]
        for j in range(len(values)):
            values[j] = (real(levels[j]) - real(top)) * scale
