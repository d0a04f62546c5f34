"""Two endpoints on real connections, and a relay that can spoil the line between them."""

import socket
import threading
import time
from contextlib import suppress

from sites.setting import write_sites

from thinwire.sites.connections import Closed, Opened, Received, Tried
from thinwire.sites.endpoint import GrpcEndpoint
from thinwire.sites.frames import Kind, frame_limits
from thinwire.sites.keys import make_keys
from thinwire.sites.messages import Hello
from thinwire.sites.proxy import Proxy
from thinwire.sites.roster import Roster, host_and_port

PAIR = {"a": [], "b": ["a"]}
DATA = Kind(Kind.BYE + 1)
"""Any kind that is handed on."""


class Running:
    """An endpoint, and the events that it has given so far."""

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self._events = []

    def seen(self, kind):
        while (event := self.endpoint.poll(0)) is not None:
            self._events.append(event)
        return [event for event in self._events if isinstance(event, kind)]

    @property
    def is_linked(self):
        return len(self.seen(Opened)) > len(self.seen(Closed))

    @property
    def faults(self):
        return [event.cause for event in self.seen(Tried)]

    @property
    def frames(self):
        return [event.payload for event in self.seen(Received) if event.kind]

    def send(self, payload):
        link = self.seen(Opened)[-1]
        self.endpoint.send(link.neighbour, link.connection, DATA, payload)


class Pair:
    """The sites a and b, each with a folder that has its own copies of the files. Only b listens."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.address = self.reserve_address()
        for name in PAIR:
            make_keys(name, folder / name / "keys", days=1)
        self.hand_over("a", "b")
        self.hand_over("b", "a")
        for name in PAIR:
            write_sites(folder / name, PAIR, {"b": self.address})

    def reserve_address(self):
        """A port where nobody listens. It stays bound, so that the system gives it to no other test meanwhile."""
        holder = self.stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def key_file(self, holder, name):
        return self.folder / holder / "keys" / name

    def hand_over(self, name, other):
        self.key_file(other, f"{name}.crt").write_bytes(self.key_file(name, f"{name}.crt").read_bytes())

    def renew(self, name, days=1):
        for kind in ("key", "crt"):
            self.key_file(name, f"{name}.{kind}").unlink()
        make_keys(name, self.folder / name / "keys", days)

    def start(self, name, listen=None, proxy=None, **hello):
        roster = Roster(self.folder / name / "sites.toml")
        key = self.key_file(name, f"{name}.key").read_bytes()
        hello = Hello(**{"settings": {"lr": 0.1}, "patience": 30} | hello)
        limits = frame_limits() | {DATA: 2**26}
        endpoint = GrpcEndpoint(
            roster, name, key, listen or roster.address(name), hello, limits, proxy and Proxy.parse(proxy)
        )
        self.stack.callback(endpoint.close, "")
        return Running(endpoint)

    def relay(self):
        """Forward b's address to another, which b is then to listen on."""
        relay = Relay(self.address, self.reserve_address())
        self.stack.callback(relay.close)
        return relay


class Relay:
    """A forwarded port. It hangs up on a caller if nobody listens at its target."""

    def __init__(self, address, target):
        self.target = target
        self.is_cut = {"inwards": False, "outwards": False}
        """In a direction that is cut nothing is read, so the sender's buffers fill."""
        self.bytes_a_second = float("inf")
        self._is_closed = False
        self._listener = socket.create_server(host_and_port(address))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._forward, args=(near,), daemon=True).start()

    def _forward(self, near):
        with near, suppress(OSError), socket.create_connection(host_and_port(self.target)) as far:
            back = threading.Thread(target=self._copy, args=(far, near, "outwards"), daemon=True)
            back.start()
            self._copy(near, far, "inwards")
            back.join()

    def _copy(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(4096):
                while self.is_cut[direction] and not self._is_closed:
                    time.sleep(0.05)
                time.sleep(len(data) / self.bytes_a_second)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
