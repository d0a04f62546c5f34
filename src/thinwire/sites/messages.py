"""What frames hold: checked JSON, fixed headers and raw values. Nothing is unpickled."""

import json
import math
import secrets
import struct
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from thinwire.errors import RunError
from thinwire.exchange.soundness import Extremes, Reading
from thinwire.sites.frames import BadFrameError, Payload
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors, raw_bytes, unpack

Number = Annotated[int, Field(ge=0, lt=2**31)]
Step = Annotated[int, Field(ge=0, lt=2**48)]
Position = tuple[int, int]
"""The last `send` that a site has come to: its step, and its place among that step's messages."""
Turn = tuple[Step, Step, Step]
"""Names a pool by where it is called for, so later pools have later turns.

In a user's loop that is the step, the means since that step, and the pools since the last of those. In a job it is the
run's number and the pool's.
"""
MOST_ARRIVALS = 16
N = TypeVar("N", bound="Note")
P = TypeVar("P", bytes, memoryview)


class Note(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, ser_json_inf_nan="constants", defer_build=True)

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


class AskWeights(Note):
    """Asks for these of the tensors that all sites start from."""

    names: list[str]


class Offer(Note):
    """An offer to open a link. It opens once both ends have made one."""

    to_generation: Number
    """The receiver's `Status.generation` that this answers."""
    copies: str | None
    """A checksum of the public copies that the sender holds for the link. If both have the same, they keep them."""


class Status(Note):
    """Where the sender stands. It tells each neighbour whenever that changes, and at least as often as they need."""

    run: str
    """A digest of the agreed facts."""
    process: str
    """Changes when the sender restarts."""
    agent: Number
    timeout: float = Field(gt=0)
    step: Step
    position: tuple[Step, Number]
    arrivals: tuple[Step, ...] = Field(max_length=MOST_ARRIVALS)
    """The last steps to which it, or those whom it has followed, came without training up to them."""
    has_point: bool
    """Whether it has a sound point to train from, and to give."""
    is_broken: bool
    heaviest: float = Field(ge=0, lt=2**62)
    """The largest weight of a site's loss that it has heard of. A site that joins may raise that."""

    generation: Number
    """Goes up whenever the sender closes the link, which also voids all offers and requests made so far."""
    closed_because: str
    offer: Offer | None
    accuses: bool
    """The receiver's round was unsound, and it must take the sender's point."""
    stays_apart: bool
    """The sender has done so too often, and gives this link up."""

    means: Number
    """How many means are over, which is also the number of the next one."""
    mean_step: Step | None
    """The step of the last one."""
    holds_mean: bool
    """Whether the sender can still hand on the last one's result."""
    is_averaging: bool


class AskPoint(Note):
    generation: Number
    parts: Number
    """How many of the model's parts the sender knows of so far."""


class MessageName(NamedTuple):
    """Tells a relayed message from all others."""

    sender: int
    """Stands for a site, for as long as its process keeps one point."""
    step: int
    place: int

    @property
    def position(self) -> Position:
        return self.step, self.place


class Seal(Note):
    """Sums up the relayed messages, up to a step, that are in a point. No more of those will enter it."""

    step: Step
    digest: int
    count: int


class RelayRecord(Note):
    """All relayed messages that are in a point."""

    seal: Seal
    applied: list[MessageName]
    """Those after the seal."""


class Inventory(Note):
    """The relayed messages that the sender can give, or asks for."""

    has: list[MessageName] = Field(default_factory=list)
    wants: list[MessageName] = Field(default_factory=list)


class PointFacts(Note):
    """Comes before a model's tensors, and says how far they are trained."""

    site: str
    step: Step
    trained: Step
    """How many of those steps the point has had. The rest were skipped."""
    extremes: Extremes
    reading: Reading
    messages: int = 0
    """How many relayed messages are in it."""
    record: RelayRecord | None = None
    """Comes with a relayed point that is given to a neighbour."""


class Claim(Note):
    """What the other sites need to know of a site's share in a mean."""

    point: PointFacts
    lengths: dict[str, float]
    """The length of each buffer, and of each frozen tensor that has changed."""
    checksums: list[int] | None = None
    """Of the weights, if those are a shared point. If all sites have the same, no weights need travel."""


class Presence(Note):
    """Tells all sites who one site's neighbours are. It does so again, in a new version, whenever its note changes."""

    process: str
    version: Number
    neighbours: list[str]
    """Their processes."""


class Announcement(Presence):
    """A site relays messages on its links to these neighbours, and sends its own."""

    sender: int
    """As in the names of its messages."""
    came_to: Step
    """The last step to which it came without training. It sends no message up to that one."""
    awaited_mean: Number | None
    """The number of the mean that it waits for, if it does. It sends no message until that is over."""


class Waiting(Presence):
    """A site waits for the mean with this number."""

    mean: Number
    claim: Claim | None
    """None if it only passes the others' shares on."""

    @property
    def key(self) -> "NoteKey":
        return NoteKey(self.mean, self.process, self.version)


class NoteKey(NamedTuple):
    mean: int
    process: str
    version: int


class Sum(Note):
    """Comes before the mean of one branch of the tree."""

    view: Number
    weights: dict[str, Annotated[float, Field(gt=0, lt=2**62)]]
    """For each tensor, the sum of the weights of the sites in it."""


class Mean(Note):
    """Comes before the mean of all."""

    number: Number
    sites: list[str]
    bad_statistics: list[str]
    """The sites among those of which some statistics were left out."""
    point: PointFacts
    holders: list[str] = Field(default_factory=list)
    """The processes whose own weights are the mean's. They are sent only the statistics."""


class Uneven(Note):
    """The mean with this number is called off, as one site has trained on long after another came to it."""

    mean: Number
    early_site: str
    early_step: Step
    late_site: str
    late_step: Step


class Stopped(Note):
    """A site has given up, because its model broke again and again."""

    site: str
    process: str
    step: Step
    cause: str


class PoolWaiting(Presence):
    """A site waits for the pool at this turn."""

    turn: Turn
    has_share: bool
    """False if it only passes the others' shares on."""


class PoolSum(Note):
    """Comes before the sums of one branch of a pool's tree, or of all of it."""

    turn: Turn
    tree: Number
    sites: list[str]
    clashes: list[str]


class Whereabouts(Note):
    """Where in a job the sender is."""

    process: str
    timeout: float = Field(gt=0)
    run: Number
    cause: str = ""
    """Why it has left that run, once it has."""
    has_model: bool = False
    """Whether it has that run's final model."""


class Record(Note):
    """Something that all sites of a job must come to know."""

    priority: Number
    text: str
    """Its value, as JSON."""

    def replaces(self, other: "Record | None") -> bool:
        return other is None or (self.priority, self.text) > (other.priority, other.text)

    @field_validator("text")
    @classmethod
    def _is_json(cls, text: str) -> str:
        try:
            json.loads(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return text


class KeyedRecord(Note):
    key: str
    record: Record


class RoundHeader(NamedTuple):
    stream: int
    number: int
    """Counted on this link from 1. Number 0 is the whole row that a new link's copies start from."""
    position: Position
    step: int
    """The method's own step and the message's `purpose`, which fix the compressor's draws."""
    purpose: int
    degree: int
    rate: float
    last_factor: float
    """The γ of the sender's last `pull`, or -1."""
    reading: Reading

    def encode(self) -> bytes:
        return ROUND.pack(self.stream, self.number, *self.position, *self[3:-1], *self.reading)

    @classmethod
    def decode(cls, payload: bytes) -> tuple[Self, bytes]:
        """The header, and the message that follows it."""
        (stream, number, site_step, place, *rest), body = split(ROUND, payload)
        step, purpose, degree, rate, last_factor, *reading = rest
        header = cls(stream, number, (site_step, place), step, purpose, degree, rate, last_factor, Reading(*reading))
        return header, body


class RelayHeader(NamedTuple):
    """Comes before a relayed message, and stays as its first sender wrote it."""

    name: MessageName
    stream: int
    agent: int
    method_step: int
    """It is the site's step, unless the site has several optimizers. With `agent` and `purpose` it fixes the draws."""
    purpose: int
    rate: float
    reading: Reading

    def encode(self) -> bytes:
        return RELAYED.pack(
            *self.name, self.stream, self.agent, self.method_step, self.purpose, self.rate, *self.reading
        )

    @classmethod
    def decode(cls, payload: bytes) -> tuple[Self, bytes]:
        """Return the header, and the message that follows it."""
        (sender, site_step, place, stream, agent, step, purpose, rate, *reading), body = split(RELAYED, payload)
        return cls(MessageName(sender, site_step, place), stream, agent, step, purpose, rate, Reading(*reading)), body


ROUND = struct.Struct("<IIIIIIHdd4d")
RELAYED = struct.Struct("<QIIIHIId4d")
POST = struct.Struct("<IQ")
"""The stream and the round of a `Label`."""
NOTE_LENGTHS = struct.Struct("<II")
"""Of a note, and of the `Contents` after it."""


class Form(NamedTuple):
    dtype: Literal[
        "bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64",
        "float8_e4m3fn", "float8_e5m2", "complex64", "complex128",
    ]  # fmt: skip
    shape: list[Number]


class Contents(Note):
    """Says which tensors follow, each as its raw values. So they need not all be in memory to be sent or read."""

    forms: dict[str, Form]


def with_tensors(note: Note, tensors: Tensors) -> Payload:
    forms = {name: (str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for name, tensor in tensors.items()}
    texts = [note.encode(), json.dumps({"forms": forms}).encode()]
    return spool.joined([NOTE_LENGTHS.pack(*map(len, texts)), *texts, *map(raw_bytes, tensors.values())])


def note_and_tensors(kind: type[N], payload: Payload) -> tuple[N, Tensors]:
    """Read what `with_tensors` has written. The tensors are spooled."""
    lengths, rest = split(NOTE_LENGTHS, payload)
    note_end, start = accumulate(lengths)
    note = kind.decode(bytes(rest[:note_end]))
    forms = Contents.decode(bytes(rest[note_end:start])).forms
    sizes = [math.prod(form.shape) * getattr(torch, form.dtype).itemsize for form in forms.values()]
    has_absurd_shape = any(math.prod(filter(None, form.shape)) >= 2**62 for form in forms.values())
    if has_absurd_shape or start + sum(sizes) != len(rest):
        raise BadFrameError("it sent damaged tensors")
    tensors = {}
    for (name, form), size in zip(forms.items(), sizes, strict=True):
        values = spool.empty_bytes(size)
        values.numpy().data[:] = rest[start : start + size]
        tensors[name] = values.view(getattr(torch, form.dtype)).view(form.shape)
        start += size
    return note, tensors


def split(header: struct.Struct, payload: P) -> tuple[tuple[Any, ...], P]:
    if len(payload) < header.size:
        raise BadFrameError("it sent a damaged frame, which is too short")
    return header.unpack_from(payload), payload[header.size :]


def tensors_like(template: Tensors, data: bytes) -> Tensors:
    """Read packed tensors that must have the template's names, shapes and types."""
    try:
        tensors = unpack(data)
    except (RunError, KeyError, ValueError):
        raise BadFrameError("it sent damaged tensors") from None
    require_like(template, tensors)
    return tensors


def require_like(template: Tensors, tensors: Tensors) -> None:
    ours, theirs = ({name: (t.shape, t.dtype) for name, t in each.items()} for each in (template, tensors))
    if ours != theirs:
        raise BadFrameError("it sent the tensors of another model")


def printable(text: str) -> str:
    """Return a peer's words, fit for a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:500])
