"""The linear combinations in a method's update, each in one pass over memory."""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd.graph import increment_version

from thinwire import kernels
from thinwire.kernels.compiling import compiled

WORTH_THREADS = 2**15
"""At this size or above the compiled loop is preferred, as it may have more threads than PyTorch."""
MOST_PIXELS_IN_A_LOOP = 2**20


def combine(
    x: Tensor, factor: float | Tensor, y: Tensor, *, minus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `x + factor * (y - minus)`, as a new tensor or in `out`, which may be one of the three.

    Written with operators, the same line would make two temporary tensors of the model's size.

    >>> combine(torch.ones(2), 0.5, torch.tensor([4.0, 6.0]), minus=torch.tensor([2.0, 2.0]))
    tensor([2., 3.])
    """
    if out is None:
        out = torch.empty_like(x)
    if isinstance(factor, Tensor):
        return torch.addcmul(x, factor, y if minus is None else y - minus, out=out)

    pytorch_needs_temporary = minus is not None or y.dtype != x.dtype
    if pytorch_needs_temporary or x.numel() >= WORTH_THREADS:
        operands = (out, x, y) if minus is None else (out, x, y, minus)
        if arrays := _flat_arrays(operands, x.shape):
            loop = _combine if pytorch_needs_temporary else _multiply_add
            loop(arrays[2].dtype.type(factor), *arrays)
            increment_version(out)  # PyTorch cannot see a write through NumPy
            return out
    return torch.add(x, y if minus is None else y - minus, alpha=factor, out=out)


def rescaled(pixels: Tensor, factor: float, offset: float, dtype: torch.dtype) -> Tensor:
    """Return `pixels * factor + offset` in this type.

    The loop is for a step's batch, and has one thread. It may run before `share_threads`, so it must start no others.
    """
    if pixels.numel() > MOST_PIXELS_IN_A_LOOP or not kernels.is_compiled(pixels):
        return pixels.to(dtype, copy=True).mul_(factor).add_(offset)
    out = torch.empty(pixels.shape, dtype=dtype)
    _rescale(pixels.numpy().ravel(), factor, offset, out.numpy().ravel())
    return out


def _flat_arrays(tensors: tuple[Tensor, ...], shape: torch.Size) -> list[np.ndarray] | None:
    """Return the tensors' memory as flat arrays, or None unless all of them suit the loops."""
    arrays = []
    for tensor in tensors:
        if tensor.requires_grad or tensor.shape != shape or not kernels.is_flat_floats(tensor):
            return None
        arrays.append(tensor.numpy().ravel())
    return arrays


@compiled(parallel=True, fastmath={"contract"})  # which rounds once, as `torch.add` does
def _multiply_add(factor: float, out: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    for j in prange(len(out)):
        out[j] = x[j] + factor * y[j]


@compiled(parallel=True)
def _combine(factor: float, out: np.ndarray, x: np.ndarray, y: np.ndarray, minus: np.ndarray | None = None) -> None:
    for j in prange(len(out)):
        if minus is None:  # settled when the loop is compiled
            out[j] = x[j] + factor * y[j]
        else:
            out[j] = x[j] + factor * (y[j] - minus[j])


@compiled(allocates=False)
def _rescale(pixels: np.ndarray, factor: float, offset: float, out: np.ndarray) -> None:
    real = out.dtype.type
    for j in range(len(out)):
        out[j] = real(pixels[j]) * real(factor) + real(offset)
