"""What a compressor is, and the two scalings that methods ask for."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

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
    """The message's random key; in `compress`, one for each row."""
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

    def compress(self, rows: Tensor, context: Context) -> Entries | None:
        """An optional short cut for the simulator: exactly `decode(encode(x))` for a whole block of rows."""
        return None

    def compress_change(self, rows: Tensor, base: Tensor, context: Context) -> Entries | None:
        """`compress(rows - base)`, which a sparse compressor can find without forming the difference."""
        return self.compress(rows - base, context)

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


class Shrunk(Compressor):
    """An unbiased compressor divided by `1 + ω`, which makes it a contraction."""

    def __init__(self, inner: Compressor, factor: float) -> None:
        self.inner, self.factor = inner, factor
        self.fixed_length = inner.fixed_length

    def encode(self, x: Tensor, context: Context) -> bytes:
        return self.inner.encode(x, context)

    def decode(self, data: bytes, context: Context) -> Tensor:
        return self.inner.decode(data, context) * self.factor

    def max_bytes(self, context: Context) -> int:
        return self.inner.max_bytes(context)

    def delta(self, context: Context) -> float:
        return self.factor

    def initial_state(self, context: Context) -> dict[str, Tensor]:
        return self.inner.initial_state(context)

    def compress(self, rows: Tensor, context: Context) -> Entries | None:
        compressed = self.inner.compress(rows, context)
        return compressed and compressed.scaled(self.factor)

    def __str__(self) -> str:
        return str(self.inner)
