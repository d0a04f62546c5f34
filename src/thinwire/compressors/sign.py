"""The compressors "sign-top-k:K" and "sign": signs with one shared magnitude."""

import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Context, Packet, minus
from thinwire.compressors.count import Count
from thinwire.compressors.packing import (
    bytes_for,
    float_piece,
    position_code,
    split,
    unpack_floats,
    unpack_integers,
)
from thinwire.kernels.coding import planes_of
from thinwire.kernels.rows import Entries, norms
from thinwire.kernels.select import top_k


class SignTopK(Codec):
    """The K largest entries, each as its sign times their mean magnitude.

    K is `k`, a number or a share of the row's `d` values. With S the positions of the k largest magnitudes:

        output = sign(x) mean(|x[S]|)   at S, and 0 elsewhere

    Zero counts as positive. It is a contraction, with δ = min(k / d, 1 / k). A message holds the magnitude, a bit for
    each sign, and the positions.

    >>> context = Context(shapes=((4,),), dtype=torch.float32)
    >>> data = SignTopK(2).encode(torch.tensor([1.0, -5.0, 3.0, 2.0]), context)
    >>> len(data), SignTopK(2).decode(data, context)
    (6, tensor([ 0., -4.,  4.,  0.]))
    """

    is_sparse = True
    draws = False

    def __init__(self, k: str | int) -> None:
        self.k = Count(k)

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        d = rows.shape[1]
        k = self.k.of(d)
        if k < d:
            positions, values = top_k(rows, k, base)
        else:
            positions = None
            values = minus(rows, base)
        is_negative = values < 0
        magnitude = (norms(values, 1) / k).to(rows.dtype)
        decoded = torch.where(is_negative, -magnitude, magnitude)
        return Packet(Entries(decoded, positions), (magnitude, is_negative))

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        magnitude, is_negative = packet.parts
        signs = is_negative[i].byte()
        pieces = [float_piece(magnitude[i]), planes_of(signs, 1)]
        positions = packet.rows.positions
        if positions is None:
            return pieces
        return pieces + position_code(len(signs), context.size).pieces(positions[i])

    def unpack(self, data: bytes, context: Context) -> Entries:
        d = context.size
        k = self.k.of(d)
        code = position_code(k, d)
        magnitude_bytes, sign_bytes, position_bytes = split(data, context.dtype.itemsize, bytes_for(k), code.length)
        magnitude = unpack_floats(magnitude_bytes, context.dtype, 1)
        is_negative = torch.from_numpy(unpack_integers(sign_bytes, 1, k) > 0)
        values = torch.where(is_negative, -magnitude, magnitude)
        positions = code.unpack(position_bytes) if k < d else None
        return Entries(values[None], positions)

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return context.dtype.itemsize + bytes_for(k) + position_code(k, context.size).length

    def delta(self, context: Context) -> float:
        k = self.k.of(context.size)
        return min(k / context.size, 1 / k)

    def __str__(self) -> str:
        return f"sign-top-k:{self.k}"


class Sign(SignTopK):
    """Every entry as its sign times the mean magnitude.

        output = sign(x) mean(|x|)

    It is `SignTopK` with k = d, so δ = 1 / d, and no positions are sent.

    >>> context = Context(shapes=((4,),), dtype=torch.float32)
    >>> data = Sign().encode(torch.tensor([1.0, -5.0, 4.0, 2.0]), context)
    >>> len(data), Sign().decode(data, context)
    (5, tensor([ 3., -3.,  3.,  3.]))
    """

    is_sparse = False

    def __init__(self) -> None:
        super().__init__("100%")

    def __str__(self) -> str:
        return "sign"
