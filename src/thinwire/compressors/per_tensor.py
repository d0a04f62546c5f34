"""The option "per-tensor": any compressor, applied to each parameter tensor by itself."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.base import Codec, Compressor, Context, Packet, codec_of
from thinwire.compressors.count import Count
from thinwire.compressors.packing import split
from thinwire.errors import InputError
from thinwire.kernels.random import split_keys
from thinwire.kernels.rows import Entries


class PerTensor(Codec):
    """Compresses each parameter tensor by itself, so that a tensor with large values cannot crowd out the others.

    Each tensor goes through `inner` with a key and a state of its own, and a message holds their bytes end to end.
    With `shrink`, each goes through the contraction form of `inner`. The constants are those of the worst tensor.

    >>> compressor = make_compressor("top-k:1,per-tensor")
    >>> context = Context(shapes=((2,), (2,)), dtype=torch.float32)
    >>> compressor.decode(compressor.encode(torch.tensor([8.0, 9.0, 2.0, 1.0]), context), context)
    tensor([0., 9., 2., 0.])
    """

    def __init__(self, inner: Compressor, shrink: bool = False) -> None:
        if not inner.fixed_length:
            raise InputError(f"{inner} varies in length, so it must split its rows into tensors itself")
        self.inner = inner
        self.shrink = shrink
        self.is_sparse = codec_of(inner).is_sparse

    def parts(self, context: Context) -> Iterator[tuple[slice, Compressor, Context]]:
        """Yield each tensor's span in the row, its compressor and its context."""
        start = 0
        for index, shape in enumerate(context.shapes):
            size = math.prod(shape)
            keys = split_keys(context.keys, index)
            tensor_context = Context((shape,), context.dtype, context.step, keys, _state_of(index, context.state))
            inner = self._inner_for(size, context)
            if self.shrink:
                inner = inner.as_contraction(tensor_context)
            yield slice(start, start + size), inner, tensor_context
            start += size

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        packets = []
        for span, inner, tensor_context in self.parts(context):
            tensor_base = None if base is None else base[:, span]
            packets.append(codec_of(inner).packet(rows[:, span], tensor_base, tensor_context))
        return Packet(_side_by_side([packet.rows for packet in packets], context), packets)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        pieces = []
        for tensor_packet, (_, inner, tensor_context) in zip(packet.parts, self.parts(context), strict=True):
            pieces += codec_of(inner).pieces(tensor_packet, i, tensor_context)
        return pieces

    def unpack(self, data: bytes, context: Context) -> Entries:
        parts = list(self.parts(context))
        lengths = [inner.max_bytes(tensor_context) for _, inner, tensor_context in parts]
        blocks = []
        for piece, (_, inner, tensor_context) in zip(split(data, *lengths), parts, strict=True):
            blocks.append(codec_of(inner).unpack(piece, tensor_context))
        return _side_by_side(blocks, context)

    def positions(self, context: Context) -> np.ndarray | None:
        in_row = []
        for span, inner, tensor_context in self.parts(context):
            in_tensor = inner.positions(tensor_context)
            if in_tensor is None:
                return None
            in_row.append(span.start + in_tensor)
        return np.hstack(in_row)

    def max_bytes(self, context: Context) -> int:
        return sum(inner.max_bytes(tensor_context) for _, inner, tensor_context in self.parts(context))

    def delta(self, context: Context) -> float | None:
        deltas = [inner.delta(tensor_context) for _, inner, tensor_context in self.parts(context)]
        if None in deltas:
            return None
        return min(delta or 0.0 for delta in deltas)

    def omega(self, context: Context) -> float | None:
        omegas = [inner.omega(tensor_context) for _, inner, tensor_context in self.parts(context)]
        if None in omegas:
            return None
        return max(omega or 0.0 for omega in omegas)

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        """Return the states of all tensors in one dict, with the tensor's index before each name."""
        state = {}
        for index, (_, inner, tensor_context) in enumerate(self.parts(context)):
            for name, value in inner.initial_state(tensor_context).items():
                state[f"{index}.{name}"] = value
        return state

    def as_contraction(self, context: Context) -> Compressor:
        """Return the form in which each tensor is divided by its own `1 + ω`, rather than all by the largest."""
        return PerTensor(self.inner, shrink=True)

    def _inner_for(self, size: int, context: Context) -> Compressor:
        """Return the compressor for a tensor of this size. A tensor with fewer than k values is sent whole."""
        count = getattr(self.inner, "k", None)
        if not (isinstance(count, Count) and count.exceeds(size)):
            return self.inner
        count.of(context.size)  # raises if k is even above the whole row's size, which is a mistake
        keeps_all = copy.copy(self.inner)
        vars(keeps_all)["k"] = Count("100%")
        return keeps_all

    def __str__(self) -> str:
        return f"{self.inner},per-tensor"


def _state_of(index: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return one tensor's share of the state, under the names that the inner compressor gave it."""
    prefix = f"{index}."
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _side_by_side(blocks: list[Entries], context: Context) -> Entries:
    """Join the tensors' blocks into a block of whole rows, which is sparse if any of them is."""
    values = torch.cat([block.values for block in blocks], 1)
    if all(block.positions is None for block in blocks):
        return Entries(values)
    positions = []
    start = 0
    for block, shape in zip(blocks, context.shapes, strict=True):
        size = math.prod(shape)
        in_tensor = torch.arange(size, device=values.device) if block.positions is None else block.positions
        positions.append(start + in_tensor.expand(len(values), -1))
        start += size
    return Entries(values, torch.cat(positions, 1))
