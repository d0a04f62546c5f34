"""The compressor "top-k:K": the largest entries."""

import torch
from torch import Tensor

from thinwire import kernels
from thinwire.compressors.base import Codec, Context, Packet
from thinwire.compressors.count import Count
from thinwire.compressors.packing import float_piece, position_code, split, unpack_floats
from thinwire.kernels.rows import Entries
from thinwire.kernels.select import top_k, top_k_added


class TopK(Codec):
    """The K largest magnitudes with their positions.

    K is `k`, a number or a share of the row's `d` values. With `half`, the option "16-bit", the values travel as
    bfloat16. Ties go to the lower position.

        output = x   at the k largest magnitudes, and 0 elsewhere

    It is a contraction, with δ = k / d. A message holds the values, and then the positions.

    >>> context = Context(shapes=((4,),), dtype=torch.float32)
    >>> data = TopK("50%").encode(torch.tensor([1.0, -5.0, 3.0, 2.0]), context)
    >>> len(data), TopK("50%").decode(data, context)
    (9, tensor([ 0., -5.,  3.,  0.]))

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018.
    """

    is_sparse = True
    draws = False

    def __init__(self, k: str | int, half: bool = False) -> None:
        self.k = Count(k)
        self.half = half

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        positions, values = top_k(rows, self.k.of(rows.shape[1]), base)
        on_wire = values
        if self.half:  # receivers in this process must see the same rounding as those in others
            on_wire = values.to(self._wire_dtype(context))
            values = on_wire.to(rows.dtype)
        return Packet(Entries(values, positions), (on_wire, positions))

    def packet_for_copy(self, rows: Tensor, copy: Tensor, context: Context) -> Packet:
        if self.half or not kernels.is_compiled(rows):
            return self.packet(rows, copy, context)
        positions, values = top_k_added(rows, self.k.of(rows.shape[1]), copy)
        return Packet(Entries(values, positions), (values, positions), is_added=True)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        on_wire, positions = packet.parts
        code = position_code(on_wire.shape[1], context.size)
        return [float_piece(on_wire[i]), *code.pieces(positions[i])]

    def unpack(self, data: bytes, context: Context) -> Entries:
        k = self.k.of(context.size)
        wire_dtype = self._wire_dtype(context)
        code = position_code(k, context.size)
        value_bytes, position_bytes = split(data, k * wire_dtype.itemsize, code.length)
        values = unpack_floats(value_bytes, wire_dtype, k).unsqueeze(0)
        return Entries(values.to(context.dtype), code.unpack(position_bytes))

    def max_bytes(self, context: Context) -> int:
        k = self.k.of(context.size)
        return k * self._wire_dtype(context).itemsize + position_code(k, context.size).length

    def delta(self, context: Context) -> float:
        lost_to_rounding = 2.0**-16 if self.half else 0.0  # the square of bfloat16's relative error
        return (1 - lost_to_rounding) * self.k.of(context.size) / context.size

    def _wire_dtype(self, context: Context) -> torch.dtype:
        # Residuals shrink as a run converges, and float16 would flush them to zero.
        return torch.bfloat16 if self.half else context.dtype

    def __str__(self) -> str:
        option = ",16-bit" if self.half else ""
        return f"top-k:{self.k}{option}"
