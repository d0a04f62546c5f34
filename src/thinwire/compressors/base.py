"""What a compressor is.

Users write a `Compressor`, which works on one row. The engine runs a `Codec`, which works on a block: one row for each
sender in this process. The wrappers at the end make a codec of any compressor, and a contraction of an unbiased one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic_core import core_schema
from torch import Tensor

from thinwire.compressors.packing import joined
from thinwire.errors import InputError
from thinwire.kernels.rows import Entries


@dataclass(slots=True)
class Context:
    """What the sender and the receivers of a message both know, and so need not send.

    Every function of a `Compressor` gets one. Sender and receivers derive the same random key for a message, so a
    compressor may draw positions or noise from `generator()` while encoding, and draw them again while decoding.

    >>> context = Context(shapes=((3, 4), (3,)), dtype=torch.float32)
    >>> context.size
    15
    >>> torch.equal(torch.rand(5, generator=context.generator()), torch.rand(5, generator=context.generator()))
    True
    """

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
        """Return a new CPU generator that gives the same draws to the sender and to every receiver."""
        return torch.Generator().manual_seed(int(self.keys[0]))


class Compressor(ABC):
    """Turns a row of `d` values into bytes and back, and states how much that loses.

    Write `encode`, `decode` and `max_bytes`. With `Q(x) = decode(encode(x))`, also write one constant: δ is `delta`,
    for a contraction, and ω is `omega`, for an unbiased operator.

        contraction:   E|x - Q(x)|² <= (1 - δ) |x|²
        unbiased:      E|x - Q(x)|² <= ω |x|²,   E Q(x) = x

    Each method asks for the kind that it needs, so never scale by hand. `thinwire.testing.check_compressor` tests
    the lengths and the constant.

    >>> class Bfloat16(Compressor):
    ...     def encode(self, x, context):
    ...         return x.bfloat16().view(torch.uint8).numpy().tobytes()
    ...     def decode(self, data, context):
    ...         return torch.frombuffer(bytearray(data), dtype=torch.bfloat16).to(context.dtype)
    ...     def max_bytes(self, context):
    ...         return 2 * context.size
    ...     def delta(self, context):
    ...         return 1 - 2**-16
    >>> context = Context(shapes=((2,),), dtype=torch.float32)
    >>> data = Bfloat16().encode(torch.tensor([1.0, 3.14159]), context)
    >>> len(data), Bfloat16().decode(data, context)
    (4, tensor([1.0000, 3.1406]))
    >>> method = DoCoM(lr=0.01, compressor=Bfloat16())

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018, for contractions.
    """

    fixed_length = True
    """Whether every message is `max_bytes` long. If not, each is preceded by its length, in 4 bytes that count."""

    _from_setting: ClassVar[Callable[[Any], "Compressor"]]
    """Makes a compressor of a setting's value. The package's `__init__` sets it to `make_compressor`."""

    @abstractmethod
    def encode(self, x: Tensor, context: Context) -> bytes:
        """Pack one finite CPU row."""

    @abstractmethod
    def decode(self, data: bytes, context: Context) -> Tensor:
        """Unpack one row. Raise `ValueError` for bytes that `encode` cannot have made."""

    @abstractmethod
    def max_bytes(self, context: Context) -> int:
        """Return the length of a packed row, or a bound on it if there is no `fixed_length`."""

    def delta(self, context: Context) -> float | None:
        """Return δ such that `E|x - Q(x)|² <= (1 - δ) |x|²`, if this is a contraction."""
        return None

    def omega(self, context: Context) -> float | None:
        """Return ω such that `E|x - Q(x)|² <= ω |x|²`, if this is unbiased."""
        return None

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        """Return the `context.state` with which each sender starts. Checkpoints save the state."""
        return {}

    def positions(self, context: Context) -> np.ndarray | None:
        """Return, for each key, the only entries that will be read, if that is known before the values are.

        A method can then skip computing the other entries.
        """
        return None

    def as_contraction(self, context: Context) -> "Compressor":
        """Return the form that error feedback needs: this compressor, divided by `1 + ω` if it is only unbiased."""
        if self.delta(context) is not None:
            return self
        omega = self.omega(context)
        if omega is None:
            raise InputError(f"compressor {self} states no constant. Give it a delta or an omega method")
        return Shrunk(self, 1 / (1 + omega))

    def as_unbiased(self, context: Context) -> "Compressor":
        """Return this compressor if it is unbiased, and refuse it otherwise, as no scaling removes a bias."""
        if self.omega(context) is None:
            raise InputError(f"compressor {self} is biased, and this method needs an unbiased one. Use rand-k or qsgd")
        return self

    def __str__(self) -> str:
        settings = [f"{key}={value!r}" for key, value in vars(self).items() if isinstance(value, int | float | str)]
        return f"{type(self).__name__}({', '.join(settings)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """Let a method's setting of this type take a name such as "top-k:5%", and be saved as one."""
        as_text = core_schema.plain_serializer_function_ser_schema(str)
        return core_schema.no_info_plain_validator_function(Compressor._from_setting, serialization=as_text)


class Packet(NamedTuple):
    """A block after compression and before it is packed into bytes, on the device of its rows."""

    rows: Entries
    """The rows as every receiver will decode them. A row that went in with NaN or infinity may come out so."""
    parts: Any = None
    """Whatever else the codec's `pieces` needs, such as scales and levels."""
    is_added: bool = False
    """Whether its finite rows have been added to the base already. See `Codec.packet_for_copy`."""


class Codec(Compressor):
    """A compressor that works on a whole block of rows at once.

    Receivers in the sender's process read the rows from the `Packet`. Only the rows that another process needs are
    packed, so a simulation makes no bytes at all. Both ways must give exactly the same values.
    """

    is_sparse = False
    """Whether a packet holds only some entries of each row. Estimates of memory depend on it."""
    draws = True
    """Whether it draws random numbers. If not, no keys are made for its context."""

    @abstractmethod
    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        """Compress `rows - base`, or `rows` if there is no base. The context has a key and a state for each row.

        The subtraction is left to the codec, as a sparse one can do without the whole difference.
        """

    def packet_for_copy(self, rows: Tensor, copy: Tensor, context: Context) -> Packet:
        """Work as `packet` does. A codec may also add the result to `copy`, in place, and then sets `is_added`."""
        return self.packet(rows, copy, context)

    @abstractmethod
    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        """Return the bytes of the packet's row `i`, as one or more rows of bytes on one device."""

    def pack(self, packet: Packet, i: int, context: Context) -> bytes:
        return joined(self.pieces(packet, i, context))

    @abstractmethod
    def unpack(self, data: bytes, context: Context) -> Entries:
        """Read what `pack` wrote, as a block of one row on the CPU. Raise `ValueError` for any other bytes."""

    def unpack_on(self, device: torch.device, data: bytes, context: Context) -> Entries:
        """Return the row on this device. A codec of dense rows does well to move the bytes, and unpack them there."""
        return self.unpack(data, context).to(device)

    def encode(self, x: Tensor, context: Context) -> bytes:
        block_state = {name: value[None] for name, value in context.state.items()}
        block_context = replace(context, state=block_state)
        packet = self.packet(x[None], None, block_context)
        return self.pack(packet, 0, block_context)

    def decode(self, data: bytes, context: Context) -> Tensor:
        return self.unpack(data, context).dense(context.size)[0]


def codec_of(compressor: Compressor) -> Codec:
    """Return the compressor itself if it is a codec, and otherwise a codec that calls it for each row."""
    return compressor if isinstance(compressor, Codec) else RowByRow(compressor)


def minus(rows: Tensor, base: Tensor | None) -> Tensor:
    """Return `rows - base`, or without a base the rows themselves, not a copy."""
    return rows if base is None else rows - base


class Wrapper(Codec):
    """A codec around an `inner` compressor, whose length, state and name it takes over."""

    def __init__(self, inner: Compressor) -> None:
        self.inner = inner
        self.fixed_length = inner.fixed_length

    def max_bytes(self, context: Context) -> int:
        return self.inner.max_bytes(context)

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        return self.inner.initial_state(context)

    def __str__(self) -> str:
        return str(self.inner)


class RowByRow(Wrapper):
    """The codec for a compressor that has only `encode` and `decode`. Its packet's `parts` are each row's bytes."""

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        payloads = []
        decoded = torch.empty(rows.shape, dtype=rows.dtype)
        for i, row in enumerate(minus(rows, base).cpu()):
            row_context = replace(context, keys=context.keys[i : i + 1], state={})
            state = {name: values[i] for name, values in context.state.items()}
            if row.isfinite().all():
                payload = self._encode(row, row_context, state)
                decoded[i] = self.inner.decode(payload, row_context)
            else:  # `encode` is promised finite rows, but the caller must still see that this one was not
                payload = self._encode(torch.zeros_like(row), row_context, state)
                decoded[i] = torch.nan
            payloads.append(payload)
        return Packet(Entries(decoded.to(rows.device)), payloads)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        return [torch.from_numpy(np.frombuffer(bytearray(packet.parts[i]), np.uint8))]

    def unpack(self, data: bytes, context: Context) -> Entries:
        block = torch.empty(1, context.size, dtype=context.dtype)
        return Entries(block.copy_(self.inner.decode(data, context)))

    def _encode(self, row: Tensor, context: Context, state: dict[str, Tensor]) -> bytes:
        """Encode one row, check its length, and keep in `state` what the compressor assigned."""
        context = replace(context, state=dict(state))
        payload = bytes(self.inner.encode(row, context))
        limit = self.max_bytes(context)
        if len(payload) > limit or (self.fixed_length and len(payload) < limit):
            raise InputError(
                f"{self} packed {len(payload)} bytes, but its max_bytes is {limit}. Correct that, and set "
                "fixed_length = False if its length varies"
            )
        self._store_state(context.state, state)
        return payload

    def _store_state(self, after: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        """Write the tensors that `encode` assigned into `state`, whose tensors are views of the block's state."""
        if changed_keys := after.keys() ^ state.keys():
            name = changed_keys.pop()
            raise InputError(f"{self} added or removed the state {name!r}. Keep the keys of initial_state")
        # What was assigned is all copied before any is stored, as one may be a view of another.
        assigned = {}
        for name, value in after.items():
            if value is not state[name]:
                assigned[name] = torch.asarray(value, dtype=state[name].dtype, copy=True)
        for name, value in assigned.items():
            state[name][...] = value


class Shrunk(Wrapper):
    """An unbiased compressor times `factor = 1 / (1 + ω)`, which makes it a contraction with δ = `factor`.

    The bytes are those of the inner compressor, and the receiver applies the factor.
    """

    def __init__(self, inner: Compressor, factor: float) -> None:
        super().__init__(inner)
        self.factor = factor
        self._codec = codec_of(inner)
        self.is_sparse = self._codec.is_sparse

    def packet(self, rows: Tensor, base: Tensor | None, context: Context) -> Packet:
        inner_packet = self._codec.packet(rows, base, context)
        return Packet(inner_packet.rows.scaled(self.factor), inner_packet)

    def pieces(self, packet: Packet, i: int, context: Context) -> list[Tensor]:
        return self._codec.pieces(packet.parts, i, context)

    def unpack(self, data: bytes, context: Context) -> Entries:
        return self._codec.unpack(data, context).scaled(self.factor)

    def delta(self, context: Context) -> float:
        return self.factor
