"""The compressor "none", which is also the smallest example of a `Codec`."""

from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.packing import float_piece, unpack_floats
from thinwire.kernels.rows import Entries


class Identity(Codec):
    """Every value, as it is.

    It loses nothing, so it is both a contraction, with δ = 1, and unbiased, with ω = 0.

    >>> context = Context(shapes=((2,),), dtype=torch.float32)
    >>> data = Identity().encode(torch.tensor([1.0, -3.0]), context)
    >>> len(data), Identity().decode(data, context)
    (8, tensor([ 1., -3.]))
    """

    draws = False

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        return Packet(Entries(minus(rows, base)))

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        return [float_piece(packet.rows.values[i])]

    def unpack(self, data: bytes, context: Context) -> Entries:
        return Entries(unpack_floats(data, context.dtype, context.size)[None])

    def max_bytes(self, context: Context) -> int:
        return context.size * context.dtype.itemsize

    def delta(self, context: Context) -> float:
        return 1.0

    def omega(self, context: Context) -> float:
        return 0.0

    def __str__(self) -> str:
        return "none"
