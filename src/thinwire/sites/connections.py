"""Opens, watches and closes the connections to one neighbour, as a state machine with no I/O and no clock.

Each input appends to `actions`, which the caller carries out in order. A connection goes through these phases, and is
gone from any of them on a BYE, at its end, or after `patience` seconds of silence:

    GREETING --ACCEPT--> OPEN --BYE sent--> LEAVING
       |  ^
       v  |
      WAITING

**Opening.** Both ends may dial, so several connections may be greeting, but at most one is open. The end whose name
sorts first *leads*: it says HELLO, the other answers with its own, and the leader picks the connection with ACCEPT.

**One process is one site.** A HELLO may come from another process than the one whose link is open. Either the neighbour
has restarted and the link is dead, or it has been started twice. So the newcomer waits, and gets neither our HELLO nor
our ACCEPT, while we ask on the open link whether anybody is there. An answer refuses the newcomer. Silence lets it in.

**Leaving.** The end that says BYE waits for the other to hang up, which shows that all its frames have arrived. Each
heartbeat is a receipt: it counts the chunks that its sender has heard. So we wait for as long as a slow link delivers,
and no longer.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from thinwire.differences import differences, short
from thinwire.sites.frames import BadFrameError, Decoder, Kind, Limits
from thinwire.sites.messages import Hello, printable

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 2.0
"""The seconds between two dials double, from the first pause to the longest."""
BEATS = 4
"""The heartbeats that we send in the time of the neighbour's patience."""
ROLL_CALL = 3.0
"""The seconds for which an open link may be silent once another process has claimed its name."""
REPORT_EVERY = 0.5
"""The seconds between two reports that a long frame is still arriving."""
LONGEST_TICK = 0.5
"""If more seconds pass between two ticks, then this process was held up."""

ASK = b"?"
ANSWER = b"!"
"""What a heartbeat holds in a roll call, in place of a receipt."""
OTHER_SETTINGS = "it has other settings"
NAME_TAKEN = "another process runs as your site"
CALLED_AGAIN = "it called again, so it has restarted or had lost the link"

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


class NameTaken(NamedTuple):
    """The neighbour refused us, as it has a link to another process that runs as this site."""

    neighbour: str


class FileChanged(NamedTuple):
    """The sites file says something else of this site, which need not be a neighbour."""

    neighbour: str
    change: str


class Contact(NamedTuple):
    """Who is at the other end of a connection."""

    fingerprint: str = ""
    address: str = ""


Event = Opened | Received | Closed | Tried | NameTaken | FileChanged
Action = Dial | Send | HangUp | Event


class Phase(Enum):
    GREETING = auto()
    WAITING = auto()
    OPEN = auto()
    LEAVING = auto()


@dataclass
class Call:
    """The state of one connection."""

    decoder: Decoder | None
    """None once the neighbour has sent something that cannot be read."""
    is_ours: bool
    """Whether we dialled."""
    expires: float
    """When it ends, unless something arrives."""
    phase: Phase = Phase.GREETING
    hello: Hello | None = None
    """The neighbour's, once it has come."""
    is_asked: bool = False
    """Whether a roll call waits for its answer."""

    sent_at: float = 0.0
    beat_at: float = 0.0
    reported_at: float = 0.0

    chunks_heard: int = 0
    owes_receipt: bool = False
    """Whether data has come since we last sent anything."""
    last_receipt: bytes | None = None
    stalls: int = 0
    """How many receipts in a row have shown that nothing more of ours has arrived."""


class Connections:
    """Holds all connections to one neighbour. The public methods are its inputs, and each takes the time."""

    def __init__(self, site: str, neighbour: str, hello: Hello, limits: Limits, actions: list[Action]) -> None:
        self.neighbour = neighbour
        self.can_dial = False
        self.calls: dict[Connection, Call] = {}
        self._leads = site < neighbour
        self._hello = hello
        self._limits = limits
        self._actions = actions
        self._open: Connection = None
        self._opened_at = 0.0
        self._links_lost = 0
        self._is_name_taken = False
        self._dial_at = 0.0
        self._pause = FIRST_PAUSE
        self._ticked_at: float | None = None

    def tick(self, now: float) -> None:
        """Do what is due: end silent connections, send a heartbeat, and dial. Call it several times a second."""
        self._allow_for_own_stall(now)
        for connection, call in list(self.calls.items()):
            if now >= call.expires:
                self.ended(connection, self._silence(call), now)
            elif call.phase is Phase.WAITING:
                self._admit(connection, call, now)
            elif call.phase is Phase.OPEN and _is_beat_due(call, now):
                call.beat_at = now
                self.send(connection, Kind.BEAT, b"%d" % call.chunks_heard, now)
        is_busy = any(call.is_ours or call.phase is Phase.OPEN for call in self.calls.values())
        if self.can_dial and not is_busy and not self._is_name_taken and now >= self._dial_at:
            self._actions.append(Dial(self.neighbour))

    def connected(self, connection: Connection, is_ours: bool, now: float) -> None:
        """Take a new connection: we have begun to dial, or the neighbour has called and shown its certificate."""
        self.calls[connection] = Call(Decoder(self._limits), is_ours, expires=now + self._hello.patience)
        if self._leads:
            self._say_hello(connection)

    def received(self, connection: Connection, chunk: bytes, now: float) -> None:
        """Take a chunk. Any chunk is a sign of life, and a bad one costs the neighbour this connection."""
        call = self.calls.get(connection)
        if call is None or call.decoder is None:
            return
        call.expires = now + self._patience(call)
        call.chunks_heard += 1
        try:
            if frame := call.decoder.feed(chunk):
                self._take(connection, call, *frame, now)
            elif call.phase is Phase.OPEN:
                self._note_progress(call, now)
        except BadFrameError as error:
            self.leave(connection, str(error), now)
            call.decoder = None
            call.expires = now + LONGEST_PAUSE

    def send(self, connection: Connection, kind: Kind, payload: bytes, now: float) -> None:
        """Send a frame, if this connection is still the open one."""
        if connection is self._open:
            call = self.calls[connection]
            call.sent_at = now
            call.owes_receipt = False
            self._actions.append(Send(connection, kind, payload))

    def leave(self, connection: Connection, cause: str, now: float) -> None:
        """Close a connection from this end, after what has been sent."""
        call = self.calls.get(connection)
        if call and call.phase is not Phase.LEAVING:
            self._report_end(connection, cause, now)
            call.phase = Phase.LEAVING
            self._actions.append(Send(connection, Kind.BYE, cause.encode()))

    def part(self, cause: str, now: float) -> None:
        """Close every connection from this end, and stop dialling. `calls` is empty once that is done."""
        self.can_dial = False
        for connection, call in list(self.calls.items()):
            if call.hello:
                self.leave(connection, cause, now)
            else:
                self.ended(connection, "", now)

    def ended(self, connection: Connection, cause: str, now: float) -> None:
        """Forget a connection at once."""
        if connection not in self.calls:
            return
        self._report_end(connection, cause, now)
        self._actions.append(HangUp(connection))
        call = self.calls.pop(connection)
        if call.is_ours:
            self._dial_at = now + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE)

    # Frames

    def _take(self, connection: Connection, call: Call, kind: Kind, payload: bytes, now: float) -> None:
        if kind is Kind.BYE:
            self._hear_bye(connection, printable(payload.decode(errors="replace")), now)
        elif call.phase is Phase.LEAVING:
            if kind is Kind.BEAT:
                self._hear_receipt(connection, call, payload, now)
        elif call.phase is Phase.OPEN and kind > Kind.BYE:
            call.owes_receipt = True
            self._actions.append(Received(self.neighbour, kind, payload))
        elif call.phase is Phase.OPEN and kind is Kind.BEAT:
            self._hear_roll_call(connection, call, payload, now)
        elif kind is Kind.HELLO and not call.hello:
            self._hear_hello(connection, call, Hello.decode(payload), now)
        elif kind is Kind.ACCEPT and call.phase is Phase.GREETING and call.hello and not self._leads:
            self._hear_accept(connection, call, now)
        else:
            raise BadFrameError(f"it sent a {kind.name} frame out of turn")

    def _note_progress(self, call: Call, now: float) -> None:
        call.owes_receipt = True
        if now - call.reported_at > REPORT_EVERY:
            call.reported_at = now
            self._actions.append(Received(self.neighbour, None))

    # Opening

    def _say_hello(self, connection: Connection) -> None:
        hello = self._hello.model_copy(update={"links_lost": self._links_lost})
        self._actions.append(Send(connection, Kind.HELLO, hello.encode()))

    def _hear_hello(self, connection: Connection, call: Call, theirs: Hello, now: float) -> None:
        """Admit the neighbour, unless the settings differ or an end only probes. Neither disturbs an open link."""
        call.hello = theirs
        difference = _other_settings(self._hello.settings, theirs.settings)
        is_probe = self._hello.is_probe or theirs.is_probe
        if not is_probe and not difference:
            self._admit(connection, call, now)
            return
        if not self._leads:
            self._say_hello(connection)
        if self._hello.is_probe:
            self._actions.append(Tried(self.neighbour, difference))
        self.leave(connection, "" if is_probe else difference, now)

    def _admit(self, connection: Connection, call: Call, now: float) -> None:
        """Take our next step towards opening this connection, or let it wait for a roll call."""
        if self._is_rival(call):
            call.phase = Phase.WAITING
            self._call_roll(now)
            return
        call.phase = Phase.GREETING
        if not self._leads:
            self._say_hello(connection)
        elif self._is_surplus(call):
            self.leave(connection, "", now)
        else:
            self._actions.append(Send(connection, Kind.ACCEPT))
            self._adopt(connection, call, now)

    def _hear_accept(self, connection: Connection, call: Call, now: float) -> None:
        if self._is_rival(call):  # two processes greeted us at once. This one calls again, and then waits
            self.leave(connection, "", now)
        else:
            self._adopt(connection, call, now)

    def _adopt(self, connection: Connection, call: Call, now: float) -> None:
        if self._open is not None:
            self.ended(self._open, CALLED_AGAIN, now)
        self._open = connection
        self._opened_at = now
        call.phase = Phase.OPEN
        call.sent_at = now
        call.beat_at = now
        self._actions.append(Opened(self.neighbour, connection))

    def _holder(self) -> Hello | None:
        """Return the HELLO of the process whose link is open, if one is."""
        return None if self._open is None else self.calls[self._open].hello

    def _is_rival(self, call: Call) -> bool:
        """Whether this call comes from another process than the open link does."""
        holder = self._holder()
        return bool(holder and call.hello and call.hello.attempt != holder.attempt)

    def _is_surplus(self, call: Call) -> bool:
        """Whether the neighbour still has the open link, so that this call is only from dialling at both ends."""
        holder = self._holder()
        return bool(holder and call.hello and call.hello.links_lost <= holder.links_lost)

    # The roll call

    def _call_roll(self, now: float) -> None:
        call = self.calls[self._open]
        if not call.is_asked:
            call.is_asked = True
            call.expires = min(call.expires, now + ROLL_CALL)
            self.send(self._open, Kind.BEAT, ASK, now)

    def _hear_roll_call(self, connection: Connection, call: Call, payload: bytes, now: float) -> None:
        """Answer a roll call, or end ours. Other data is no answer, as it may be from before the process died."""
        if payload == ASK:
            self.send(connection, Kind.BEAT, ANSWER, now)
        elif payload == ANSWER:
            call.is_asked = False
            call.expires = now + self._hello.patience
            for other, rival in self.calls.items():
                if rival.phase is Phase.WAITING and self._is_rival(rival):
                    self.leave(other, NAME_TAKEN, now)

    # Silence

    def _patience(self, call: Call) -> float:
        if call.is_asked and call.phase is Phase.OPEN:
            return min(self._hello.patience, ROLL_CALL)
        return self._hello.patience

    def _silence(self, call: Call) -> str:
        """Return the cause to give for a connection that has expired."""
        if call.is_asked:
            return CALLED_AGAIN
        what = "nothing arrived" if call.hello else "nobody answered"
        return f"{what} for {self._hello.patience:g} seconds"

    def _allow_for_own_stall(self, now: float) -> None:
        """Leave out of each silence the time in which this process did not run, and so could hear nothing."""
        stall = 0.0 if self._ticked_at is None else now - self._ticked_at - LONGEST_TICK
        self._ticked_at = now
        if stall > 0:
            for call in self.calls.values():
                call.expires = min(call.expires + stall, now + self._patience(call))

    # Closing

    def _hear_bye(self, connection: Connection, words: str, now: float) -> None:
        if words == NAME_TAKEN:
            self._is_name_taken = True
            self._actions.append(NameTaken(self.neighbour))
            self.ended(connection, "", now)
        else:
            self.ended(connection, f'it hung up, saying "{words}"' if words else "", now)

    def _hear_receipt(self, connection: Connection, call: Call, receipt: bytes, now: float) -> None:
        """Stop waiting for a neighbour that is alive, but to which nothing has got through for our whole patience."""
        call.stalls = call.stalls + 1 if receipt == call.last_receipt else 0
        call.last_receipt = receipt
        if call.stalls >= BEATS:
            self.ended(connection, "", now)

    def _report_end(self, connection: Connection, cause: str, now: float) -> None:
        """Report that the link has closed, or that an attempt has failed while there is no link."""
        if connection is self._open:
            self._open = None
            self._links_lost += 1
            self._actions.append(Closed(self.neighbour, cause or "it hung up"))
            if now - self._opened_at > LONGEST_PAUSE:
                self._pause = FIRST_PAUSE
        elif cause and self._open is None and self.calls[connection].phase is Phase.GREETING:
            self._actions.append(Tried(self.neighbour, cause))


def _is_beat_due(call: Call, now: float) -> bool:
    """Whether to send a heartbeat on an open link.

    They come at the pace that the neighbour's patience needs, and faster while we only listen. Its roll call may be
    queued behind the data that we are hearing, and it must not take us for dead meanwhile.
    """
    assert call.hello
    if now - call.beat_at >= call.hello.patience / BEATS:
        return True
    return call.owes_receipt and now - call.sent_at >= ROLL_CALL / 3


def _other_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Words for the first setting that differs, or "" if none does."""
    difference = next(iter(differences(ours, theirs)), None)
    if difference is None:
        return ""
    key, here, there = difference
    return printable(f"{OTHER_SETTINGS}: {key} is {short(there)} there and {short(here)} here")
