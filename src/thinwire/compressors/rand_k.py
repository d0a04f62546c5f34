"""Random entries."""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.count import Count
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.kernels.random import subsets, to_device
from thinwire.kernels.rows import Entries


class RandK(Codec):
    """K random entries; the receiver redraws their positions."""

    is_sparse = True

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def positions(self, context: Context) -> np.ndarray:
        d = context.size
        return subsets(context.keys, d, self.k.of(d))

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        positions = to_device(self.positions(context), rows.device)
        values = minus(rows.gather(1, positions), None if base is None else base.gather(1, positions))
        return Packet(Entries(values * (rows.shape[1] / positions.shape[1]), positions), values)

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        return pack_floats(packet.parts[i])

    def unpack(self, data: bytes, context: Context) -> Entries:
        positions = torch.from_numpy(self.positions(context))
        k = positions.shape[1]
        return Entries(unpack_floats(data, context.dtype, k)[None] * (context.size / k), positions)

    def max_bytes(self, context: Context) -> int:
        return self.k.of(context.size) * context.dtype.itemsize

    def omega(self, context: Context) -> float:
        return context.size / self.k.of(context.size) - 1

    def __str__(self) -> str:
        return f"rand-k:{self.k}"
