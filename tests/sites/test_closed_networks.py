"""Sites behind a real proxy, and sites of which none listens, with a real relay."""

import re
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest
import torch
from sites.loopback import Pair, until
from sites.setting import STAR, events, saved_model, write_sites
from support import ROOT, THINWIRE, finish, linked_hosts, wait_for, write_experiment

import thinwire as tw
from thinwire.sites.proxy import USUAL_VARIABLES, Proxy
from thinwire.sites.roster import host_and_port

PAGE = (ROOT / "docs" / "closed-networks.md").read_text()
NO_WAY_IN = """
table inet closed {
    chain input {
        type filter hook input priority 0; policy drop;
        iif lo accept
        ct state established accept
    }
}
"""


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return path or pytest.skip(f"needs {name}")


@pytest.fixture
def stack(monkeypatch):
    for variable in (*USUAL_VARIABLES, "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pair(tmp_path, stack):
    return Pair(tmp_path, stack)


def spawn(stack, *command):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **pipes))
    stack.callback(process.kill)
    return process


def start_proxy(stack, folder, address, *lines, host=()):
    where, port = host_and_port(address)
    (folder / "proxy.conf").write_text("\n".join([f"Listen {where}", f"Port {port}", *lines, ""]))
    spawn(stack, *host, program("tinyproxy"), "-d", "-c", folder / "proxy.conf")
    until(lambda: listens(host, port))


def listens(host, port):
    return f":{port} " in finish([*host, "ss", "--no-header", "--listening", "--tcp", "--numeric"])


def fault_of(running):
    until(lambda: running.faults)
    return running.faults[0]


# A proxy on loopback


@pytest.mark.parametrize(("lines", "form"), [([], "{}"), (["BasicAuth north s3cret"], "http://north:s3cret@{}/")])
def test_a_link_opens_through_a_proxy(pair, stack, tmp_path, lines, form):
    proxy = pair.reserve_address()
    start_proxy(stack, tmp_path, proxy, *lines, f'LogFile "{tmp_path / "proxy.log"}"')
    b = pair.start("b")
    a = pair.start("a", proxy=form.format(proxy))
    until(lambda: a.is_linked and b.is_linked)
    a.send(bytes(10**6))
    until(lambda: b.frames == [bytes(10**6)])
    assert f"CONNECT {pair.address}" in (tmp_path / "proxy.log").read_text()


@pytest.mark.parametrize(
    ("lines", "user", "words"),
    [
        (["ConnectPort 443"], "", r'saying "403 .*must allow CONNECT'),
        (["BasicAuth north s3cret"], "", r'saying "407 .*the password'),
        (["BasicAuth north s3cret"], "north:wr0ng@", r'saying "40[17] .*the password'),
        ([], "", r'saying "5\d\d .*may not be running'),
    ],
)
def test_a_proxy_that_refuses_is_named_and_quoted(pair, stack, tmp_path, lines, user, words):
    proxy = pair.reserve_address()
    start_proxy(stack, tmp_path, proxy, *lines)
    fault = fault_of(pair.start("a", proxy=user + proxy))
    assert fault.startswith(f"the proxy {proxy} gave no tunnel to {pair.address}")
    assert re.search(words, fault)
    assert "wr0ng" not in fault


def test_a_proxy_that_is_down_or_silent_or_none_is_named(pair, stack):
    down = pair.reserve_address()
    assert fault_of(pair.start("a", proxy=down)) == f"the proxy {down} cannot be reached: Connection refused"
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    address = f"127.0.0.1:{silent.getsockname()[1]}"
    fault = fault_of(pair.start("a", proxy=address, patience=1))
    assert fault == f"nobody answered for 1 seconds, by way of the proxy {address}"
    pair.start("b")
    assert fault_of(pair.start("a", proxy=pair.address)) == f"what listens at {pair.address} is no HTTP proxy"


def test_a_wrong_key_is_told_from_a_wrong_proxy(pair, stack, tmp_path):
    proxy = pair.reserve_address()
    start_proxy(stack, tmp_path, proxy)
    pair.renew("a")
    pair.start("b")
    assert "refused our certificate" in fault_of(pair.start("a", proxy=proxy))


def test_hosts_in_no_proxy_are_dialled_directly(pair, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pair.start("b")
    a = pair.start("a", proxy=pair.reserve_address())
    until(lambda: a.is_linked)
    assert not a.faults


def test_the_usual_variables_are_not_used_but_named(pair, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{pair.reserve_address()}")
    a = pair.start("a")
    assert re.fullmatch(r"nobody is listening at .*\. https_proxy is set here, .* --proxy .*", fault_of(a))
    pair.start("b")
    until(lambda: a.is_linked)


@pytest.mark.parametrize("text", ["proxy", "socks5://proxy:1080", "north:s3cret@proxy", "", "proxy:0"])
def test_a_proxy_that_cannot_be_read_is_refused_without_its_password(text):
    with pytest.raises(tw.InputError, match="the proxy") as refusal:
        Proxy.parse(text)
    assert "s3cret" not in str(refusal.value)


# No site listens


def start_relay(stack, folder, host):
    """Run sshd with the manual's settings. In a namespace it cannot change its user, so it runs as nobody."""
    for key in ("host", "user"):
        finish([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key])
    (settings,) = re.findall(r"```text\n(Match User.*?)```", PAGE, re.DOTALL)
    own = f"Port 2222\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\n"
    (folder / "sshd_config").write_text(own + settings.replace("User relay", "User nobody"))
    as_nobody = ["unshare", "--map-user=nobody", "--map-group=nogroup"]
    spawn(stack, *host, *as_nobody, program("sshd"), "-D", "-e", "-f", folder / "sshd_config")
    until(lambda: listens(host, 2222))


def start_tunnel(stack, folder, host, relay):
    (command,) = re.findall(r"^ssh (.*) relay@relay\.example\.org &$", PAGE, re.MULTILINE)
    (folder / "known_hosts").write_text(f"[{relay}]:2222 {(folder / 'host.pub').read_text()}")
    own = ["-F", "none", "-p", 2222, "-i", folder / "user", "-o", f"UserKnownHostsFile={folder / 'known_hosts'}"]
    return spawn(stack, *host, program("ssh"), *own, *shlex.split(command), f"nobody@{relay}")


@pytest.mark.slow
def test_sites_that_drop_every_incoming_connection_train_through_a_relay_and_a_proxy(stack, tmp_path, cli):
    sites = write_sites(tmp_path, STAR, {"b": "10.9.0.1:7400"})
    experiment = write_experiment(tmp_path, steps=100, dtype="float64", data={"agents": 3})
    run = ["run", experiment, "--sites", sites, "--no-report"]
    relay, a, b, c = stack.enter_context(linked_hosts(3))  # only a has a route to 10.9.0.1
    for host in (a, b, c):
        finish([*host, program("nft"), "-f", "-"], input=NO_WAY_IN)
    spawn(stack, *a, *THINWIRE[:1], "-m", "http.server", "--directory", tmp_path / "none", "--bind", "10.9.0.2", 7400)
    until(lambda: listens(a, 7400))
    knock = subprocess.run([*relay, "timeout", "1", "bash", "-c", ": </dev/tcp/10.9.0.2/7400"], check=False)
    assert knock.returncode == 124  # so the firewall does drop

    start_relay(stack, tmp_path, relay)
    start_proxy(stack, tmp_path, "10.9.2.1:3128", "ConnectPort 7400", host=relay)
    tunnel = start_tunnel(stack, tmp_path, b, "10.9.1.1")
    until(lambda: listens(relay, 7400) or tunnel.poll() is not None)
    assert tunnel.poll() is None, tunnel.stderr.read()
    reach = {"a": (a, []), "b": (b, ["--listen", "127.0.0.1:7400"]), "c": (c, ["--proxy", "10.9.2.1:3128"])}
    processes = [
        spawn(stack, *host, *THINWIRE, *run, "--site", name, "--out", tmp_path / name, *options)
        for name, (host, options) in reach.items()
    ]
    for status, errors in wait_for(processes):
        assert status == 0, errors

    assert cli(*run, "--out", tmp_path / "simulated")[0] == 0
    for name in reach:
        torch.testing.assert_close(
            saved_model(tmp_path / name), saved_model(tmp_path / "simulated"), rtol=0, atol=1e-12
        )
    assert {row["address"] for row in events(tmp_path / "c")} == {"10.9.0.1:7400"}
