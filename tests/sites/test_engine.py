"""Real connections on loopback."""

import socket
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import tomli_w
from sites.setting import free_address, site_job, write_sites
from support import write_experiment

import thinwire as tw
from thinwire.sites.frames import CHUNK, Kind
from thinwire.sites.keys import TLS_NAME, make_keys
from thinwire.sites.messages import Hello
from thinwire.sites.site import start_peers

PAIR = {"a": [], "b": ["a"]}


class Pair:
    """Each site has a folder with its own copies of the files. Only b listens."""

    def __init__(self, folder, stack):
        self.folder, self.address, self._stack = folder, free_address(), stack
        for name in PAIR:
            make_keys(name, folder / name / "keys", days=1)
        for name, other in ("ab", "ba"):
            self.hand_over(name, other)
        for name in PAIR:
            write_sites(folder / name, PAIR, {"b": self.address})
            write_experiment(folder / name, data={"agents": 2})

    def hand_over(self, name, other):
        self.key_file(other, f"{name}.crt").write_bytes(self.key_file(name, f"{name}.crt").read_bytes())

    def key_file(self, holder, name):
        return self.folder / holder / "keys" / name

    def renew(self, name, days=1):
        for kind in ("key", "crt"):
            self.key_file(name, f"{name}.{kind}").unlink()
        make_keys(name, self.folder / name / "keys", days)

    def start(self, name, *assignments, patience=30):
        folder = self.folder / name
        job = site_job(folder / "experiment.toml", folder / "sites.toml", name, None, *assignments)
        peers = start_peers(job.site, Hello(settings=job.shared_settings, patience=patience))
        self._stack.callback(peers.lines.close, "")
        return peers

    def serve_as_b(self, reply):
        """Another program, with b's key."""
        server = grpc.server(ThreadPoolExecutor(2))
        handlers = {"link": grpc.stream_stream_rpc_method_handler(lambda heard, _: (reply for _ in heard))}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("thinwire", handlers)])
        identity = [self.key_file("b", f"b.{kind}").read_bytes() for kind in ("key", "crt")]
        server.add_secure_port(self.address, grpc.ssl_server_credentials([identity]))
        server.start()
        self._stack.callback(server.stop, None)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr("thinwire.sites.probe.SECONDS", 2.0)
    with ExitStack() as stack:
        yield Pair(tmp_path, stack)


def inspect_a(cli, pair):
    folder = pair.folder / "a"
    status, output, _ = cli("inspect", folder / "experiment.toml", "--sites", folder / "sites.toml", "--site", "a")
    return status, " ".join(output.split())


def until(condition, *peers):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        for each in peers:
            each.listen(0.01)


def linked(pair, **options):
    a, b = pair.start("a", **options), pair.start("b", **options)
    until(lambda: a.connected and b.connected, a, b)
    return a, b


def assert_carries(a, b):
    heard, payload = [], bytes(range(251)) * (CHUNK // 10)
    b.handlers[Kind.ROUND] = lambda peer, frame: heard.append(frame)
    a.send(a.connected["b"], Kind.ROUND, payload)
    until(lambda: heard, b)
    assert heard == [payload]


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        (lambda pair: None, "nobody is listening"),
        (lambda pair: (pair.renew("b"), pair.start("b")), "we do not accept the certificate"),
        (lambda pair: (pair.renew("a"), pair.start("b")), "refused our certificate"),
        (lambda pair: (pair.renew("b", days=-1), pair.hand_over("b", "a")), "its certificate expired on"),
        (lambda pair: pair.start("b", "method.lr=0.5"), "other settings: method.0.lr"),
        (lambda pair: pair.serve_as_b(b"\x63 from the future"), "another protocol version, 99"),
    ],
)
def test_each_fault_has_its_own_words(cli, pair, set_up, words):
    set_up(pair)
    status, output = inspect_a(cli, pair)
    assert status == 1
    assert words in output


def test_trying_a_link_does_not_disturb_it(cli, pair):
    a, b = linked(pair)
    before = b.connected["a"]
    status, output = inspect_a(cli, pair)
    assert (status, output.endswith("b works")) == (0, True)
    assert_carries(a, b)
    assert b.connected["a"] is before


def test_strangers_get_no_frame_and_hold_nobody_up(pair):
    b, (host, port) = pair.start("b"), pair.address.split(":")
    key, certificate = make_keys("a", pair.folder / "stranger", days=1)
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port))) for _ in range(50)]
        idle[0].sendall(b"GET / HTTP/1.1\r\n\r\n")
        for identity in ((), (key.read_bytes(), certificate.read_bytes())):
            credentials = grpc.ssl_channel_credentials(pair.key_file("b", "b.crt").read_bytes(), *identity)
            channel = grpc.secure_channel(pair.address, credentials, [("grpc.ssl_target_name_override", TLS_NAME)])
            with channel, pytest.raises(grpc.RpcError) as refusal:
                next(channel.stream_stream("/thinwire/link")(iter([b""]), timeout=30))
            assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
        a = pair.start("a")
        until(lambda: a.connected and b.connected, a, b)
        assert_carries(a, b)
    assert not b.faults


def test_a_new_certificate_closes_the_link_and_then_opens_it(pair):
    a, b = linked(pair)
    pair.renew("a")
    pair.hand_over("a", "b")
    until(lambda: not b.connected, a, b)
    assert "sites file no longer has this link" in b.faults["a"]
    renewed = pair.start("a")
    until(lambda: renewed.connected and b.connected, renewed, b)
    assert_carries(renewed, b)


def test_a_half_written_sites_file_changes_no_link(pair, caplog):
    a, b = linked(pair)
    (pair.folder / "b" / "sites.toml").write_text("[[site]\n")
    until(lambda: "The links stay as they were" in caplog.text, a, b)
    assert_carries(a, b)


def test_a_new_order_in_the_sites_file_is_warned_of(pair, caplog):
    a, b = linked(pair)
    path = pair.folder / "b" / "sites.toml"
    path.write_text(tomli_w.dumps({"site": tomllib.loads(path.read_text())["site"][::-1]}))
    until(lambda: "makes a agent 1, though it began as agent 0" in caplog.text, a, b)
    assert_carries(a, b)


def test_an_idle_link_outlasts_patience(pair):
    a, b = linked(pair, patience=2)
    before, began = b.connected["a"], time.monotonic()
    until(lambda: time.monotonic() > began + 5, a, b)
    assert b.connected["a"] is before


def test_a_port_that_is_taken_is_named(pair):
    pair.start("b")
    with pytest.raises(tw.InputError, match=r"cannot listen on .*Address already in use"):
        pair.start("b")
