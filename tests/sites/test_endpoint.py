"""Real connections on loopback."""

import asyncio
import os
import socket
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import psutil
import pytest
import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from sites.loopback import PAIR, Pair, until
from sites.setting import write_sites
from support import write_experiment

import thinwire as tw
from thinwire.sites import endpoint
from thinwire.sites.connections import Closed, Contact, FileChanged, NameTaken, Opened
from thinwire.sites.frames import CHUNK
from thinwire.sites.grpc_calls import grpc
from thinwire.sites.keys import TLS_NAME, Certificate, make_keys
from thinwire.sites.probe import try_links
from thinwire.sites.roster import host_and_port


@pytest.fixture
def pair(tmp_path):
    with ExitStack() as stack:
        yield Pair(tmp_path, stack)


def linked(pair, listen=None, **hello):
    b = pair.start("b", listen, **hello)
    a = pair.start("a", **hello)
    until(lambda: a.is_linked and b.is_linked)
    return a, b


def assert_carries(sender, receiver):
    payload = bytes(range(251)) * (CHUNK // 10)
    sender.send(payload)
    until(lambda: receiver.frames)
    assert receiver.frames == [payload]


def closes(site):
    """Whether `close` returns at all."""
    closing = threading.Thread(target=site.endpoint.close, args=("",), daemon=True)
    closing.start()
    closing.join(60)
    return not closing.is_alive()


def serve_as_b(pair, answer):
    """Run another program with b's key. `answer` takes the chunks that it hears, and yields those that it sends."""
    server = grpc.server(ThreadPoolExecutor(2))
    handlers = {"link": grpc.stream_stream_rpc_method_handler(lambda heard, _: answer(heard))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("thinwire", handlers)])
    identity = [pair.key_file("b", f"b.{kind}").read_bytes() for kind in ("key", "crt")]
    server.add_secure_port(pair.address, grpc.ssl_server_credentials([identity]))
    server.start()
    pair.stack.callback(server.stop, None)


def delegate(pair, name, keeps_key):
    """Give a site a certificate that its pinned key has signed, for that key or for a new one."""
    key_file = pair.key_file(name, f"{name}.key")
    certificate_file = pair.key_file(name, f"{name}.crt")
    pinned = Certificate.read(certificate_file).parsed
    pinned_key = key_file.read_bytes()
    pair.renew(name)
    fresh = Certificate.read(certificate_file).parsed
    if keeps_key:
        key_file.write_bytes(pinned_key)
    public_key = (pinned if keeps_key else fresh).public_key()
    validity = fresh.not_valid_before_utc, fresh.not_valid_after_utc
    signed = (
        x509.CertificateBuilder(pinned.subject, fresh.subject, public_key, fresh.serial_number, *validity)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(serialization.load_pem_private_key(pinned_key, None), hashes.SHA256())
    )
    certificate_file.write_bytes(Certificate(signed).pem)


# Opening


@pytest.mark.parametrize("is_probe", [False, True])
@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        (lambda pair: None, "nobody is listening at"),
        (lambda pair: pair.relay(), "nobody is listening behind"),
        (lambda pair: (pair.renew("b"), pair.start("b")), "we do not accept the certificate"),
        (lambda pair: (pair.renew("a"), pair.start("b")), "refused our certificate"),
        (lambda pair: (pair.renew("a"), pair.start("b", pair.relay().target)), "refused our certificate"),
        (lambda pair: (pair.renew("b", days=-1), pair.hand_over("b", "a")), "its certificate expired on"),
        (lambda pair: (pair.renew("a", days=-1), pair.start("b")), "this site's own certificate expired on"),
        (lambda pair: pair.start("b", settings={"lr": 0.5}), "other settings: lr is 0.5 there and 0.1 here"),
        (lambda pair: serve_as_b(pair, lambda _: iter([b"\x63 from the future"])), "another protocol version, 99"),
    ],
)
def test_each_fault_has_its_own_words(pair, set_up, words, is_probe):
    set_up(pair)
    a = pair.start("a", is_probe=is_probe)
    until(lambda: a.faults)
    assert words in a.faults[0]


def test_a_tunnel_whose_site_comes_up_never_blames_our_certificate(pair):
    relay = pair.relay()
    a = pair.start("a")
    until(lambda: a.faults)
    b = pair.start("b", relay.target)
    until(lambda: a.is_linked and b.is_linked)
    assert not any("certificate" in fault for fault in a.faults)


@pytest.mark.parametrize("patience", [1, pytest.param(23, marks=pytest.mark.slow)])
def test_a_dial_lasts_as_long_as_patience(pair, patience):
    pair.stack.enter_context(socket.create_server(host_and_port(pair.address)))
    a = pair.start("a", patience=patience)
    until(lambda: a.faults)
    assert a.faults[0] == f"nobody answered for {patience} seconds"


@pytest.mark.parametrize("keeps_key", [False, True])
@pytest.mark.parametrize(("name", "words"), [("a", "refused our certificate"), ("b", "we do not accept")])
def test_a_certificate_that_the_pinned_key_has_signed_is_not_the_pinned_one(pair, name, words, keeps_key):
    delegate(pair, name, keeps_key)
    b = pair.start("b")
    a = pair.start("a")
    until(lambda: a.faults)
    assert words in a.faults[0]
    assert not a.seen(Opened)
    assert not b.seen(Opened)


def test_a_listener_that_has_not_proved_itself_is_sent_nothing(pair):
    heard = []
    calls = []

    def eavesdrop(chunks):
        calls.append(chunks)
        heard.extend(chunks)
        yield b""

    delegate(pair, "b", keeps_key=False)
    serve_as_b(pair, eavesdrop)
    pair.start("a", patience=1)
    until(lambda: len(calls) > 1)
    assert not heard


def test_strangers_get_no_frame_and_hold_nobody_up(pair):
    b = pair.start("b")
    key, certificate = make_keys("a", pair.folder / "stranger", days=1)
    idle = [pair.stack.enter_context(socket.create_connection(host_and_port(pair.address))) for _ in range(50)]
    idle[0].sendall(b"GET / HTTP/1.1\r\n\r\n")
    for identity in ((), (key.read_bytes(), certificate.read_bytes())):
        credentials = grpc.ssl_channel_credentials(pair.key_file("b", "b.crt").read_bytes(), *identity)
        channel = grpc.secure_channel(pair.address, credentials, [("grpc.ssl_target_name_override", TLS_NAME)])
        with channel, pytest.raises(grpc.RpcError) as refusal:
            next(channel.stream_stream("/thinwire/link")(iter([b""]), timeout=30))
        assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    a = pair.start("a")
    until(lambda: a.is_linked and b.is_linked)
    assert_carries(a, b)
    assert not b.faults
    assert closes(b)


def test_handshakes_leave_the_tls_context_alone(pair, monkeypatch):
    """gRPC frees the old one while other handshakes may be using it."""
    configure = Mock(wraps=grpc.ssl_server_certificate_configuration)
    monkeypatch.setattr(grpc, "ssl_server_certificate_configuration", configure)
    linked(pair)
    assert configure.call_count == 1


def test_threads_that_start_at_once_share_one_event_loop(monkeypatch):
    def slow_new_loop(new_loop=asyncio.new_event_loop):
        time.sleep(0.1)
        return new_loop()

    monkeypatch.setattr(endpoint, "_running_loop", None)
    monkeypatch.setattr(asyncio, "new_event_loop", slow_new_loop)
    with ThreadPoolExecutor(4) as threads:
        loops = set(threads.map(lambda _: endpoint._loop(), range(4)))
    for loop in loops:
        loop.call_soon_threadsafe(loop.stop)
    assert len(loops) == 1


# Listening


def test_a_port_that_is_taken_is_named(pair):
    pair.start("b")
    with pytest.raises(tw.InputError, match=r"cannot listen on .*Address already in use"):
        pair.start("b")


def test_a_host_name_that_means_loopback_is_refused(pair, monkeypatch):
    entries = socket.getaddrinfo("127.0.1.1", 7400)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: entries)
    with pytest.raises(tw.InputError, match=r"north\.example means 127\.0\.1\.1, .* --listen"):
        pair.start("b", "north.example:7400")


def test_localhost_is_taken_at_its_word(pair):
    assert_carries(*linked(pair, pair.address.replace("127.0.0.1", "localhost")))


# Probing


def test_trying_a_link_does_not_disturb_it(pair):
    a, b = linked(pair)
    assert try_links(tw.Site(pair.folder / "a" / "sites.toml", "a"), {"lr": 0.1}) == {"b": ""}
    assert_carries(a, b)
    assert not b.seen(Closed)


def inspect(cli, pair, name):
    folder = pair.folder / name
    experiment = write_experiment(folder, data={"agents": 2})
    status, output, _ = cli("inspect", experiment, "--sites", folder / "sites.toml", "--site", name)
    return status, " ".join(output.split())


def test_inspect_says_that_a_link_works(cli, pair, monkeypatch):
    def try_with_b(site, settings):
        pair.start("b", settings=settings)
        return try_links(site, settings)

    monkeypatch.setattr("thinwire.sites.probe.try_links", try_with_b)
    status, output = inspect(cli, pair, "a")
    assert status == 0
    assert output.endswith("b works")


def test_inspect_fails_with_the_cause(cli, pair, monkeypatch):
    monkeypatch.setattr("thinwire.sites.probe.SECONDS", 1.0)
    status, output = inspect(cli, pair, "b")
    assert status == 1
    assert "it has no address, and did not call" in output


@pytest.mark.slow
def test_inspect_names_what_it_met(cli, pair):
    pair.start("b")
    status, output = inspect(cli, pair, "a")
    assert status == 1
    assert "other settings" in output


# While a link is open


def test_a_new_certificate_closes_the_link_and_then_opens_it(pair):
    _, b = linked(pair)
    pair.renew("a")
    pair.hand_over("a", "b")
    until(lambda: b.seen(Closed))
    assert "sites file no longer has this" in b.seen(Closed)[0].cause
    renewed = pair.start("a")
    until(lambda: renewed.is_linked and b.is_linked)
    assert_carries(renewed, b)


def test_each_end_knows_who_the_other_is_and_what_changes_in_the_file(pair):
    a, b = linked(pair)
    old, of_b = (Certificate.read(pair.key_file(name, f"{name}.crt")).fingerprint for name in "ab")
    assert a.endpoint.contact("b", a.seen(Opened)[0].connection) == Contact(of_b, pair.address)
    caller = b.endpoint.contact("a", b.seen(Opened)[0].connection)
    assert (caller.fingerprint, host_and_port(caller.address)[0]) == (old, "127.0.0.1")

    pair.renew("a")
    pair.hand_over("a", "b")
    until(lambda: b.seen(FileChanged))
    new = b.endpoint.contact("a").fingerprint
    write_sites(pair.folder / "b", PAIR | {"c": ["b"]}, {"b": pair.address})
    until(lambda: len(b.seen(FileChanged)) == 3)
    assert b.seen(FileChanged) == [
        ("a", f"its certificate in the sites file: {old} -> {new}"),
        ("b", "its neighbours in the sites file: a -> a c"),
        ("c", "it is new in the sites file"),
    ]


def test_a_half_written_sites_file_changes_no_link(pair, caplog):
    a, b = linked(pair)
    (pair.folder / "b" / "sites.toml").write_text("[[site]\n")
    until(lambda: "The links stay as they were" in caplog.text)
    assert_carries(a, b)


def test_a_new_order_in_the_sites_file_is_warned_of(pair, caplog):
    a, b = linked(pair)
    path = pair.folder / "b" / "sites.toml"
    path.write_text(tomli_w.dumps({"site": tomllib.loads(path.read_text())["site"][::-1]}))
    until(lambda: "makes a agent 1, though it began as agent 0" in caplog.text)
    assert_carries(a, b)


def test_a_site_whose_certificate_expires_in_mid_run_is_told(pair, monkeypatch, caplog):
    pair.renew("a", days=10)
    pair.hand_over("a", "b")
    a, b = linked(pair)
    later = datetime.now(UTC) + timedelta(days=2)
    monkeypatch.setattr("thinwire.sites.keys.datetime", Mock(now=lambda _: later))
    until(lambda: "no new link can open, as this site's own certificate expired" in caplog.text)
    assert_carries(a, b)
    a.endpoint.close("")
    until(lambda: b.faults)
    assert "this site's own certificate expired" in b.faults[-1]


def test_an_idle_link_outlasts_patience(pair):
    a, b = linked(pair, patience=2)
    time.sleep(5)
    assert_carries(a, b)
    assert not b.seen(Closed)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has this timer")
def test_the_system_does_not_time_a_cut_link_out_before_patience(pair):
    linked(pair)
    _, port = host_and_port(pair.address)
    connections = [end for end in psutil.Process().net_connections() if end.raddr]
    ends = [end for end in connections if port in (end.laddr.port, end.raddr.port)]
    assert len(ends) == 2
    for end in ends:
        with socket.socket(fileno=os.dup(end.fd)) as copy:
            assert copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 0


def test_a_second_process_of_a_site_is_told_and_the_first_stays(pair):
    a, b = linked(pair)
    second = pair.start("a")
    until(lambda: second.seen(NameTaken))
    assert not second.seen(Opened)
    assert_carries(a, b)
    assert not b.seen(Closed)


# Hanging up


@pytest.mark.parametrize("leaver", "ab")
def test_a_site_can_exit_while_its_writes_are_stuck(pair, monkeypatch, leaver):
    monkeypatch.setattr(endpoint, "GRACE", 0.5)
    relay = pair.relay()
    site = dict(zip("ab", linked(pair, relay.target, patience=2), strict=True))[leaver]
    relay.is_cut = {"inwards": True, "outwards": True}
    site.send(bytes(2**25))
    assert closes(site)


def test_a_site_can_exit_while_its_event_loop_is_stuck(pair, monkeypatch):
    monkeypatch.setattr(endpoint, "GRACE", 0.5)
    b = pair.start("b", patience=0.5)
    release = threading.Event()
    pair.stack.callback(release.set)
    endpoint._loop().call_soon_threadsafe(release.wait)
    assert closes(b)


def test_a_last_frame_that_takes_longer_than_patience_gets_through(pair, monkeypatch):
    monkeypatch.setattr(endpoint, "GRACE", 1.0)
    relay = pair.relay()
    a, b = linked(pair, relay.target, patience=2)
    relay.bytes_a_second = 100_000
    payload = bytes(range(250)) * 2000
    a.send(payload)
    a.endpoint.close("it has finished")
    assert b.frames == [payload]
    assert "it has finished" in b.seen(Closed)[0].cause
