"""Takes a site through a job's runs, one after another, on connections that last for the whole job.

Each run has a `Dispatcher` of its own, and a `SiteTeam` on that, as if it were the only one. To those, a neighbour is
connected while both sites are in that run. For that, each site tells its neighbours its `Whereabouts`.

Two things outlast a run:

- *Records* are what every site must come to know, such as each run's result. Each site passes on those that it hears,
  so one that was away gets them from any neighbour. Of two records with one key, all keep that of the higher priority.
- Pools go over all connected sites, in whatever run they are. So no site gets a run ahead of the others.
"""

import json
import secrets
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from thinwire.sites.connections import Closed, Connection, Contact, Event, NameTaken, Opened, Received, Tried
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import Kind
from thinwire.sites.membership import BEATS
from thinwire.sites.messages import KeyedRecord, Record, Turn, Whereabouts, printable
from thinwire.sites.pools import Pools
from thinwire.teams.sums import Sums
from thinwire.transport.tensors import Tensors

OWN_KINDS = (Kind.WHEREABOUTS, Kind.RECORD, Kind.POOL_WAITING, Kind.POOL_SUM, Kind.POOL_TOTAL)
"""All other frames belong to a run."""
LAST_POOL = 2**20
"""The number of the pool that all sites wait for before the next run. One that waits for it is past all others."""


class Agenda:
    """Knows which run each neighbour is in. `dispatcher` has the real connections."""

    def __init__(self, dispatcher: Dispatcher, site: str, timeout: float, patience: float) -> None:
        self.dispatcher = dispatcher
        self.records: dict[str, Record] = {}
        self._ours = Whereabouts(process=f"{site}-{secrets.token_hex(4)}", timeout=timeout, run=0)
        self._theirs: dict[str, Whereabouts] = {}
        self._told_at: dict[Peer, float] = {}
        self._met: set[str] = set()
        """The neighbours that have told us their whereabouts at some time."""
        self._expect_until = dispatcher.now() + patience
        self._run: _RunEndpoint | None = None
        self._pool_number = 0

        for kind in Kind:
            dispatcher.handlers[kind] = lambda peer, payload: None  # `_RunEndpoint.poll` takes a run's frames
        dispatcher.handlers[Kind.WHEREABOUTS] = self._hear_whereabouts
        dispatcher.handlers[Kind.RECORD] = self._hear_record
        dispatcher.on_connect.append(self._greet)
        dispatcher.on_fault = self._note_fault
        dispatcher.on_tick.append(self._tick)
        self._pools = Pools(dispatcher, site, self._ours.process, self._processes, self._is_past)

    # Runs

    def enter(self, run: int) -> Dispatcher:
        """Go on to the run with this number, and return its dispatcher. Closing that one's endpoint leaves the run."""
        self._run = _RunEndpoint(self.dispatcher, self._leave)
        self._pool_number = 0
        self._move(run=run, cause="", has_model=False)
        for name in self._theirs:
            self._join_if_together(name)
        of_run = Dispatcher(self._run, self.dispatcher.limits)
        of_run.faults = self.dispatcher.faults | dict.fromkeys(self._theirs, "it is in another run")
        return of_run

    def note_model(self) -> None:
        """Note that we have this run's final model. We tell the neighbours so as we leave it."""
        self._ours = self._ours.model_copy(update={"has_model": True})

    @property
    def has_read_all(self) -> bool:
        """Whether our run has handled all that came before the neighbours' present whereabouts."""
        return not (self._run and self._run.events)

    @property
    def is_finished_elsewhere(self) -> bool:
        """Whether a neighbour has left our run with the final model, so that nobody trains it any more."""
        return any(where.run == self._ours.run and where.cause and where.has_model for where in self._theirs.values())

    @property
    def gone(self) -> set[str]:
        """The neighbours that have left our run, for whatever reason."""
        return {name for name, where in self._theirs.items() if _has_left(where, self._ours.run)}

    def expected(self) -> set[str]:
        """Return the neighbours to wait for: those that are connected, and at first those that may yet call."""
        is_early = self.dispatcher.now() < self._expect_until
        unmet = set(self.dispatcher.endpoint.neighbours) - self._met if is_early else set()
        return unmet | set(self.dispatcher.connected)

    # Pools

    def add_up(self, tensors: Tensors, is_last: bool = False) -> Sums:
        """Return the sums of this run's next pool. Call it once the run has been left."""
        self.dispatcher.wait(lambda: self.expected() <= self._theirs.keys())
        if is_last:
            self._pool_number = LAST_POOL
        sums = self._pools.add_up(self._turn, tensors)
        self._pool_number += 1
        return sums

    @property
    def _turn(self) -> Turn:
        """The turn of our next pool. Of a turn's three numbers, a job needs only two."""
        return self._ours.run, self._pool_number, 0

    def _is_past(self, turn: Turn) -> bool:
        return turn < self._turn

    def _processes(self) -> dict[str, str]:
        return {name: where.process for name, where in self._theirs.items()}

    # Records

    def look_up(self, key: str) -> Any:
        """Return a record's value, or None if there is none."""
        return json.loads(self.records[key].text) if key in self.records else None

    def publish(self, key: str, value: Any, priority: int = 0) -> None:
        self.learn({key: Record(priority=priority, text=json.dumps(value))})

    def learn(self, records: Mapping[str, Record], source: Peer | None = None) -> None:
        """Keep those of the records that are news, and pass them on."""
        news = {key: record for key, record in records.items() if record.replaces(self.records.get(key))}
        self.records |= news
        for peer in self.dispatcher.connected.values():
            if peer is not source:
                self._send_records(peer, news)

    def _send_records(self, peer: Peer, records: Mapping[str, Record]) -> None:
        for key, record in records.items():
            self.dispatcher.send(peer, Kind.RECORD, KeyedRecord(key=key, record=record).encode())

    def _hear_record(self, peer: Peer, payload: bytes) -> None:
        note = KeyedRecord.decode(payload)
        self.learn({note.key: note.record}, source=peer)

    # Whereabouts

    def _greet(self, peer: Peer) -> None:
        self._send_records(peer, self.records)
        self._tell_whereabouts(peer)

    def _leave(self, cause: str) -> None:
        self._run = None
        self._move(cause=cause)

    def _move(self, **changes: Any) -> None:
        self._ours = self._ours.model_copy(update=changes)
        for peer in self.dispatcher.connected.values():
            self._tell_whereabouts(peer)

    def _tell_whereabouts(self, peer: Peer) -> None:
        self._told_at[peer] = self.dispatcher.now()
        self.dispatcher.send(peer, Kind.WHEREABOUTS, self._ours.encode())

    def _hear_whereabouts(self, peer: Peer, payload: bytes) -> None:
        where = Whereabouts.decode(payload)
        self._theirs[peer.name] = where
        self._met.add(peer.name)
        if self._run and _has_left(where, self._ours.run):
            self._run.part_from(peer.name, f'it hung up, saying "{printable(where.cause)}"')
        self._join_if_together(peer.name)

    def _join_if_together(self, name: str) -> None:
        where = self._theirs[name]
        if self._run and where.run == self._ours.run and not where.cause:
            self._run.join(self.dispatcher.connected[name])

    def _note_fault(self, name: str, peer: Peer | None) -> None:
        if peer:
            self._theirs.pop(name, None)
            self._told_at.pop(peer, None)
        if self._run and not self._run.part_from(name, self.dispatcher.faults[name]):
            self._run.events.append(Tried(name, self.dispatcher.faults[name]))

    def _tick(self, waiting_since: float) -> None:
        """Show the neighbours that we are at work, and hang up on those that keep us waiting and do not."""
        now = self.dispatcher.now()
        timeout = self._ours.timeout
        for name, peer in list(self.dispatcher.connected.items()):
            if now - max(waiting_since, peer.heard_at) > timeout:
                self.dispatcher.drop(peer, f"its results were {timeout:g} seconds late")
            elif name in self._theirs and now - self._told_at[peer] > self._theirs[name].timeout / BEATS:
                self._tell_whereabouts(peer)


def _has_left(where: Whereabouts, run: int) -> bool:
    return where.run > run or (where.run == run and bool(where.cause))


class _RunEndpoint:
    """The `Endpoint` of one run. It has the frames of only those neighbours that are in that run."""

    def __init__(self, real: Dispatcher, leave_run: Callable[[str], None]) -> None:
        self._real = real
        self._leave_run = leave_run
        self._joined: set[str] = set()
        self.events = deque[Event]()
        self.now = real.now

    @property
    def sites(self) -> Collection[str]:
        return self._real.endpoint.sites

    @property
    def neighbours(self) -> Collection[str]:
        return self._real.endpoint.neighbours

    def contact(self, neighbour: str, connection: Connection = None) -> Contact:
        return self._real.endpoint.contact(neighbour, connection)

    def join(self, peer: Peer) -> None:
        if peer.name not in self._joined:
            self._joined.add(peer.name)
            self.events.append(Opened(peer.name, peer.connection))

    def part_from(self, name: str, cause: str) -> bool:
        """Let the run see a neighbour's connection close. Returns whether that neighbour was in it."""
        if name not in self._joined:
            return False
        self._joined.remove(name)
        self.events.append(Closed(name, cause))
        return True

    def poll(self, seconds: float) -> Event | None:
        while not self.events:
            event = self._real.endpoint.poll(seconds)
            if event is None:
                self._real.tick(self.now())
                break
            if isinstance(event, NameTaken):
                return event
            self._real.handle(event)
            if isinstance(event, Received) and event.kind not in OWN_KINDS and event.neighbour in self._joined:
                return event
            seconds = 0
        return self.events.popleft() if self.events else None

    def send(self, neighbour: str, connection: Connection, kind: Kind, payload: bytes) -> None:
        self._real.endpoint.send(neighbour, connection, kind, payload)

    def leave(self, neighbour: str, connection: Connection, cause: str) -> None:
        peer = self._real.connected.get(neighbour)
        if peer and peer.connection is connection:
            self._real.drop(peer, cause)

    def close(self, cause: str) -> None:
        self._leave_run(cause)
