"""The life of the link to one neighbour, as a state machine with no I/O and no clock.

    GREETING --ACCEPT--> OPEN --BYE sent--> LEAVING        from any: gone, on a BYE, an end, or silence

Both ends may dial, so several connections may be greeting, but at most one is open. The end whose name sorts first
*leads*: it picks that one. Each input appends to `actions`, which the caller carries out in order.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from thinwire.differences import differences, short
from thinwire.sites.frames import BadFrameError, Decoder, Kind, Limits
from thinwire.sites.messages import Hello, printable

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0
BEATS = 4
"""In the time of the neighbour's patience, on a link that is idle."""
OTHER_SETTINGS = "it has other settings"

Connection = Any


class Dial(NamedTuple):
    neighbour: str


class Send(NamedTuple):
    connection: Connection
    kind: Kind
    payload: bytes = b""


class HangUp(NamedTuple):
    connection: Connection


class Opened(NamedTuple):
    neighbour: str
    connection: Connection


class Received(NamedTuple):
    neighbour: str
    kind: Kind | None
    """None while a long frame is still arriving."""
    payload: bytes = b""


class Closed(NamedTuple):
    neighbour: str
    cause: str


class Tried(NamedTuple):
    """An attempt ended with no link. A probe that succeeded has no cause."""

    neighbour: str
    cause: str


Event = Opened | Received | Closed | Tried
Action = Dial | Send | HangUp | Event


class Phase(Enum):
    GREETING = auto()
    OPEN = auto()
    LEAVING = auto()
    """We wait for the neighbour to hang up, which shows that all our frames have arrived."""


@dataclass
class Call:
    decoder: Decoder | None
    is_ours: bool
    expires: float
    sent_at: float
    phase: Phase = Phase.GREETING
    hello: Hello | None = None
    reported_at: float = 0.0


class LinkLife:
    def __init__(self, site: str, neighbour: str, hello: Hello, limits: Limits, actions: list[Action]) -> None:
        self.neighbour, self.can_dial, self.calls = neighbour, False, dict[Connection, Call]()
        self._leads, self._hello, self._limits, self._actions = site < neighbour, hello, limits, actions
        self._open: Connection = None
        self._links_lost, self._opened_at, self._dial_at, self._pause = 0, 0.0, 0.0, FIRST_PAUSE

    def tick(self, now: float) -> None:
        for connection, call in list(self.calls.items()):
            if now >= call.expires:
                silence = "nothing arrived" if call.hello else "nobody answered"
                self.ended(connection, f"{silence} for {self._hello.patience:g} seconds", now)
            elif call.phase is Phase.OPEN and call.hello and now - call.sent_at >= call.hello.patience / BEATS:
                self.send(connection, Kind.BEAT, b"", now)
        is_busy = any(call.is_ours or call.phase is Phase.OPEN for call in self.calls.values())
        if self.can_dial and not is_busy and now >= self._dial_at:
            self._actions.append(Dial(self.neighbour))

    def connected(self, connection: Connection, is_ours: bool, now: float) -> None:
        """We have begun to dial, or the neighbour has called and shown its certificate."""
        self.calls[connection] = Call(Decoder(self._limits), is_ours, now + self._hello.patience, now)
        hello = self._hello.model_copy(update={"attempt": f"{self._hello.attempt}/{self._links_lost}"})
        self._actions.append(Send(connection, Kind.HELLO, hello.encode()))

    def received(self, connection: Connection, chunk: bytes, now: float) -> None:
        call = self.calls.get(connection)
        if call is None or call.decoder is None:
            return
        call.expires = now + self._hello.patience
        try:
            if frame := call.decoder.feed(chunk):
                self._take(connection, call, *frame, now)
            elif call.phase is Phase.OPEN and now - call.reported_at > LONGEST_PAUSE / 4:
                call.reported_at = now
                self._actions.append(Received(self.neighbour, None))
        except BadFrameError as error:
            self.leave(connection, str(error), now)
            call.decoder, call.expires = None, now + LONGEST_PAUSE

    def send(self, connection: Connection, kind: Kind, payload: bytes, now: float) -> None:
        if connection is self._open:
            self.calls[connection].sent_at = now
            self._actions.append(Send(connection, kind, payload))

    def leave(self, connection: Connection, cause: str, now: float) -> None:
        """Close from this end, after what has been sent."""
        if (call := self.calls.get(connection)) and call.phase is not Phase.LEAVING:
            self._report(connection, cause, now)
            call.phase = Phase.LEAVING
            self._actions.append(Send(connection, Kind.BYE, cause.encode()))

    def ended(self, connection: Connection, cause: str, now: float) -> None:
        if connection in self.calls:
            self._report(connection, cause, now)
            self._actions.append(HangUp(connection))
            if self.calls.pop(connection).is_ours:
                self._dial_at, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE)

    def _take(self, connection: Connection, call: Call, kind: Kind, payload: bytes, now: float) -> None:
        if kind is Kind.BYE:
            said = printable(payload.decode(errors="replace"))
            self.ended(connection, said and f'it hung up, saying "{said}"', now)
        elif call.phase is Phase.OPEN and kind > Kind.BYE:
            self._actions.append(Received(self.neighbour, kind, payload))
        elif call.phase is Phase.LEAVING or (call.phase is Phase.OPEN and kind is Kind.BEAT):
            pass
        elif kind is Kind.HELLO and not call.hello:
            call.hello = Hello.decode(payload)
            self._greet(connection, call.hello, now)
        elif kind is Kind.ACCEPT and call.phase is Phase.GREETING and call.hello and not self._leads:
            self._adopt(connection, now)
        else:
            raise BadFrameError(f"it sent a {kind.name} frame out of turn")

    def _greet(self, connection: Connection, theirs: Hello, now: float) -> None:
        other = _other_settings(self._hello.settings, theirs.settings)
        current = self.calls[self._open].hello if self._open is not None else None
        if self._hello.is_probe:
            self._actions.append(Tried(self.neighbour, other))
        if self._hello.is_probe or theirs.is_probe:  # which must not disturb a link that is open
            self.leave(connection, "", now)
        elif other:
            self.leave(connection, other, now)
        elif self._leads and current and current.attempt == theirs.attempt:  # both dialled at once
            self.leave(connection, "", now)
        elif self._leads:
            self._actions.append(Send(connection, Kind.ACCEPT))
            self._adopt(connection, now)

    def _adopt(self, connection: Connection, now: float) -> None:
        if self._open is not None:
            self.ended(self._open, "it called again, so it has restarted or had lost the link", now)
        self._open, self._opened_at, self.calls[connection].phase = connection, now, Phase.OPEN
        self._actions.append(Opened(self.neighbour, connection))

    def _report(self, connection: Connection, cause: str, now: float) -> None:
        if connection is self._open:
            self._open, self._links_lost = None, self._links_lost + 1
            self._actions.append(Closed(self.neighbour, cause or "it hung up"))
            if now - self._opened_at > LONGEST_PAUSE:
                self._pause = FIRST_PAUSE
        elif cause and self._open is None and self.calls[connection].phase is Phase.GREETING:
            self._actions.append(Tried(self.neighbour, cause))


def _other_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    for key, here, there in differences(ours, theirs):
        return printable(f"{OTHER_SETTINGS}: {key} is {short(there)} there and {short(here)} here")
    return ""
