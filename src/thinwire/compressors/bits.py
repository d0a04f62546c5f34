"""The compressor "bits:B": a few bits for every value."""

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.packing import bytes_for, float_piece, unpack_floats
from thinwire.errors import InputError
from thinwire.kernels.coding import codes_in, planes_of
from thinwire.kernels.quantise import BLOCK, count_blocks, dequantise, quantise
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import Entries


class Bits(Codec):
    """Each entry as one of 2^B levels, with a scale for each block of 256.

    It needs no sort and no random numbers. B is `bits`, from 1 to 8. With `top = 2^(B-1) - 1/2`, for a block `x`:

        step   = min(max|x|, (B + 1) / 2 * rms(x)) / top
        level  = clip(floor(x / step) + 1/2, -top, top)
        output = level * <x, level> / <level, level>

    A message holds the blocks' scales, and then a code of B bits for each entry, which is `level + top`.

    >>> context = Context(shapes=((4,),), dtype=torch.float32)
    >>> data = Bits(2).encode(torch.tensor([1.0, -3.0, 3.0, -1.0]), context)
    >>> len(data), Bits(2).decode(data, context)
    (5, tensor([ 1., -3.,  3., -1.]))
    """

    draws = False

    def __init__(self, bits: str | int) -> None:
        if not str(bits).isdecimal() or not 1 <= int(bits) <= 8:
            raise InputError(f"bits takes 1 to 8, as in bits:2, not {str(bits)!r}")
        self.bits = int(bits)

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        codes, scales = quantise(minus(rows, base), self.bits)
        decoded = dequantise(codes, scales, self.bits)
        return Packet(Entries(decoded), (codes, scales))

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        codes, scales = packet.parts
        return [float_piece(scales[i]), planes_of(codes[i], self.bits)]

    def unpack(self, data: bytes, context: Context) -> Entries:
        return self.unpack_on(torch.device("cpu"), data, context)

    def unpack_on(self, device: torch.device, data: bytes, context: Context) -> Entries:
        message = to_device(unpack_floats(data, torch.uint8, self.max_bytes(context)).numpy(), device)
        scale_bytes, planes = message.split(self._lengths(context))
        codes = codes_in(planes, self.bits, context.size)
        return Entries(dequantise(codes[None], scale_bytes.view(context.dtype)[None], self.bits))

    def max_bytes(self, context: Context) -> int:
        return sum(self._lengths(context))

    def delta(self, context: Context) -> float:
        # The output is the projection of a block on its levels, which have the block's signs and its order.
        # In n dimensions, the cosine between two such vectors is at least 1 / √n.
        return 1 / min(BLOCK, context.size)

    def _lengths(self, context: Context) -> tuple[int, int]:
        """Return the bytes that the scales take, and those that the codes take."""
        return count_blocks(context.size) * context.dtype.itemsize, bytes_for(self.bits * context.size)

    def __str__(self) -> str:
        return f"bits:{self.bits}"
