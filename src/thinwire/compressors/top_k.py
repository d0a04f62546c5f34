"""The largest entries."""

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet
from thinwire.compressors.count import Count
from thinwire.compressors.packing import pack_floats, position_code, split, unpack_floats
from thinwire.kernels.rows import Entries
from thinwire.kernels.select import top_k


class TopK(Codec):
    """The K largest magnitudes with their positions."""

    is_sparse, draws = True, False

    def __init__(self, k: str | int, half: bool = False) -> None:
        self.k, self.half = Count(k), half

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        positions, values = top_k(rows, self.k.of(rows.shape[1]), base)
        on_wire = values.to(self._wire_dtype(context)) if self.half else values
        return Packet(Entries(on_wire.to(rows.dtype) if self.half else values, positions), (on_wire, positions))

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        values, positions = (part[i] for part in packet.parts)
        return pack_floats(values) + position_code(len(values), context.size).pack(positions.numpy(force=True))

    def unpack(self, data: bytes, context: Context) -> Entries:
        k, wire = self.k.of(context.size), self._wire_dtype(context)
        code = position_code(k, context.size)
        values, positions = split(data, k * wire.itemsize, code.length)
        return Entries(unpack_floats(values, wire, k).to(context.dtype)[None], code.unpack(positions))

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return k * self._wire_dtype(context).itemsize + position_code(k, context.size).length

    def delta(self, context: Context) -> float:
        rounding = 2.0**-16 if self.half else 0.0
        return (1 - rounding) * self.k.of(context.size) / context.size

    def _wire_dtype(self, context: Context) -> torch.dtype:
        # Residuals shrink as a run converges, and float16 would flush them to zero.
        return torch.bfloat16 if self.half else context.dtype

    def __str__(self) -> str:
        return f"top-k:{self.k}" + ",16-bit" * self.half
