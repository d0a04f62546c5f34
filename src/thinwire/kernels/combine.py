"""The linear combinations in a method's update, each in one pass over memory."""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd.graph import increment_version

from thinwire import kernels
from thinwire.kernels.compiling import compiled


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
    if pytorch_needs_temporary:
        operands = [out, x, y] if minus is None else [out, x, y, minus]
        if all(tensor.shape == x.shape and _suits_the_loop(tensor) for tensor in operands):
            arrays = [tensor.numpy().ravel() for tensor in operands]
            type_of_y = arrays[2].dtype.type
            _combine(type_of_y(factor), *arrays)
            increment_version(out)  # PyTorch cannot see a write through NumPy
            return out
    return torch.add(x, y if minus is None else y - minus, alpha=factor, out=out)


def _suits_the_loop(tensor: Tensor) -> bool:
    is_plain = tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous() and not tensor.requires_grad
    return is_plain and kernels.is_compiled(tensor)


@compiled(parallel=True)
def _combine(factor: float, out: np.ndarray, x: np.ndarray, y: np.ndarray, minus: np.ndarray | None = None) -> None:
    for j in prange(len(out)):
        if minus is None:  # settled when the loop is compiled
            out[j] = x[j] + factor * y[j]
        else:
            out[j] = x[j] + factor * (y[j] - minus[j])
