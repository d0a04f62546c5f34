"""The compressor "rand-k:K": entries chosen at random."""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet
from thinwire.compressors.count import Count
from thinwire.compressors.packing import float_piece, unpack_floats
from thinwire.kernels.random import subsets
from thinwire.kernels.rows import Entries, picked


class RandK(Codec):
    """K random entries; the receiver redraws their positions.

    K is `k`, a number or a share of the row's `d` values. The positions follow from the message's key, so a message
    holds only the values.

        output = x d / k   at the k positions, and 0 elsewhere

    The factor makes it unbiased, with ω = d / k - 1.

    >>> context = Context(shapes=((4,),), dtype=torch.float32)
    >>> data = RandK(1).encode(torch.ones(4), context)
    >>> len(data), RandK(1).decode(data, context)
    (4, tensor([0., 0., 0., 4.]))
    """

    is_sparse = True

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def positions(self, context: Context) -> np.ndarray:
        d = context.size
        return subsets(context.keys, d, self.k.of(d))

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        positions = self.positions(context)
        d = rows.shape[1]
        k = positions.shape[1]
        values, scaled = picked(rows, base, positions, d / k)
        return Packet(scaled, values)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        unscaled_values = packet.parts
        return [float_piece(unscaled_values[i])]

    def unpack(self, data: bytes, context: Context) -> Entries:
        positions = torch.from_numpy(self.positions(context))
        k = positions.shape[1]
        values = unpack_floats(data, context.dtype, k)
        return Entries(values[None] * (context.size / k), positions)

    def max_bytes(self, context: Context) -> int:
        return self.k.of(context.size) * context.dtype.itemsize

    def omega(self, context: Context) -> float:
        return context.size / self.k.of(context.size) - 1

    def __str__(self) -> str:
        return f"rand-k:{self.k}"
