"""What a compressor is, the packets that it makes, and the two scalings that methods ask for."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic_core import core_schema
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels.rows import Entries


@dataclass(slots=True)
class Context:
    """What the sender and the receivers of a message both know."""

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the parameter tensors that the row holds end to end."""
    dtype: torch.dtype
    step: int = 0
    keys: np.ndarray = field(default_factory=lambda: np.zeros(1, np.uint64))
    """The message's random key; for a block, one for each row."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """The sender's own state, to change or assign while encoding. Receivers see none of it."""

    @property
    def size(self) -> int:
        """The number of values in a row, `d`."""
        return sum(map(math.prod, self.shapes))

    def generator(self) -> torch.Generator:
        """A new CPU generator that gives the same draws to the sender and to every receiver."""
        return torch.Generator().manual_seed(int(self.keys[0]))


class Compressor(ABC):
    """Turns a row of `d` values into bytes and back.

    Write `encode`, `decode`, `max_bytes`, and one constant: `delta` for a contraction or `omega` for an unbiased
    operator. Methods ask for the scaling that they need.
    """

    fixed_length = True
    """Whether every message is `max_bytes` long. If not, each is preceded by its length, in 4 bytes that count."""

    @abstractmethod
    def encode(self, x: Tensor, context: Context) -> bytes:
        """Pack one finite CPU row."""

    @abstractmethod
    def decode(self, data: bytes, context: Context) -> Tensor:
        """Unpack one row. Raise `ValueError` for bytes that `encode` cannot have made."""

    @abstractmethod
    def max_bytes(self, context: Context) -> int:
        """A bound on the packed length."""

    def delta(self, context: Context) -> float | None:
        """δ such that `E|x - Q(x)|² <= (1 - δ) |x|²`, for a contraction."""
        return None

    def omega(self, context: Context) -> float | None:
        """ω such that `E|x - Q(x)|² <= ω |x|²`, where `E Q(x) = x`."""
        return None

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        """One sender's starting `context.state`. Checkpoints save it."""
        return {}

    def positions(self, context: Context) -> np.ndarray | None:
        """For each key, the only entries that will be read, if that is known before the values are."""
        return None

    def as_contraction(self, context: Context) -> "Compressor":
        if self.delta(context) is not None:
            return self
        omega = self.omega(context)
        if omega is None:
            raise InputError(f"compressor {self} states no constant. Give it a delta or an omega method")
        return Shrunk(self, 1 / (1 + omega))

    def as_unbiased(self, context: Context) -> "Compressor":
        if self.omega(context) is None:
            raise InputError(f"compressor {self} is biased, and this method needs an unbiased one. Use rand-k or qsgd")
        return self

    def __str__(self) -> str:
        settings = [f"{key}={value!r}" for key, value in vars(self).items() if isinstance(value, int | float | str)]
        return f"{type(self).__name__}({', '.join(settings)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """A method's `Compressor` setting also takes a name such as "top-k:5%"."""
        from thinwire.compressors import make_compressor

        as_text = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_plain_validator_function(make_compressor, serialization=as_text)


class Packet(NamedTuple):
    """A compressed block in its compact form, on the rows' device."""

    rows: Entries
    """As every receiver decodes them. A row that was not finite need not be."""
    parts: Any = None
    """What else `pack` needs."""


class Codec(Compressor):
    """A compressor that works on whole blocks. A process applies the packet, and packs the rows that others need."""

    is_sparse = False
    draws = True
    """Whether it needs the context's keys."""

    @abstractmethod
    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        """Of `rows - base`. The context has a key and a state for each row."""

    @abstractmethod
    def pack(self, packet: Packet, i: int, context: Context) -> bytes: ...

    @abstractmethod
    def unpack(self, data: bytes, context: Context) -> Entries:
        """A block of one row, on the CPU."""

    def encode(self, x: Tensor, context: Context) -> bytes:
        block = replace(context, state={name: value[None] for name, value in context.state.items()})
        return self.pack(self.packet(x[None], None, block), 0, block)

    def decode(self, data: bytes, context: Context) -> Tensor:
        return self.unpack(data, context).dense(context.size)[0]


def codec_of(compressor: Compressor) -> Codec:
    return compressor if isinstance(compressor, Codec) else RowByRow(compressor)


def minus(rows: Tensor, base: Tensor | None) -> Tensor:
    return rows if base is None else rows - base


class Wrapper(Codec):
    """A codec that is another compressor, with a change."""

    def __init__(self, inner: Compressor) -> None:
        self.inner, self.fixed_length = inner, inner.fixed_length

    def max_bytes(self, context: Context) -> int:
        return self.inner.max_bytes(context)

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        return self.inner.initial_state(context)

    def __str__(self) -> str:
        return str(self.inner)


class RowByRow(Wrapper):
    """The adapter for a compressor that has only `encode` and `decode`. Its packet holds the bytes."""

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        payloads, decoded = [], torch.empty(rows.shape, dtype=rows.dtype)
        for i, row in enumerate(minus(rows, base).cpu()):
            own = replace(context, keys=context.keys[i : i + 1], state={})
            is_finite = bool(row.isfinite().all())
            state = {name: values[i] for name, values in context.state.items()}
            payloads.append(self._encode(row if is_finite else torch.zeros_like(row), own, state))
            decoded[i] = self.inner.decode(payloads[-1], own) if is_finite else torch.nan
        return Packet(Entries(decoded.to(rows.device)), payloads)

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        return packet.parts[i]

    def unpack(self, data: bytes, context: Context) -> Entries:
        return Entries(torch.empty(1, context.size, dtype=context.dtype).copy_(self.inner.decode(data, context)))

    def _encode(self, row: Tensor, context: Context, state: dict[str, Tensor]) -> bytes:
        context = replace(context, state=dict(state))
        payload, limit = bytes(self.inner.encode(row, context)), self.max_bytes(context)
        if len(payload) > limit or (self.fixed_length and len(payload) < limit):
            raise InputError(
                f"{self} packed {len(payload)} bytes, but its max_bytes is {limit}. Correct that, and set "
                "fixed_length = False if its length varies"
            )
        for name in context.state.keys() ^ state.keys():
            raise InputError(f"{self} added or removed the state {name!r}. Keep the keys of initial_state")
        # What was assigned is all copied before any is stored, as one may be a view of another.
        assigned = {
            name: torch.asarray(value, dtype=state[name].dtype, copy=True)
            for name, value in context.state.items()
            if value is not state[name]
        }
        for name, value in assigned.items():
            state[name][...] = value
        return payload


class Shrunk(Wrapper):
    """An unbiased compressor divided by `1 + ω`, which makes it a contraction."""

    def __init__(self, inner: Compressor, factor: float) -> None:
        super().__init__(inner)
        self.factor, self._codec = factor, codec_of(inner)
        self.is_sparse = self._codec.is_sparse

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        packet = self._codec.packet(rows, base, context)
        return Packet(packet.rows.scaled(self.factor), packet)

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        return self._codec.pack(packet.parts, i, context)

    def unpack(self, data: bytes, context: Context) -> Entries:
        return self._codec.unpack(data, context).scaled(self.factor)

    def delta(self, context: Context) -> float:
        return self.factor
