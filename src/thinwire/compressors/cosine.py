"""Any compressor, applied to the cosine transform of the first layer's weights."""

import math
from collections.abc import Callable

import numpy as np
import scipy.fft
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, Wrapper, codec_of
from thinwire.kernels.rows import Entries


class Cosine(Wrapper):
    """Transforms the first parameter tensor along its inputs.

    Where neighbouring features are alike, as pixels are, that layer's gradient is smooth along this axis, and a few
    frequencies hold most of it. Hidden units have no such order. The transform is orthogonal, so δ stays.
    """

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        frequencies = _transform(scipy.fft.dct, (rows.clone() if base is None else rows - base).cpu(), context)
        packet = self._codec(context).packet(frequencies, None, context)
        return Packet(self._transformed_back(packet.rows, context).to(rows.device), packet)

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        return self._codec(context).pack(packet.parts, i, context)

    def unpack(self, data: bytes, context: Context) -> Entries:
        return self._transformed_back(self._codec(context).unpack(data, context), context)

    def delta(self, context: Context) -> float | None:
        return self.inner.as_contraction(context).delta(context)

    def _codec(self, context: Context) -> Codec:
        return codec_of(self.inner.as_contraction(context))

    def _transformed_back(self, rows: Entries, context: Context) -> Entries:
        return Entries(_transform(scipy.fft.idct, rows.dense_copy(context.size), context))

    def __str__(self) -> str:
        return f"{self.inner},dct"


def _transform(transform: Callable[..., np.ndarray], x: Tensor, context: Context) -> Tensor:
    """In place."""
    shape = context.shapes[0]
    matrix = x[..., : math.prod(shape)].unflatten(-1, (shape[0] if len(shape) > 1 else 1, -1)).numpy()
    matrix[...] = transform(matrix, norm="ortho", overwrite_x=True)  # NumPy skips a copy onto itself
    return x
