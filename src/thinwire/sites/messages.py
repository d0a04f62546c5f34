"""What frames hold: checked JSON, fixed headers and safetensors. Nothing is unpickled."""

import secrets
import struct
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from thinwire.errors import RunError
from thinwire.sites.frames import BadFrameError
from thinwire.transport.tensors import Tensors, unpack

Number = Annotated[int, Field(ge=0, lt=2**31)]
Step = Annotated[int, Field(ge=0, lt=2**48)]
Position = tuple[int, int]
"""The last `send` that a site has come to: its step, and its place among that step's messages."""


class Note(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        try:
            return cls.model_validate_json(payload)
        except ValidationError:
            raise BadFrameError(f"it sent a damaged frame, which is no {cls.__name__}") from None


class Hello(Note):
    """Each end's first frame on a connection."""

    settings: dict[str, Any]
    patience: float = Field(gt=0)
    attempt: str = Field(default_factory=lambda: secrets.token_hex(8))
    """Tells the processes that run as one site apart: one that restarts has another."""
    links_lost: Number = 0
    """How often that process has lost this link. It tells a call after a loss from one that is merely late."""
    is_probe: bool = False


class Entry(Note):
    """Sites' values for the gather with this `number`, each as JSON. A site that has failed gives None."""

    number: Number
    values: dict[str, str | None]
    is_whole: bool


class Ready(Note):
    """The sender has a point to give."""

    step: Step
    facts: str


class Offer(Note):
    """A link opens once both ends have made one."""

    member: str
    agent: Number
    start: int | None
    """The checksum of the starting point, if the sender's copies still hold that."""
    means: Number


class Want(Note):
    """Asks for these tensors of the model, or without any for the point."""

    names: list[str]


class Passed(Note):
    position: tuple[Step, Number]


class Paused(Note):
    """A site waits for the mean with this number. It says so again whenever its links change."""

    mean: Number
    member: str
    version: Number
    neighbours: list[str]


class RoundHeader(NamedTuple):
    stream: int
    number: int
    """Counted on this link from 1. Number 0 is the whole row that a new link's copies start from."""
    step: int
    purpose: int
    degree: int
    rate: float
    last_factor: float
    """The γ of the sender's last `pull`, or -1."""


ROUND = struct.Struct("<IIIIHdd")
POST = struct.Struct("<IQ")
"""The stream and the round of a `Label`."""
TAG = struct.Struct("<Q")
"""Comes before tensors: the step of a point, the view that a sum is for, or the number of a mean."""


def split(header: struct.Struct, payload: bytes) -> tuple[tuple[Any, ...], bytes]:
    if len(payload) < header.size:
        raise BadFrameError("it sent a damaged frame, which is too short")
    return header.unpack_from(payload), payload[header.size :]


def tensors_like(template: Tensors, data: bytes) -> Tensors:
    """With the template's names, shapes and types. A point, which is called `x`, must also be finite."""
    try:
        tensors = unpack(data)
    except (RunError, KeyError, ValueError):
        raise BadFrameError("it sent damaged tensors") from None
    ours, theirs = ({name: (t.shape, t.dtype) for name, t in each.items()} for each in (template, tensors))
    if ours != theirs:
        raise BadFrameError("it sent the tensors of another model")
    if "x" in tensors and not tensors["x"].isfinite().all():
        raise BadFrameError("it sent a point that is not finite")
    return tensors


def printable(text: str) -> str:
    """A peer's words, fit for a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:300])
