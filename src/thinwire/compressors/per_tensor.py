"""Any compressor, applied to each parameter tensor by itself."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.count import Count
from thinwire.compressors.packing import split
from thinwire.errors import InputError
from thinwire.kernels.random import split_keys
from thinwire.kernels.rows import Entries


class PerTensor(Compressor):
    def __init__(self, inner: Compressor, shrink: bool = False) -> None:
        if not inner.fixed_length:
            raise InputError(f"{inner} varies in length, so it must split its rows into tensors itself")
        self.inner, self.shrink = inner, shrink

    def compress(self, rows: Tensor, context: Context) -> Entries | None:
        parts = [(span, inner.compress(rows[:, span], part)) for span, inner, part in self.parts(context)]
        values, positions = [], []
        for span, compressed in parts:
            if compressed is None:
                return None
            everywhere = torch.arange(span.stop - span.start, device=rows.device).expand(len(rows), -1)
            values.append(compressed.values)
            positions.append(span.start + (everywhere if compressed.positions is None else compressed.positions))
        return Entries(torch.cat(values, 1), torch.cat(positions, 1))

    def positions(self, context: Context) -> np.ndarray | None:
        found = [(span.start, inner.positions(part)) for span, inner, part in self.parts(context)]
        known = [start + positions for start, positions in found if positions is not None]
        return np.hstack(known) if len(known) == len(found) else None

    def encode(self, x: Tensor, context: Context) -> bytes:
        pieces, state = [], dict[str, Tensor]()
        for index, (span, inner, part) in enumerate(self.parts(context)):
            pieces.append(inner.encode(x[span], part))
            state |= {f"{index}.{name}": value for name, value in part.state.items()}
        context.state = state  # with what was assigned rather than changed in place
        return b"".join(pieces)

    def decode(self, data: bytes, context: Context) -> Tensor:
        parts = list(self.parts(context))
        pieces = split(data, *(inner.max_bytes(part) for _, inner, part in parts))
        return torch.cat([inner.decode(piece, part) for piece, (_, inner, part) in zip(pieces, parts, strict=True)])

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
