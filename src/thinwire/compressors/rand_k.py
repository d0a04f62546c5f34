"""Random entries."""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.count import Count
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.kernels.random import subsets, to_device
from thinwire.kernels.rows import Entries


class RandK(Compressor):
    """K random entries; the receiver redraws their positions."""

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def positions(self, context: Context) -> np.ndarray:
        d = context.size
        return subsets(context.keys, d, self.k.of(d))

    def compress(self, rows: Tensor, context: Context) -> Entries:
        positions = to_device(self.positions(context), rows.device)
        return Entries(rows.gather(1, positions) * (rows.shape[1] / positions.shape[1]), positions)

    def encode(self, x: Tensor, context: Context) -> bytes:
        return pack_floats(x[torch.from_numpy(self.positions(context)[0])])

    def decode(self, data: bytes, context: Context) -> Tensor:
        positions = torch.from_numpy(self.positions(context)[0])
        values = unpack_floats(data, context.dtype, len(positions)) * (context.size / len(positions))
        return values.new_zeros(context.size).scatter_(0, positions, values)

    def max_bytes(self, context: Context) -> int:
        return self.k.of(context.size) * context.dtype.itemsize

    def omega(self, context: Context) -> float:
        return context.size / self.k.of(context.size) - 1

    def __str__(self) -> str:
        return f"rand-k:{self.k}"
