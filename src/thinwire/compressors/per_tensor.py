"""Any compressor, applied to each parameter tensor by itself."""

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
    def __init__(self, inner: Compressor, shrink: bool = False) -> None:
        if not inner.fixed_length:
            raise InputError(f"{inner} varies in length, so it must split its rows into tensors itself")
        self.inner, self.shrink, self.is_sparse = inner, shrink, codec_of(inner).is_sparse

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        packets = [
            codec_of(inner).packet(rows[:, span], None if base is None else base[:, span], part)
            for span, inner, part in self.parts(context)
        ]
        return Packet(_side_by_side([packet.rows for packet in packets], context), packets)

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        pairs = zip(packet.parts, self.parts(context), strict=True)
        return b"".join(codec_of(inner).pack(piece, i, part) for piece, (_, inner, part) in pairs)

    def unpack(self, data: bytes, context: Context) -> Entries:
        parts = list(self.parts(context))
        pairs = zip(split(data, *(inner.max_bytes(part) for _, inner, part in parts)), parts, strict=True)
        return _side_by_side([codec_of(inner).unpack(piece, part) for piece, (_, inner, part) in pairs], context)

    def positions(self, context: Context) -> np.ndarray | None:
        found = [(span.start, inner.positions(part)) for span, inner, part in self.parts(context)]
        known = [start + positions for start, positions in found if positions is not None]
        return np.hstack(known) if len(known) == len(found) else None

    def max_bytes(self, context: Context) -> int:
        return sum(inner.max_bytes(part) for _, inner, part in self.parts(context))

    def delta(self, context: Context) -> float | None:
        deltas = [inner.delta(part) for _, inner, part in self.parts(context)]
        return None if None in deltas else min(delta or 0.0 for delta in deltas)

    def omega(self, context: Context) -> float | None:
        omegas = [inner.omega(part) for _, inner, part in self.parts(context)]
        return None if None in omegas else max(omega or 0.0 for omega in omegas)

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        states = (inner.initial_state(part) for _, inner, part in self.parts(context))
        return {f"{index}.{name}": value for index, state in enumerate(states) for name, value in state.items()}

    def as_contraction(self, context: Context) -> Compressor:
        return PerTensor(self.inner, shrink=True)  # each tensor by its own 1 + ω

    def parts(self, context: Context) -> Iterator[tuple[slice, Compressor, Context]]:
        """Each tensor's place in the row, its compressor and its context."""
        start = 0
        for index, shape in enumerate(context.shapes):
            prefix, stop = f"{index}.", start + math.prod(shape)
            state = {name.removeprefix(prefix): v for name, v in context.state.items() if name.startswith(prefix)}
            part = Context((shape,), context.dtype, context.step, split_keys(context.keys, index), state)
            inner = self.inner
            if isinstance(count := getattr(inner, "k", None), Count) and count.exceeds(stop - start):
                count.of(context.size)  # a small tensor is sent whole, but a count above them all is a mistake
                inner = copy.copy(inner)
                vars(inner)["k"] = Count("100%")
            yield slice(start, stop), inner.as_contraction(part) if self.shrink else inner, part
            start = stop

    def __str__(self) -> str:
        return f"{self.inner},per-tensor"


def _side_by_side(blocks: list[Entries], context: Context) -> Entries:
    values = torch.cat([block.values for block in blocks], 1)
    if all(block.positions is None for block in blocks):
        return Entries(values)
    positions, start = [], 0
    for block, shape in zip(blocks, context.shapes, strict=True):
        size = math.prod(shape)
        own = torch.arange(size, device=values.device) if block.positions is None else block.positions
        positions.append(start + own.expand(len(values), -1))
        start += size
    return Entries(values, torch.cat(positions, 1))
