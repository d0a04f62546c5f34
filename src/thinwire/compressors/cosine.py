"""Any compressor, applied to the cosine transform of the first layer's weights."""

import math
from collections.abc import Callable

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.kernels.rows import Entries


class Cosine(Compressor):
    """Transforms the first parameter tensor along its inputs.

    Where neighbouring features are alike, as pixels are, that layer's gradient is smooth along this axis, and a few
    frequencies hold most of it. Hidden units have no such order. The transform is orthogonal, so δ stays.
    """

    def __init__(self, inner: Compressor) -> None:
        self.inner, self.fixed_length = inner, inner.fixed_length

    def compress(self, rows: Tensor, context: Context) -> Entries | None:
        if not rows.is_cpu:
            return None
        compressed = self.inner.as_contraction(context).compress(_transformed(scipy.fft.dct, rows, context), context)
        return compressed and Entries(_transformed(scipy.fft.idct, compressed.dense(context.size), context))

    def encode(self, x: Tensor, context: Context) -> bytes:
        return self.inner.encode(_transformed(scipy.fft.dct, x, context), context)

    def decode(self, data: bytes, context: Context) -> Tensor:
        return _transformed(scipy.fft.idct, self.inner.as_contraction(context).decode(data, context), context)

    def max_bytes(self, context: Context) -> int:
        return self.inner.max_bytes(context)

    def delta(self, context: Context) -> float | None:
        return self.inner.as_contraction(context).delta(context)

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        return self.inner.initial_state(context)

    def __str__(self) -> str:
        return f"{self.inner},dct"


def _transformed(transform: Callable[..., np.ndarray], x: Tensor, context: Context) -> Tensor:
    """Of one row, or of each in a block."""
    result, shape = x.clone(), context.shapes[0]
    matrix = result[..., : math.prod(shape)].unflatten(-1, (shape[0] if len(shape) > 1 else 1, -1))
    matrix.copy_(torch.from_numpy(transform(matrix.numpy(), norm="ortho", overwrite_x=True)))
    return result
