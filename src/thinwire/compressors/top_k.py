"""The largest entries."""

import torch
from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.count import Count
from thinwire.compressors.packing import PositionCode, pack_floats, split, unpack_floats
from thinwire.kernels.rows import Entries
from thinwire.kernels.select import top_k


class TopK(Compressor):
    """The K largest magnitudes with their positions."""

    def __init__(self, k: str | int, half: bool = False) -> None:
        self.k, self.half = Count(k), half

    def compress(self, rows: Tensor, context: Context) -> Entries:
        return self.compress_change(rows, None, context)

    def compress_change(self, rows: Tensor, base: Tensor | None, context: Context) -> Entries:
        positions, values = top_k(rows, self.k.of(rows.shape[1]), base)
        return Entries(values.to(self._wire_dtype(context)).to(rows.dtype) if self.half else values, positions)

    def encode(self, x: Tensor, context: Context) -> bytes:
        k = self.k.of(context.size)
        positions, values = top_k(x[None], k)
        return pack_floats(values.to(self._wire_dtype(context))) + PositionCode(k, len(x)).pack(positions[0].numpy())

    def decode(self, data: bytes, context: Context) -> Tensor:
        k, wire = self.k.of(context.size), self._wire_dtype(context)
        code = PositionCode(k, context.size)
        values, positions = split(data, k * wire.itemsize, code.length)
        x = torch.zeros(context.size, dtype=context.dtype)
        return x.scatter_(0, code.unpack(positions), unpack_floats(values, wire, k).to(x.dtype))

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return k * self._wire_dtype(context).itemsize + PositionCode(k, context.size).length

    def delta(self, context: Context) -> float:
        rounding = 2.0**-16 if self.half else 0.0
        return (1 - rounding) * self.k.of(context.size) / context.size

    def _wire_dtype(self, context: Context) -> torch.dtype:
        # Residuals shrink as a run converges, and float16 would flush them to zero.
        return torch.bfloat16 if self.half else context.dtype

    def __str__(self) -> str:
        return f"top-k:{self.k}" + ",16-bit" * self.half
