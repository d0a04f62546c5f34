"""Sites on a made-up network with a made-up clock. All but `GrpcEndpoint` is the real code.

Each process is a thread, and only one runs at a time, so a seed fixes the whole schedule.
"""

import heapq
import itertools
import os
import random
import threading
from collections import deque
from functools import cache
from queue import SimpleQueue

import psutil

from thinwire.sites.connections import Connections, Contact, Dial, HangUp, Send
from thinwire.sites.dispatcher import Dispatcher
from thinwire.sites.frames import chunks, frame_limits
from thinwire.sites.roster import Roster

TICK = 0.25
SCHEDULES = int(os.environ.get("THINWIRE_SCHEDULES", 100))
"""How many seeds the tests of seeded schedules try. Raise it to thousands after a change to the protocol."""


def keep_to_core(core):
    """Threads that only take turns hand over much faster on one core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {core})


class Killed(BaseException):
    pass


class World:
    def __init__(self, seed=0, latency=0.02):
        self.random, self.latency, self.now = random.Random(seed), latency, 0.0
        self.processes, self.hosts, self.running = [], {}, None
        self.tamper = lambda sender, receiver, kind, payload: payload
        self._agenda, self._order, self._mended_at = [], itertools.count(), {}
        self._done = threading.Event()
        self._failure = None
        self.core = getattr(psutil.Process(), "cpu_num", int)()

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action, arguments))

    def start(self, name, program, at=0.0, pace=0.01):
        """`pace` is the time that passes whenever the program looks for frames."""
        self.processes.append(process := Process(self, name, program, pace))
        self.at(at, process.wake, 0)
        return process

    def cut(self, one, other, seconds):
        """Silently. What is under way arrives afterwards, unless its connection has ended by then."""
        self._mended_at[frozenset((one, other))] = self.now + seconds

    def run(self, limit=600):
        self._limit = limit
        self.pass_on(None)
        self._done.wait()
        stuck = [process.name for process in self.processes if not process.has_ended]
        for process in self.processes:
            process.end()
        if self._failure:
            raise self._failure
        assert not stuck, f"{stuck} still ran after {limit} seconds"

    def pass_on(self, process):
        """Carry out the agenda until some process is to run. Returns whether that is the caller."""
        self.running = None
        while not self.running:
            if self.now > self._limit or all(each.has_ended for each in self.processes):
                self._done.set()
                return False
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            try:
                action(*arguments)
            except Exception as error:  # which would else be taken for the caller's, and leave nobody running
                self._failure = error
                self._done.set()
                return False
        if self.running is process:
            return True
        self.running.turn.put(None)
        return False

    def dispatcher(self, read_file, hello):
        """For the process that is running. `read_file()` gives the sites, and whether each neighbour has an address."""
        limits = frame_limits()
        return Dispatcher(Host(self.running, read_file, hello, limits), limits)

    def serve_sites(self, monkeypatch):
        """Let `thinwire.Site` connect here."""

        def start_dispatcher(site, hello):
            path = site._roster.path

            @cache
            def parse(contents):
                roster = Roster(path)
                return roster.names, {name: bool(roster.address(name)) for name in roster.neighbour_names(site.name)}

            return self.dispatcher(lambda: parse(path.read_bytes()), hello)

        monkeypatch.setattr("thinwire.sites.site.start_dispatcher", start_dispatcher)
        monkeypatch.setattr("atexit.register", lambda close: None)

    def host_at(self, name):
        """Who takes a call to this site's address: the newest of its processes that is up, if any is."""
        hosts = (process.host for process in reversed(self.processes) if process.name == name)
        up = [host for host in hosts if host and host.is_up]
        return max(up, key=lambda host: host.started_at, default=None)

    def carry(self, end, action, *arguments):
        """In order, to the other end of a connection."""
        end.under_way.append((action, arguments))
        end.last_arrival = max(end.last_arrival, self.now + self.random.expovariate(1 / self.latency))
        self.at(end.last_arrival, self._arrive, end)

    def _arrive(self, end):
        far = end.far.host if end.far else self.host_at(end.neighbour)
        held_until = max(
            self._mended_at.get(frozenset((end.host.name, end.neighbour)), 0), far.process.thaws if far else 0
        )
        if held_until > self.now:
            self.at(held_until, self._arrive, end)
        else:
            action, arguments = end.under_way.popleft()
            action(*arguments)


class Process:
    def __init__(self, world, name, program, pace):
        self.world, self.name, self.pace, self.host, self.thaws = world, name, pace, None, 0.0
        self.result = self.error = None
        self.has_ended = self.is_killed = False
        self.turn, self.naps = SimpleQueue(), 0
        self._thread = threading.Thread(target=self._live, args=(program,), daemon=True)
        self._thread.start()

    def kill(self):
        """The operating system closes its connections, and tells nobody why."""
        self.is_killed = True
        if self.host:
            self.host.vanish()
        self.world.at(self.world.now, self.wake, self.naps)

    def lose_power(self):
        """As `kill`, but nobody closes its connections, so they only fall silent."""
        if self.host:
            self.host.is_up = False
        self.kill()

    def freeze(self, seconds):
        self.thaws = self.world.now + seconds

    def sleep(self, seconds):
        self.naps += 1
        self.world.at(self.world.now + seconds, self.wake, self.naps)
        if not (self.is_killed or self.world.pass_on(self)):
            self.turn.get()
        if self.is_killed:
            raise Killed

    def wake(self, nap):
        if self.thaws > self.world.now:
            self.world.at(self.thaws, self.wake, nap)
        elif nap == self.naps and not self.has_ended:
            self.naps += 1
            self.world.running = self

    def end(self):
        self.is_killed = True
        self.turn.put(None)
        self._thread.join()

    def _live(self, program):
        keep_to_core(self.world.core)
        self.turn.get()
        try:
            self.result = None if self.is_killed else program()
        except (Killed, Exception) as error:
            self.error = error
        if self.host:
            self.host.vanish()
        self.has_ended = True
        if self.world.running is self:
            self.world.pass_on(None)


class End:
    def __init__(self, host, neighbour):
        self.host, self.neighbour, self.far, self.last_arrival, self.under_way = host, neighbour, None, 0.0, deque()


class Host:
    """What `GrpcEndpoint` is to `Dispatcher`."""

    def __init__(self, process, read_file, hello, limits):
        self.process, self.world, self.name = process, process.world, process.name
        self._read_file, self._hello, self._limits = read_file, hello, limits
        self.machines, self._actions, self._events = {}, [], deque()
        self.is_up, self._is_leaving, self._is_waiting, self._ticks = True, False, False, 0
        self.started_at = self.world.now
        process.host = self.world.hosts[self.name] = self
        self._tick()

    def now(self):
        return self.world.now

    def contact(self, neighbour, connection=None):
        return Contact(f"{neighbour}'s fingerprint", f"{neighbour}'s address")

    def poll(self, seconds):
        if not self._events:
            self._is_waiting = seconds > 0
            self.process.sleep(seconds or self.process.pace)
            self._is_waiting = False
        return self._events.popleft() if self._events else None

    def send(self, neighbour, connection, kind, payload):
        self.apply(neighbour, Connections.send, connection, kind, payload)

    def leave(self, neighbour, connection, cause):
        self.apply(neighbour, Connections.leave, connection, cause)

    def close(self, cause):
        self._is_leaving = True
        for name in self.machines:
            self.apply(name, Connections.part, cause)
        while self.is_up and any(connections.calls for connections in self.machines.values()):
            self.process.sleep(TICK)
        self.vanish()

    def vanish(self):
        for connections in self.machines.values() if self.is_up else ():
            for end in connections.calls:
                self.world.carry(end, _hang_up, end)
        self.is_up = False

    def apply(self, name, input, *arguments):
        if not self.is_up:
            return
        input(self.machines[name], *arguments, self.world.now)
        while self._actions:
            match action := self._actions.pop(0):
                case Send(end, kind, payload):
                    for chunk in chunks(kind, self.world.tamper(self.name, name, kind, payload)):
                        self.world.carry(end, _hear, end, chunk)
                case HangUp(end):
                    self.world.carry(end, _hang_up, end)
                case Dial():
                    self.world.carry(end := End(self, name), self._ring, end)
                    self.machines[name].connected(end, True, self.world.now)
                case _:
                    self._events.append(action)
                    if self._is_waiting:
                        self.world.at(self.world.now, self.process.wake, self.process.naps)

    def _ring(self, end):
        far = self.world.host_at(end.neighbour)
        if far and not far._is_leaving and self.name in far.neighbours:
            end.far = End(far, self.name)
            end.far.far = end
            far.apply(self.name, Connections.connected, end.far, False)
        else:
            self.apply(end.neighbour, Connections.ended, end, "nobody is listening")

    def _tick(self):
        if not self.is_up:
            return
        if self._ticks % 4 == 0:
            self.sites, self.neighbours = self._read_file()
        self._ticks += 1
        for name, has_address in self.neighbours.items() if self.world.now >= self.process.thaws else ():
            connections = self.machines.setdefault(
                name, Connections(self.name, name, self._hello, self._limits, self._actions)
            )
            connections.can_dial = has_address and not self._is_leaving
            self.apply(name, Connections.tick)
        self.world.at(self.world.now + TICK, self._tick)


def _hear(end, chunk):
    if end.far:
        end.far.host.apply(end.host.name, Connections.received, end.far, chunk)


def _hang_up(end):
    if end.far:
        end.far.host.apply(end.host.name, Connections.ended, end.far, "the connection broke")
