"""Signs with one shared magnitude."""

import torch
from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.count import Count
from thinwire.compressors.packing import (
    PositionCode,
    bytes_for,
    pack_floats,
    pack_integers,
    split,
    unpack_floats,
    unpack_integers,
)
from thinwire.kernels.rows import Entries, norms
from thinwire.kernels.select import top_k


class SignTopK(Compressor):
    """The K largest entries, each as its sign times their mean magnitude."""

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def compress(self, rows: Tensor, context: Context) -> Entries:
        return self.compress_change(rows, None, context)

    def compress_change(self, rows: Tensor, base: Tensor | None, context: Context) -> Entries:
        positions, negative, scale = self._select(rows, base)
        return Entries(torch.where(negative, -scale, scale), positions)

    def encode(self, x: Tensor, context: Context) -> bytes:
        positions, negative, scale = self._select(x[None], None)
        where = b"" if positions is None else PositionCode(positions.numel(), len(x)).pack(positions[0].numpy())
        return pack_floats(scale) + pack_integers(negative[0].byte().numpy(), 1) + where

    def decode(self, data: bytes, context: Context) -> Tensor:
        k = self.k.of(context.size)
        code = PositionCode(k, context.size)
        magnitude, signs, positions = split(data, context.dtype.itemsize, bytes_for(k), code.length)
        scale, negative = unpack_floats(magnitude, context.dtype, 1), torch.from_numpy(unpack_integers(signs, 1, k) > 0)
        return scale.new_zeros(context.size).scatter_(0, code.unpack(positions), torch.where(negative, -scale, scale))

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return context.dtype.itemsize + bytes_for(k) + PositionCode(k, context.size).length

    def delta(self, context: Context) -> float:
        k = self.k.of(context.size)
        return min(k / context.size, 1 / k)

    def _select(self, rows: Tensor, base: Tensor | None) -> tuple[Tensor | None, Tensor, Tensor]:
        k = self.k.of(rows.shape[1])
        positions, values = top_k(rows, k, base) if k < rows.shape[1] else (None, rows if base is None else rows - base)
        return positions, values < 0, (norms(values, 1) / k).to(rows.dtype)

    def __str__(self) -> str:
        return f"sign-top-k:{self.k}"


class Sign(SignTopK):
    """Every entry as its sign times the mean magnitude."""

    def __init__(self) -> None:
        super().__init__("100%")

    def __str__(self) -> str:
        return "sign"
