"""No compression."""

from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.kernels.rows import Entries


class Identity(Compressor):
    """Every value, as it is."""

    def compress(self, rows: Tensor, context: Context) -> Entries:
        return Entries(rows)

    def encode(self, x: Tensor, context: Context) -> bytes:
        return pack_floats(x)

    def decode(self, data: bytes, context: Context) -> Tensor:
        return unpack_floats(data, context.dtype, context.size)

    def max_bytes(self, context: Context) -> int:
        return context.size * context.dtype.itemsize

    def delta(self, context: Context) -> float:
        return 1.0

    def omega(self, context: Context) -> float:
        return 0.0

    def __str__(self) -> str:
        return "none"
