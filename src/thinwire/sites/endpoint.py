"""Runs each neighbour's `Connections` on real connections and a real clock, and follows the sites file.

All of it runs on one background thread, so a site stays alive to its neighbours however long a step takes.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from thinwire.differences import differences
from thinwire.errors import InputError
from thinwire.sites.connections import Action, Connections, Contact, Dial, Event, FileChanged, HangUp, Send, Tried
from thinwire.sites.dial_faults import BROKE, is_unreached
from thinwire.sites.frames import Kind, Limits
from thinwire.sites.grpc_calls import Listener, Pipe, Talk, dial
from thinwire.sites.keys import Certificate, Identity
from thinwire.sites.messages import Hello
from thinwire.sites.proxy import Proxy, hint_at_proxy
from thinwire.sites.roster import Neighbour, Roster, require_reachable

log = logging.getLogger("thinwire.sites")

TICK = 0.1
READ_FILE_EVERY = 2.0
GRACE = 3.0
"""The seconds that gRPC gets to shut down, once no link is left to wait for."""

_loop_lock = threading.Lock()
_running_loop: asyncio.AbstractEventLoop | None = None


def _loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of all endpoints, which the first call starts. gRPC supports only one in a process."""
    global _running_loop
    with _loop_lock:
        if _running_loop is None:
            _running_loop = asyncio.new_event_loop()
            threading.Thread(target=_running_loop.run_forever, name="thinwire-links", daemon=True).start()
        return _running_loop


class GrpcEndpoint:
    """One site's end of all its connections.

    The public methods are for the training thread, and all others run on the event loop.
    """

    now = staticmethod(time.monotonic)

    def __init__(
        self,
        roster: Roster,
        name: str,
        key: bytes,
        listen: str | None,
        hello: Hello,
        limits: Limits,
        proxy: Proxy | None = None,
    ) -> None:
        self._proxy = proxy
        self._in_file = roster.describe_sites()
        self.sites = roster.names
        self.neighbours: dict[str, Neighbour] = {}
        self._path = roster.path
        self._name = name
        self._identity = Identity(key, roster.certificate(name))
        self._hello = hello
        self._limits = limits
        self._machines: dict[str, Connections] = {}
        self._actions: list[Action] = []
        self._events = queue.SimpleQueue[Event]()
        self._listener: Listener | None = None
        self._talks: dict[Pipe, asyncio.Task[None]] = {}
        self._timers: list[asyncio.Task[None]] = []
        self._is_leaving = False
        self._stop_by = 0.0
        if listen:
            require_reachable(listen)
        asyncio.run_coroutine_threadsafe(self._start(roster.neighbours(name), listen), _loop()).result()

    def contact(self, neighbour: str, connection: Pipe | None = None) -> Contact:
        """Return who is at the other end of a connection, or without one, what the sites file says of that site."""
        if connection:
            return connection.contact
        in_file = self._in_file.get(neighbour, {})
        return Contact(in_file.get("certificate", ""), in_file.get("address", ""))

    def poll(self, seconds: float) -> Event | None:
        """Return the next event, or None if there is none within `seconds`."""
        with suppress(queue.Empty):
            return self._events.get(timeout=seconds)
        return None

    def send(self, neighbour: str, connection: Pipe, kind: Kind, payload: bytes) -> None:
        _loop().call_soon_threadsafe(self._apply, neighbour, Connections.send, connection, kind, payload)

    def leave(self, neighbour: str, connection: Pipe, cause: str) -> None:
        _loop().call_soon_threadsafe(self._apply, neighbour, Connections.leave, connection, cause)

    def close(self, cause: str) -> None:
        """Hang up. Returns once each neighbour has all that was sent, or has taken none of it for `patience`.

        This thread keeps the deadline, so that a site can exit whatever has become of gRPC or of the event loop. The
        loop moves it on while links still deliver.
        """
        self._stop_by = self.now() + self._hello.patience + GRACE
        stopping = asyncio.run_coroutine_threadsafe(self._stop(cause), _loop())
        while self.now() < self._stop_by:
            with suppress(TimeoutError):
                return stopping.result(TICK)

    # Starting and stopping

    async def _start(self, neighbours: dict[str, Neighbour], listen: str | None) -> None:
        self._meet(neighbours)
        if listen:
            self._listener = Listener(self._identity, _certificates(neighbours), self._answer)
            await self._listener.start(listen)
        self._timers = [asyncio.create_task(self._keep_time()), asyncio.create_task(self._follow_file())]

    async def _stop(self, cause: str) -> None:
        self._is_leaving = True
        for name in self._machines:
            self._apply(name, Connections.part, cause)
        while calls := [call for machine in self._machines.values() for call in machine.calls.values()]:
            self._stop_by = max(call.expires for call in calls) + GRACE
            await asyncio.sleep(TICK / 10)
        self._stop_by = self.now() + GRACE
        for timer in self._timers:
            timer.cancel()
        if self._listener:
            await self._listener.stop()  # which waits for TCP, if a write is stuck on a cut link
        await asyncio.gather(*self._timers, *self._talks.values(), return_exceptions=True)

    # Driving the state machines

    async def _keep_time(self) -> None:
        while True:
            for name in self._machines:
                self._apply(name, Connections.tick)
            await asyncio.sleep(TICK)

    def _apply(self, name: str, input: Callable[..., None], *arguments: Any) -> None:
        """Give a neighbour's state machine one input, and carry out the actions that follow."""
        input(self._machines[name], *arguments, self.now())
        while self._actions:
            match action := self._actions.pop(0):
                case Send():
                    action.connection.frames.put_nowait(action)
                case HangUp():
                    self._talks[action.connection].cancel()
                case Dial():
                    neighbour = self.neighbours[name]
                    contact = Contact(neighbour.certificate.fingerprint, neighbour.address or "")
                    self._connect(name, partial(self._dial, neighbour), contact, is_ours=True)
                case Tried(_, cause) if is_unreached(cause):
                    self._events.put(Tried(name, cause + hint_at_proxy(self._proxy)))
                case _:
                    self._events.put(action)

    def _connect(self, name: str, talk: Talk, contact: Contact, is_ours: bool) -> asyncio.Task[None]:
        """Run a new connection as a task of its own, and tell the neighbour's state machine what happens on it."""

        async def run() -> None:
            cause = await talk(pipe)
            self._apply(name, Connections.ended, pipe, cause)

        def forget(_: object) -> None:
            self._apply(name, Connections.ended, pipe, BROKE)  # if gRPC cancelled the task, or it failed
            del self._talks[pipe]

        pipe = Pipe(partial(self._apply, name, Connections.received), contact)
        task = asyncio.create_task(run())
        self._talks[pipe] = task
        task.add_done_callback(forget)
        self._apply(name, Connections.connected, pipe, is_ours)
        return task

    async def _dial(self, neighbour: Neighbour, pipe: Pipe) -> str:
        lapse = self._lapse(neighbour)
        if lapse or neighbour.address is None:
            return lapse
        return await dial(self._identity, neighbour.address, neighbour.certificate, self._proxy, pipe)

    async def _answer(self, name: str, talk: Talk, contact: Contact) -> None:
        if name in self.neighbours and not self._is_leaving:
            with suppress(asyncio.CancelledError):  # which is how either end hangs up
                await self._connect(name, talk, contact, is_ours=False)

    def _lapse(self, neighbour: Neighbour) -> str:
        """Say which end's certificate is not valid now, and why, or "" if both are."""
        if ours := self._identity.certificate.lapse:
            return f"this site's own certificate {ours}"
        if theirs := neighbour.certificate.lapse:
            return f"its certificate {theirs}"
        return ""

    # Following the sites file

    async def _follow_file(self) -> None:
        """Read the file again and again, and warn once of each thing that is wrong."""
        known: list[str] = []
        while True:
            await asyncio.sleep(READ_FILE_EVERY)
            faults = [self._read_file(), self._own_lapse()]
            for fault in faults:
                if fault and fault not in known:
                    log.warning("%s", fault)
            known = faults

    def _own_lapse(self) -> str:
        lapse = self._identity.certificate.lapse
        return f"no new link can open, as this site's own certificate {lapse}" if lapse else ""

    def _read_file(self) -> str:
        """Take the neighbours that the file has now. Returns what is wrong with it, or ""."""
        try:
            roster = Roster(self._path)
            is_listed = self._name in roster.names and roster.certificate(self._name) == self._identity.certificate
            self._meet(roster.neighbours(self._name) if is_listed else {})
        except (InputError, OSError) as error:
            return f"{error}. The links stay as they were"
        self._report_changes(roster.describe_sites())
        earlier = self.sites
        self.sites = roster.names
        if not is_listed:
            return f"{self._path} no longer has this site with the certificate that it runs with"
        for number, name in enumerate(earlier):
            if name in roster.names and (fault := roster.renumbering(name, number)):
                return fault
        return ""

    def _report_changes(self, in_file: dict[str, dict[str, str]]) -> None:
        before = self._in_file
        self._in_file = in_file
        for name in before | in_file:
            if name not in before:
                changes = ["it is new in the sites file"]
            elif name not in in_file:
                changes = ["it is no longer in the sites file"]
            else:
                found = differences(before[name], in_file[name])
                changes = [
                    f"its {key} in the sites file: {old or 'none'} -> {new or 'none'}" for key, old, new in found
                ]
            for change in changes:
                self._events.put(FileChanged(name, change))

    def _meet(self, neighbours: dict[str, Neighbour]) -> None:
        """Make these the neighbours: part from those that are gone or have a new certificate, and dial the new."""
        for name, known in self.neighbours.items():
            if name not in neighbours or neighbours[name].certificate != known.certificate:
                self._apply(name, Connections.part, "the sites file no longer has this link, or these certificates")
        self.neighbours = neighbours
        if self._listener:
            self._listener.trusted = _certificates(neighbours)
        for name, neighbour in neighbours.items():
            if name not in self._machines:
                self._machines[name] = Connections(self._name, name, self._hello, self._limits, self._actions)
            # With a lapsed certificate a dial fails at once. That tells an end that only listens why nobody calls.
            has_reason = bool(neighbour.address or self._lapse(neighbour))
            self._machines[name].can_dial = has_reason and not self._is_leaving


def _certificates(neighbours: dict[str, Neighbour]) -> dict[str, Certificate]:
    return {name: neighbour.certificate for name, neighbour in neighbours.items()}
