"""The linear combinations in a method's lines, each in one pass over memory."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

FLOATS = (torch.float32, torch.float64)


def combine(
    x: Tensor, factor: float | Tensor, y: Tensor, *, minus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`x + factor * (y - minus)`, with no temporary, as a new tensor or in `out`, which may be one of the three.

    >>> combine(torch.ones(2), 0.5, torch.tensor([4.0, 6.0]), minus=torch.tensor([2.0, 2.0]))
    tensor([2., 3.])
    """
    shape, out = x.shape, torch.empty_like(x) if out is None else out
    if not isinstance(factor, Tensor):
        operands = (out, x, y) if minus is None else (out, x, y, minus)
        arrays = [_flat(tensor) for tensor in operands if tensor.shape == shape and _is_plain(tensor)]
        if len(arrays) == len(operands):
            _combine(arrays[2].dtype.type(factor), *arrays)
            return out
    difference = y if minus is None else y - minus
    if isinstance(factor, Tensor):
        return out.copy_(x.addcmul(factor, difference))
    return torch.add(x, difference, alpha=factor, out=out)


def _is_plain(tensor: Tensor) -> bool:
    return kernels.is_compiled(tensor) and tensor.dtype in FLOATS and tensor.is_contiguous()


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.numpy().ravel()


@compiled(parallel=True)
def _combine(factor: float, out: np.ndarray, x: np.ndarray, y: np.ndarray, minus: np.ndarray | None = None) -> None:
    for j in prange(len(out)):
        if minus is None:
            out[j] = x[j] + factor * y[j]
        else:
            out[j] = x[j] + factor * (y[j] - minus[j])
