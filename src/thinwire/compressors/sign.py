"""Signs with one shared magnitude."""

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.count import Count
from thinwire.compressors.packing import (
    bytes_for,
    pack_floats,
    pack_integers,
    position_code,
    split,
    unpack_floats,
    unpack_integers,
)
from thinwire.kernels.rows import Entries, norms
from thinwire.kernels.select import top_k


class SignTopK(Codec):
    """The K largest entries, each as its sign times their mean magnitude."""

    is_sparse, draws = True, False

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        k = self.k.of(rows.shape[1])
        positions, values = top_k(rows, k, base) if k < rows.shape[1] else (None, minus(rows, base))
        negative, scale = values < 0, (norms(values, 1) / k).to(rows.dtype)
        return Packet(Entries(torch.where(negative, -scale, scale), positions), (scale, negative))

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        (scale, negative), positions = (part[i] for part in packet.parts), packet.rows.positions
        signs = pack_floats(scale) + pack_integers(negative.byte().cpu().numpy(), 1)
        if positions is None:
            return signs
        return signs + position_code(len(negative), context.size).pack(positions[i].cpu().numpy())

    def unpack(self, data: bytes, context: Context) -> Entries:
        k = self.k.of(context.size)
        code = position_code(k, context.size)
        magnitude, signs, positions = split(data, context.dtype.itemsize, bytes_for(k), code.length)
        scale, negative = unpack_floats(magnitude, context.dtype, 1), torch.from_numpy(unpack_integers(signs, 1, k) > 0)
        values = torch.where(negative, -scale, scale)[None]
        return Entries(values, code.unpack(positions) if k < context.size else None)

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return context.dtype.itemsize + bytes_for(k) + position_code(k, context.size).length

    def delta(self, context: Context) -> float:
        k = self.k.of(context.size)
        return min(k / context.size, 1 / k)

    def __str__(self) -> str:
        return f"sign-top-k:{self.k}"


class Sign(SignTopK):
    """Every entry as its sign times the mean magnitude."""

    is_sparse = False

    def __init__(self) -> None:
        super().__init__("100%")

    def __str__(self) -> str:
        return "sign"
