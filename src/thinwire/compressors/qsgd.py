"""Random rounding to a few levels (Alistarh et al., 2017)."""

import math

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.packing import bytes_for, pack_floats, pack_integers, split, unpack_floats, unpack_integers
from thinwire.errors import InputError
from thinwire.kernels.random import to_device, uniform
from thinwire.kernels.rows import Entries, norms


class QSGD(Codec):
    """Each entry as a sign and one of 2^B levels of the norm, rounded at random."""

    def __init__(self, bits: str | int) -> None:
        if not str(bits).isdecimal() or not 1 <= int(bits) <= 16:
            raise InputError(f"qsgd takes 1 to 16 bits, as in qsgd:4, not {str(bits)!r}")
        self.bits = int(bits)
        self.top = 2**self.bits - 1  # with zero, these levels fit in the bits

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        norm, levels = self._quantise(minus(rows, base), context)
        return Packet(Entries(levels * (norm / self.top)), (norm, levels))

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        norm, levels = (part[i] for part in packet.parts)
        return pack_floats(norm) + pack_integers(levels.int().cpu().numpy() + self.top, self.bits + 1)

    def unpack(self, data: bytes, context: Context) -> Entries:
        norm, packed = split(data, context.dtype.itemsize, bytes_for((self.bits + 1) * context.size))
        levels = torch.from_numpy(unpack_integers(packed, self.bits + 1, context.size) - self.top)
        if levels.max() > self.top:
            raise ValueError("a message has a level above the highest")
        return Entries(levels.to(context.dtype)[None] * (unpack_floats(norm, context.dtype, 1) / self.top))

    def max_bytes(self, context: Context) -> int:
        return context.dtype.itemsize + bytes_for((self.bits + 1) * context.size)

    def omega(self, context: Context) -> float:
        return min(context.size / self.top**2, math.sqrt(context.size) / self.top)

    def _quantise(self, rows: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        norm = norms(rows, 2).to(rows.dtype)
        exact = rows / torch.where(norm > 0, norm, 1) * self.top
        noise = to_device(uniform(context.keys, rows.shape[1]), rows.device)
        return norm, noise.add_(exact).floor_().clamp_(-self.top, self.top).to(rows.dtype)

    def __str__(self) -> str:
        return f"qsgd:{self.bits}"
