"""Each neighbour's `LinkLife`, run over gRPC with mutual TLS. A connection is one stream of raw bytes in both ways.

All of it runs on one background thread, so a site stays alive to its neighbours however long a step takes.
"""

import asyncio
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any

from cryptography import x509

from thinwire.errors import InputError
from thinwire.sites.frames import CHUNK, HEADER, Kind, Limits, chunks
from thinwire.sites.keys import TLS_NAME, Certificate
from thinwire.sites.life import Action, Dial, Event, HangUp, LinkLife, Send
from thinwire.sites.messages import Hello
from thinwire.sites.roster import Neighbour, Roster

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or each stranger's connection prints a line
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # its handlers hang DataLoader workers, which never use it
import grpc

log = logging.getLogger("thinwire.sites")

TICK = 0.1
TICKS_BETWEEN_READINGS = 20
SERVICE, CALL = "thinwire", "link"
OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK + HEADER.size),
    ("grpc.http2.bdp_probe", 0),  # its pings queue behind bulk data, and then time out
    ("grpc.http2.lookahead_bytes", 2**22),  # which fills 300 Mbit/s at a round trip of 100 ms
]
LISTENING = [*OPTIONS, ("grpc.so_reuseport", 0)]
DIALLING = [
    *OPTIONS,
    ("grpc.ssl_target_name_override", TLS_NAME),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
NOT_ACCEPTED = "we do not accept the certificate shown at {address}, as it is not the one that our sites file names"
OURS_REFUSED = (
    "{address} refused our certificate: it hung up once it had seen it. Its sites file must name this site as a "
    "neighbour, with this certificate"
)
DIAL_FAULTS = {
    "Connection refused": "nobody is listening at {address}",
    "certificate has expired": "the certificate shown at {address} has expired",
    "CERTIFICATE_VERIFY_FAILED": NOT_ACCEPTED,
    "Socket closed": OURS_REFUSED,
    "Connection reset": OURS_REFUSED,
    "Broken pipe": OURS_REFUSED,
    "WRONG_VERSION_NUMBER": "what listens at {address} is no thinwire site",
    "errors resolving": "the host name of {address} is unknown",
}


class Pipe:
    """One connection. Frames wait here for their turn."""

    def __init__(self) -> None:
        self.frames = asyncio.Queue[Send]()
        self.hung_up = asyncio.Event()


class Engine:
    """Its public methods are for the training thread."""

    now = staticmethod(time.monotonic)

    def __init__(self, roster: Roster, name: str, key: bytes, listen: str | None, hello: Hello, limits: Limits) -> None:
        self._path, self._name, self._hello, self._limits = roster.path, name, hello, limits
        self._certificate = roster.certificate(name)
        self._identity = key, self._certificate.pem
        self.sites, self.neighbours = roster.names, dict[str, Neighbour]()
        self._lives, self._actions = dict[str, LinkLife](), list[Action]()
        self._events, self._tasks = queue.SimpleQueue[Event](), set[asyncio.Task]()
        self._server: grpc.aio.Server | None = None
        self._file_fault, self._is_leaving = "", False
        self._wait_for(self._start(roster.neighbours(name), listen))

    def poll(self, seconds: float) -> Event | None:
        with suppress(queue.Empty):
            return self._events.get(timeout=seconds)
        return None

    def send(self, neighbour: str, connection: Pipe, kind: Kind, payload: bytes) -> None:
        _loop().call_soon_threadsafe(self._apply, neighbour, LinkLife.send, connection, kind, payload)

    def leave(self, neighbour: str, connection: Pipe, cause: str) -> None:
        _loop().call_soon_threadsafe(self._apply, neighbour, LinkLife.leave, connection, cause)

    def close(self, cause: str) -> None:
        """Returns once the neighbours have all that was sent, or are silent."""
        self._wait_for(self._stop(cause))

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, _loop()).result()

    async def _start(self, neighbours: dict[str, Neighbour], listen: str | None) -> None:
        self._meet(neighbours)
        if listen:
            self._server = grpc.aio.server(options=LISTENING)
            handlers = {CALL: grpc.stream_stream_rpc_method_handler(self._answer)}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
            credentials = grpc.dynamic_ssl_server_credentials(self._trust(), self._trust, True)
            try:
                self._server.add_secure_port(listen, credentials)
            except RuntimeError:
                raise InputError(
                    f"cannot listen on {listen}: {_why_not(listen)}. If that is the address of a router in front of "
                    "this machine, give the machine's own with --listen"
                ) from None
            await self._server.start()
        self._spawn(self._keep_time())

    async def _stop(self, cause: str) -> None:
        self._is_leaving = True
        for name in self._lives:
            self._part_from(name, cause)
        while any(life.calls for life in self._lives.values()):
            await asyncio.sleep(TICK / 10)
        if self._server:
            await self._server.stop(None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_time(self) -> None:
        while True:
            for _ in range(TICKS_BETWEEN_READINGS):
                for name in self._lives:
                    self._apply(name, LinkLife.tick)
                await asyncio.sleep(TICK)
            self._read_file()

    def _read_file(self) -> None:
        try:
            roster = Roster(self._path)
            is_listed = self._name in roster.names and roster.certificate(self._name) == self._certificate
            self._meet(roster.neighbours(self._name) if is_listed else {})
            fault = "" if is_listed else f"{self._path} no longer has this site with the certificate that it runs with"
            for name in (name for name in self.sites if name in roster.names):
                fault = fault or roster.renumbering(name, self.sites.index(name))
            self.sites = roster.names
        except (InputError, OSError) as error:
            fault = f"{error}. The links stay as they were"
        if fault and fault != self._file_fault:
            log.warning("%s", fault)
        self._file_fault = fault

    def _meet(self, neighbours: dict[str, Neighbour]) -> None:
        for name, known in self.neighbours.items():
            if name not in neighbours or neighbours[name].certificate != known.certificate:
                self._part_from(name, "the sites file no longer has this link, or these certificates")
        self.neighbours = neighbours
        for name, neighbour in neighbours.items():
            life = self._lives.setdefault(name, LinkLife(self._name, name, self._hello, self._limits, self._actions))
            life.can_dial = bool(neighbour.address or neighbour.certificate.lapse) and not self._is_leaving

    def _part_from(self, name: str, cause: str) -> None:
        life = self._lives[name]
        life.can_dial = False
        for pipe, call in list(life.calls.items()):
            self._apply(name, LinkLife.leave if call.hello else LinkLife.ended, pipe, cause if call.hello else "")

    def _trust(self) -> Any:
        """Asked for at each handshake. With no neighbour, the list holds a certificate whose key is ours alone."""
        trusted = [neighbour.certificate for neighbour in self.neighbours.values()] or [self._certificate]
        return grpc.ssl_server_certificate_configuration([self._identity], b"".join(each.pem for each in trusted))

    def _apply(self, name: str, input: Callable[..., None], *arguments: Any) -> None:
        input(self._lives[name], *arguments, time.monotonic())
        while self._actions:
            match action := self._actions.pop(0):
                case Send():
                    action.connection.frames.put_nowait(action)
                case HangUp():
                    action.connection.hung_up.set()
                case Dial():
                    self._lives[name].connected(pipe := Pipe(), True, time.monotonic())
                    self._spawn(self._dial(name, self.neighbours[name], pipe))
                case _:
                    self._events.put(action)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _dial(self, name: str, neighbour: Neighbour, pipe: Pipe) -> None:
        if lapse := neighbour.certificate.lapse:
            return self._apply(name, LinkLife.ended, pipe, f"its certificate {lapse}")
        credentials = grpc.ssl_channel_credentials(neighbour.certificate.pem, *self._identity)
        async with grpc.aio.secure_channel(f"dns:///{neighbour.address}", credentials, DIALLING) as channel:
            await self._carry(name, pipe, channel.stream_stream(f"/{SERVICE}/{CALL}")(), neighbour.address)

    async def _answer(self, _: object, stream: Any) -> None:
        shown = Certificate(x509.load_pem_x509_certificate(stream.auth_context()["x509_pem_cert"][0]))
        for name, neighbour in self.neighbours.items():
            if neighbour.certificate == shown and not self._is_leaving:
                self._apply(name, LinkLife.connected, pipe := Pipe(), False)
                return await self._carry(name, pipe, stream, None)

    async def _carry(self, name: str, pipe: Pipe, stream: Any, address: str | None) -> None:
        async def write() -> None:
            with suppress(Exception):  # reading fails too, and says why
                while frame := await pipe.frames.get():
                    for chunk in chunks(frame.kind, frame.payload):
                        await stream.write(chunk)

        async def read() -> None:
            cause, has_heard = "the connection broke", False
            try:
                while (chunk := await stream.read()) is not grpc.aio.EOF:
                    self._apply(name, LinkLife.received, pipe, chunk)
                    has_heard = True
            except grpc.aio.AioRpcError as error:
                cause = cause if has_heard else _dial_fault(str(error.details()), address)
            finally:
                self._apply(name, LinkLife.ended, pipe, cause)

        tasks = asyncio.create_task(write()), asyncio.create_task(read())
        try:
            await pipe.hung_up.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _dial_fault(details: str, address: str | None) -> str:
    known = next((words for sign, words in DIAL_FAULTS.items() if sign in details), None)
    return known.format(address=address) if known else f"{address} cannot be reached: {details.rpartition(': ')[2]}"


def _why_not(address: str) -> str:
    """gRPC keeps the reason to itself."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if "[" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else "its host name is unknown"
    return "it was in use"


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """gRPC supports one event loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="thinwire-links", daemon=True).start()
    return loop
