"""Connections over gRPC with mutual TLS: dialling, listening, and carrying frames. Each is one stream of raw bytes.

Each end must know that the other holds exactly the pinned certificate, and TLS alone also accepts any certificate that
the pinned key has signed. The listener compares the caller's certificate itself. gRPC does not show the dialler the
listener's, so the dialler sends a random challenge with its call, and nothing more until the listener has signed it.

All of this runs on the endpoint's event loop.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from thinwire.errors import InputError
from thinwire.sites import dial_faults
from thinwire.sites.connections import Contact, Send
from thinwire.sites.frames import CHUNK, HEADER, BadFrameError, Decoder, Kind, chunks
from thinwire.sites.keys import TLS_NAME, Certificate, Identity
from thinwire.sites.proxy import Proxy
from thinwire.sites.roster import host_and_port, in_words

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or each stranger's connection prints a line
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # its handlers hang DataLoader workers, which never use it
import grpc

SERVICE = "thinwire"
METHOD = "link"
CHALLENGE = "challenge"
"""The key in a call's metadata."""

NEVER = 2**31 - 1
"""The milliseconds that turn one of gRPC's timers off. Only `patience` decides when a connection is given up."""
OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK + HEADER.size),
    ("grpc.http2.bdp_probe", 0),  # its pings queue behind bulk data, and then time out
    ("grpc.http2.lookahead_bytes", 2**22),  # which fills 300 Mbit/s at a round trip of 100 ms
    ("grpc.keepalive_time_ms", NEVER),  # or it sets TCP_USER_TIMEOUT, which closes a cut link after 20 s
]
LISTENING = [*OPTIONS, ("grpc.so_reuseport", 0)]
DIALLING = [
    *OPTIONS,
    ("grpc.min_reconnect_backoff_ms", NEVER),  # which is also how long a dial may take
    ("grpc.ssl_target_name_override", TLS_NAME),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]
STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
"""What reading or writing raises once a stream has ended."""


class Pipe:
    """Our end of one connection. Frames wait here for their turn, and chunks that arrive go to `hear`."""

    def __init__(self, hear: Callable[["Pipe", bytes], None], contact: Contact) -> None:
        self.contact = contact
        self.frames = asyncio.Queue[Send]()
        self._hear = hear

    async def carry(self, stream: Any) -> str:
        """Carry frames both ways until the stream ends, and return the cause."""
        writer = asyncio.create_task(self._write(stream))
        try:
            with suppress(*STREAM_ERRORS):
                while (chunk := await stream.read()) is not grpc.aio.EOF:
                    self._hear(self, chunk)
        finally:
            writer.cancel()
        return dial_faults.BROKE

    async def _write(self, stream: Any) -> None:
        with suppress(*STREAM_ERRORS):  # reading ends too
            while True:
                frame = await self.frames.get()
                for chunk in chunks(frame.kind, frame.payload):
                    await stream.write(chunk)


Talk = Callable[[Pipe], Coroutine[Any, Any, str]]
"""All that happens on one connection. It returns why that ended, and cancelling it hangs up."""


class NoAnswerError(Exception):
    """gRPC could not make a call. The message is `dial_faults.explain`'s."""


async def dial(identity: Identity, address: str, pinned: Certificate, proxy: Proxy | None, pipe: Pipe) -> str:
    """Call a neighbour and carry the pipe's frames. Returns why the call failed or ended."""
    try:
        return await _call(identity, address, pinned, proxy, pipe)
    except NoAnswerError as error:
        cause = str(error)
    if not proxy and cause != dial_faults.OURS_REFUSED.format(address=address):
        return cause
    if other := await dial_faults.other_cause(address, pinned, proxy):
        return other
    try:
        return await _call(identity, address, pinned, proxy, pipe)  # it may have come up only after the first call
    except NoAnswerError as error:
        return str(error)


async def _call(identity: Identity, address: str, pinned: Certificate, proxy: Proxy | None, pipe: Pipe) -> str:
    credentials = grpc.ssl_channel_credentials(pinned.pem, identity.key, identity.certificate.pem)
    challenge = secrets.token_hex(16)
    route = ("grpc.http_proxy", proxy.url) if proxy else ("grpc.enable_http_proxy", 0)
    async with grpc.aio.secure_channel(f"dns:///{address}", credentials, [*DIALLING, route]) as channel:
        stream = channel.stream_stream(f"/{SERVICE}/{METHOD}")(metadata=[(CHALLENGE, challenge)])
        try:
            chunk = await stream.read()
            if chunk is grpc.aio.EOF:
                return dial_faults.BROKE
            frame = Decoder({Kind.HELLO: CHUNK}).feed(chunk)
        except grpc.aio.AioRpcError as error:
            raise NoAnswerError(dial_faults.explain(str(error.details()), address)) from None
        except BadFrameError as error:
            return str(error)
        assert frame  # which is no longer than one chunk
        _, signature = frame
        if not pinned.has_signed(_statement(pinned, identity.certificate, challenge), signature):
            return dial_faults.NOT_ACCEPTED.format(address=address)
        return await pipe.carry(stream)


def _statement(listener: Certificate, dialler: Certificate, challenge: str) -> bytes:
    """Return what the listener signs.

    It names both ends, so that no other neighbour can fetch a signature and pass it on.
    """
    return f"thinwire: {listener.fingerprint} answers {dialler.fingerprint} to {challenge}".encode()


class Listener:
    """Takes the calls of exactly the `trusted` sites, and runs each through `answer(name, talk, contact)`."""

    def __init__(
        self,
        identity: Identity,
        trusted: dict[str, Certificate],
        answer: Callable[[str, Talk, Contact], Awaitable[None]],
    ) -> None:
        self.trusted = trusted
        """Replace it to change who may call. Connections that are open stay so."""
        self._identity = identity
        self._answer = answer
        self._in_force: bytes | None = None
        """The certificates that gRPC was last given."""
        self._server = grpc.aio.server(options=LISTENING)
        handlers = {METHOD: grpc.stream_stream_rpc_method_handler(self._take_call)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def start(self, address: str) -> None:
        credentials = grpc.dynamic_ssl_server_credentials(self._new_configuration(), self._new_configuration, True)
        try:
            self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}: {_why_not(address)}. If that is the address of a router in front of "
                "this machine, give the machine's own with --listen, or listen= in Python. If several ranks form this "
                "site, give Gossip or Relay their group="
            ) from None
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(None)

    def _new_configuration(self) -> Any:
        """Return the TLS configuration if it has changed, and else None.

        gRPC asks at each handshake, on its own threads.

        A configuration makes gRPC free its TLS context, which another handshake may be about to use. If each handshake
        were given one, a few callers at once would corrupt its memory, and the site would crash or hang.
        """
        # The list may not be empty. Our own certificate lets nobody else in.
        certificates = list(self.trusted.values()) or [self._identity.certificate]
        roots = b"".join(certificate.pem for certificate in certificates)
        if roots == self._in_force:
            return None
        self._in_force = roots
        return grpc.ssl_server_certificate_configuration([(self._identity.key, self._identity.certificate.pem)], roots)

    async def _take_call(self, _: object, stream: Any) -> None:
        shown = Certificate.from_pem(stream.auth_context()["x509_pem_cert"][0])
        name = next((name for name, pinned in self.trusted.items() if pinned == shown), None)
        if name is None:
            await stream.abort(grpc.StatusCode.PERMISSION_DENIED, dial_faults.NOT_A_NEIGHBOUR)
            return
        # Left to the first write, the headers are sent twice if we hang up during it, and the call never ends.
        await stream.send_initial_metadata(())
        _, _, address = unquote(stream.peer()).partition(":")  # after "ipv4" or "ipv6"
        await self._answer(name, partial(self._talk, stream, shown), Contact(shown.fingerprint, address))

    async def _talk(self, stream: Any, caller: Certificate, pipe: Pipe) -> str:
        challenge = dict(stream.invocation_metadata()).get(CHALLENGE, "")
        signature = self._identity.sign(_statement(self._identity.certificate, caller, challenge))
        (chunk,) = chunks(Kind.HELLO, signature)
        with suppress(*STREAM_ERRORS):  # reading ends too
            await stream.write(chunk)
        return await pipe.carry(stream)


def _why_not(address: str) -> str:
    """Say why nothing can listen on this address. gRPC keeps the reason to itself."""
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    try:
        socket.create_server(host_and_port(address), family=family).close()
    except OSError as error:
        return in_words(error)
    return "it was in use"
