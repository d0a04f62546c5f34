"""The option "dct": any compressor, applied to the cosine transform of the first layer's weights."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # which loads each of its packages only when that is used
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, Wrapper, codec_of
from thinwire.kernels.rows import Entries


class Cosine(Wrapper):
    """Compresses the frequencies of the first parameter tensor along its inputs, and the other tensors as they are.

    Where neighbouring features are alike, as pixels are, that layer's gradient is smooth along this axis, and a few
    frequencies hold most of it. Hidden units have no such order, so later layers would gain nothing.

    With C the transform and Q the contraction form of `inner`:

        output = Cᵀ Q(C x)

    C is orthogonal, so δ is that of Q. Here a single frequency holds the whole row:

    >>> compressor = make_compressor("top-k:1,dct")
    >>> context = Context(shapes=((1, 4),), dtype=torch.float32)
    >>> compressor.decode(compressor.encode(torch.ones(4), context), context).round(decimals=4)
    tensor([1., 1., 1., 1.])
    """

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        difference = rows.clone() if base is None else rows - base
        frequencies = _transform_in_place(scipy.fft.dct, difference.cpu(), context)
        inner_packet = self._codec(context).packet(frequencies, None, context)
        decoded = _transformed_back(inner_packet.rows, context)
        return Packet(decoded.to(rows.device), inner_packet)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        return self._codec(context).pieces(packet.parts, i, context)

    def unpack(self, data: bytes, context: Context) -> Entries:
        frequencies = self._codec(context).unpack(data, context)
        return _transformed_back(frequencies, context)

    def delta(self, context: Context) -> float | None:
        return self.inner.as_contraction(context).delta(context)

    def _codec(self, context: Context) -> Codec:
        return codec_of(self.inner.as_contraction(context))

    def __str__(self) -> str:
        return f"{self.inner},dct"


def _transformed_back(frequencies: Entries, context: Context) -> Entries:
    return Entries(_transform_in_place(scipy.fft.idct, frequencies.dense_copy(context.size), context))


def _transform_in_place(transform: Callable[..., np.ndarray], rows: Tensor, context: Context) -> Tensor:
    """Transform the first tensor of each row, as a matrix of outputs by inputs, along the inputs. Return the rows."""
    shape = context.shapes[0]
    outputs = shape[0] if len(shape) > 1 else 1
    first_tensor = rows[..., : math.prod(shape)]
    matrix = first_tensor.unflatten(-1, (outputs, -1)).numpy()
    matrix[...] = transform(matrix, norm="ortho", overwrite_x=True)  # NumPy skips a copy onto itself
    return rows
