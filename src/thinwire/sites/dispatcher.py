"""Hands each frame that has come to its handler, on the training thread. **A site waits here, and nowhere else.**

Frames arrive in the background at any time, but take effect only in `listen`, so no handler needs a lock.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from thinwire.errors import InputError, RunError
from thinwire.sites.connections import (
    Closed,
    Connection,
    Contact,
    Event,
    FileChanged,
    NameTaken,
    Opened,
    Received,
    Tried,
)
from thinwire.sites.frames import BadFrameError, Kind, Limits

NAP = 0.2
"""The longest that `listen` waits, so that its caller can look at the clock and at signals."""


class Endpoint(Protocol):
    """Gives a site its frames and its clock. It is a `GrpcEndpoint`, or in tests a made-up network.

    For one of a job's runs, the `Agenda` stands between that and the run.
    """

    @property
    def sites(self) -> Collection[str]: ...
    @property
    def neighbours(self) -> Collection[str]: ...
    @property
    def now(self) -> Callable[[], float]: ...
    def contact(self, neighbour: str, connection: Connection = None) -> Contact: ...
    def poll(self, seconds: float) -> Event | None: ...
    def send(self, neighbour: str, connection: Connection, kind: Kind, payload: bytes) -> None: ...
    def leave(self, neighbour: str, connection: Connection, cause: str) -> None: ...
    def close(self, cause: str) -> None: ...


@dataclass(eq=False)
class Peer:
    """A neighbour, for as long as one connection lasts."""

    name: str
    connection: Connection
    heard_at: float
    """When anything but a heartbeat last came."""
    cause: str = ""
    """Why the connection has closed, once it has."""


class Dispatcher:
    """Knows which neighbours are connected, and calls back whoever has registered for their frames and faults."""

    def __init__(self, endpoint: Endpoint, limits: Limits) -> None:
        self.endpoint = endpoint
        self.limits = limits
        self.now = endpoint.now
        self.connected: dict[str, Peer] = {}
        self.faults: dict[str, str] = {}
        """Why each of the other neighbours is not connected, as far as that is known."""
        self.is_name_taken = False
        self.handlers: dict[Kind, Callable[[Peer, bytes], None]] = {}
        self.on_connect: list[Callable[[Peer], None]] = []
        self.on_fault: Callable[[str, Peer | None], None] = lambda name, peer: None
        self.on_tick: list[Callable[[float], None]] = []
        """Called after each look for frames, with the time at which the wait began."""
        self.on_file_change: Callable[[FileChanged], None] = lambda event: None
        self.raise_if_run_is_over: Callable[[], None] = lambda: None
        """A job sets this. So any wait in a run, even in its set-up, ends with an error once the others have left."""

    def listen(self, seconds: float = NAP) -> None:
        """Handle all that has come. If nothing has, wait for it."""
        until = self.now() + NAP  # a neighbour that never stops must not keep us here
        while (event := self.endpoint.poll(seconds)) is not None:
            self.handle(event)
            seconds = 0
            if self.now() > until:
                break

    def wait(self, is_over: Callable[[], object]) -> None:
        """Handle frames until `is_over()`. This is the one place where a site waits."""
        began = self.now()
        seconds = 0.0
        while True:
            self.listen(seconds)
            self.tick(began)
            if is_over():
                return
            self.raise_if_run_is_over()
            seconds = NAP

    def tick(self, waiting_since: float) -> None:
        for tick in self.on_tick:
            tick(waiting_since)

    def send(self, peer: Peer, kind: Kind, payload: bytes) -> None:
        if len(payload) > self.limits[kind]:
            raise InputError(f"a message of {len(payload):,} bytes is more than a site takes, {self.limits[kind]:,}")
        self.endpoint.send(peer.name, peer.connection, kind, payload)

    def drop(self, peer: Peer, cause: str) -> None:
        """Hang up on a neighbour, and tell it why."""
        if not peer.cause:
            self.endpoint.leave(peer.name, peer.connection, cause)
            self._forget(peer, cause)

    def missing(self) -> str:
        """Name the neighbours that are not connected, each with the reason."""
        names = [name for name in self.endpoint.neighbours if name not in self.connected]
        return "; ".join(f"{name}: {self.faults.get(name, 'it has not called')}" for name in names)

    def handle(self, event: Event) -> None:
        name = event.neighbour
        peer = self.connected.get(name)
        match event:
            case Opened():
                peer = Peer(name, event.connection, self.now())
                self.connected[name] = peer
                self.faults.pop(name, None)
                for greet in self.on_connect:
                    greet(peer)
            case Received() if peer:
                peer.heard_at = self.now()
                try:
                    if event.kind:
                        self.handlers.get(event.kind, _out_of_turn)(peer, event.payload)
                except BadFrameError as error:
                    self.drop(peer, str(error))
            case Closed() if peer:
                self._forget(peer, event.cause)
            case Tried() if event.cause != self.faults.get(name):
                self.faults[name] = event.cause
                self.on_fault(name, None)
            case FileChanged():
                self.on_file_change(event)
            case NameTaken():
                self.is_name_taken = True
                raise RunError(
                    f"another process already runs as this site, and {name} keeps its link to that one. Stop that "
                    "process first, or check this site's name"
                )

    def _forget(self, peer: Peer, cause: str) -> None:
        del self.connected[peer.name]
        peer.cause = cause
        self.faults[peer.name] = cause
        self.on_fault(peer.name, peer)


def _out_of_turn(peer: Peer, payload: bytes) -> None:
    raise BadFrameError("it sent a frame out of turn")
