"""The compressor "qsgd:B": random rounding to a few levels."""

import math

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.packing import bytes_for, float_piece, split, unpack_floats, unpack_integers
from thinwire.errors import InputError
from thinwire.kernels.coding import planes_of
from thinwire.kernels.random import to_device, uniform
from thinwire.kernels.rows import Entries, norms


class QSGD(Codec):
    """Each entry as a sign and one of 2^B levels of the norm, rounded at random.

    B is `bits`, from 1 to 16. With `top = 2^B - 1`, and `u` uniform in [0, 1) for each entry:

        level  = floor(top x / |x| + u)
        output = level |x| / top

    It is unbiased, with ω = min(d / top², √d / top). A message holds the norm, and then `level + top` in B + 1 bits
    for each entry. Entries that lie on a level come back as they were:

    >>> context = Context(shapes=((3,),), dtype=torch.float32)
    >>> data = QSGD(2).encode(torch.tensor([1.0, -2.0, 2.0]), context)
    >>> len(data), QSGD(2).decode(data, context)
    (6, tensor([ 1., -2.,  2.]))

    Alistarh et al., 2017.
    """

    def __init__(self, bits: str | int) -> None:
        if not str(bits).isdecimal() or not 1 <= int(bits) <= 16:
            raise InputError(f"qsgd takes 1 to 16 bits, as in qsgd:4, not {str(bits)!r}")
        self.bits = int(bits)
        self.top = 2**self.bits - 1  # the highest level: with zero, the levels just fit in the bits

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        norm, levels = self._quantise(minus(rows, base), context)
        decoded = levels * (norm / self.top)
        return Packet(Entries(decoded), (norm, levels))

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        norm, levels = packet.parts
        codes = levels[i].int() + self.top
        return [float_piece(norm[i]), planes_of(codes, self.bits + 1)]

    def unpack(self, data: bytes, context: Context) -> Entries:
        norm_bytes, code_bytes = split(data, *self._lengths(context))
        norm = unpack_floats(norm_bytes, context.dtype, 1)
        codes = unpack_integers(code_bytes, self.bits + 1, context.size)
        levels = torch.from_numpy(codes - self.top)
        if levels.max() > self.top:
            raise ValueError("a message has a level above the highest")
        return Entries(levels.to(context.dtype)[None] * (norm / self.top))

    def max_bytes(self, context: Context) -> int:
        return sum(self._lengths(context))

    def omega(self, context: Context) -> float:
        return min(context.size / self.top**2, math.sqrt(context.size) / self.top)

    def _quantise(self, rows: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Return each row's norm, and each entry's level with its sign."""
        norm = norms(rows, 2).to(rows.dtype)
        unrounded = rows / torch.where(norm > 0, norm, 1) * self.top
        noise = to_device(uniform(context.keys, rows.shape[1]), rows.device)
        levels = noise.add_(unrounded).floor_().clamp_(-self.top, self.top)
        return norm, levels.to(rows.dtype)

    def _lengths(self, context: Context) -> tuple[int, int]:
        """Return the bytes that the norm takes, and those that the levels take."""
        return context.dtype.itemsize, bytes_for((self.bits + 1) * context.size)

    def __str__(self) -> str:
        return f"qsgd:{self.bits}"
