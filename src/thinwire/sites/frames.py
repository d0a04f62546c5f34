"""Frames, cut into chunks. A chunk is one gRPC message, and any chunk is a sign of life."""

import struct
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from thinwire.transport import spool
from thinwire.transport.base import PROTOCOL

CHUNK = 2**14
"""The most payload in a chunk. It crosses a link of 100 kbit/s in 1.3 seconds."""
HEADER = struct.Struct("<BBQ")
"""The protocol, the kind, and the frame's bytes from this chunk on. Every version must begin with the protocol."""
LONGEST_NOTE = 2**20
LONGEST_FACTS = 2**26


class Kind(IntEnum):
    HELLO = 1
    ACCEPT = 2
    BEAT = 3
    BYE = 4
    FACTS = 5
    ASK_WEIGHTS = 6
    WEIGHTS = 7
    STATUS = 8
    ASK_POINT = 9
    POINT = 10
    ROUND = 11
    POST = 12
    WAITING = 13
    SUM = 14
    MEAN = 15
    UNEVEN = 16
    STOPPED = 17
    POOL_WAITING = 18
    POOL_SUM = 19
    POOL_TOTAL = 20
    WHEREABOUTS = 21
    RECORD = 22
    RELAYED = 23
    ANNOUNCEMENT = 24
    INVENTORY = 25
    SEAL = 26


Limits = dict[Kind, int]
Payload = Any
"""A frame's bytes. Those of one that holds a model may be spooled, and are then a `memoryview`."""
WITH_MODEL = (Kind.WEIGHTS, Kind.POINT, Kind.SUM, Kind.MEAN)


class BadFrameError(ValueError):
    """It costs the sender its link."""


def frame_limits(values: int = 0, matrix: int = 0) -> Limits:
    """Return the longest frame of each kind, for a model with this many `values`.

    A sparse entry takes up to 16 bytes.
    """
    limits = dict.fromkeys(Kind, LONGEST_NOTE)
    for kind in (Kind.FACTS, Kind.RECORD, Kind.POOL_SUM, Kind.POOL_TOTAL, Kind.INVENTORY):
        limits[kind] = LONGEST_FACTS
    for kind in (Kind.WEIGHTS, Kind.POINT, Kind.ROUND, Kind.RELAYED, Kind.POST, Kind.SUM, Kind.MEAN):
        limits[kind] += 16 * values
    limits[Kind.POST] += matrix
    return limits


def chunks(kind: Kind, payload: Payload) -> Iterator[bytes]:
    for start in range(0, max(1, len(payload)), CHUNK):
        yield HEADER.pack(PROTOCOL, kind, len(payload) - start) + payload[start : start + CHUNK]


class Decoder:
    """Puts one connection's chunks together into frames. A frame that is too long is refused at its first chunk."""

    def __init__(self, limits: Mapping[Kind, int]) -> None:
        self._limits = limits
        self._parts: list[bytes] = []
        self._spooled: memoryview | None = None
        self._expected: tuple[int, int] | None = None

    def feed(self, chunk: bytes) -> tuple[Kind, Payload] | None:
        if chunk and chunk[0] != PROTOCOL:
            raise BadFrameError(
                f"it speaks another protocol version, {chunk[0]}, and this site speaks {PROTOCOL}. Install the same "
                "thinwire at both"
            )
        if len(chunk) < HEADER.size:
            raise BadFrameError("it sent a damaged frame, with no header")
        _, number, left = HEADER.unpack_from(chunk)
        if number not in self._limits:
            raise BadFrameError(f"it sent a damaged frame, of the unknown kind {number}")
        kind = Kind(number)
        part = chunk[HEADER.size :]
        if left > (limit := self._limits[kind]):
            raise BadFrameError(f"it sent an oversized frame: {left:,} bytes, where the settings allow {limit:,}")
        if len(part) != min(left, CHUNK) or self._expected not in (None, (kind, left)):
            raise BadFrameError("it sent a damaged frame, whose chunks do not add up")
        if not self._expected and kind in WITH_MODEL and left >= spool.LARGE:
            self._spooled = spool.empty_bytes(left).numpy().data
        if self._spooled is None:
            self._parts.append(part)
        else:
            start = len(self._spooled) - left
            self._spooled[start : start + len(part)] = part
        if left > CHUNK:
            self._expected = kind, left - CHUNK
            return None
        payload = self._spooled or b"".join(self._parts)
        self._parts = []
        self._spooled = None
        self._expected = None
        return kind, payload
