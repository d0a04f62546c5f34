"""Each site in a process of its own."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from sites.loopback import until
from sites.setting import LINE, RING, STAR, events, free_address, graph_of, optimum, problem, saved_model, write_sites
from sites.site_script import METHODS
from support import THINWIRE, finish, linked_hosts, wait_for, write_experiment

import thinwire as tw
from thinwire.sites.keys import Certificate, make_keys

pytestmark = pytest.mark.slow

CAPTURE = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
with open(sys.argv[1], "wb", 0) as file:
    print(flush=True)
    while True:
        file.write(tap.recv(2**17))
"""


class Processes:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack

    def spawn(self, *command):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._stack.enter_context(
            subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes)
        )
        self._stack.callback(process.kill)
        return process

    def start(self, name, method="docom", steps=2500, host=()):
        script = [sys.executable, "-m", "sites.site_script", self.folder, name, method, steps]
        return self.spawn(*host, *script)

    def await_links(self, name, count):
        """Until this many have opened there."""
        deadline, folder = time.monotonic() + 200, self.folder / name
        while not (folder / "events.csv").exists() or [e["event"] for e in events(folder)].count("opened") < count:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def one_model(self, sites):
        for status, errors in wait_for(list(sites.values())):
            assert status == 0, errors
        first, *others = (saved_model(self.folder / name)["weight"] for name in sites)
        assert all(torch.equal(first, other) for other in others)
        return first


@pytest.fixture
def processes(tmp_path, no_report):
    with ExitStack() as stack:
        yield Processes(tmp_path, stack)


def listening(host):
    return finish([*host, "ss", "--no-header", "--listening", "--tcp"]).splitlines()


@pytest.mark.parametrize(("method", "neighbours"), [("docom", LINE), ("local-gossip", LINE), ("cfgd", STAR)])
def test_a_line_whose_ends_cannot_meet(processes, tmp_path, method, neighbours):
    write_sites(tmp_path, neighbours, {"b": "10.9.0.1:7400"})
    with linked_hosts(2) as (b, a, c):
        finish([*c, "ip", "route", "add", "10.9.0.1", "via", "10.9.1.1"])
        (capture := processes.spawn(*b, sys.executable, "-c", CAPTURE, tmp_path / "capture")).stdout.readline()
        (tmp_path / "slow").touch()
        sites = {name: processes.start(name, method, 200, host) for name, host in {"a": a, "b": b, "c": c}.items()}
        processes.await_links("b", 2)
        assert [len(listening(host)) for host in (a, b, c)] == [0, 1, 0]
        (tmp_path / "slow").unlink()
        weight = processes.one_model(sites)
        capture.kill()
    simulated = tw.run(problem(range(3)), METHODS[method], graph_of(neighbours), steps=200)
    assert (weight - simulated.model.weight).abs().max() < 1e-9
    captured = (tmp_path / "capture").read_bytes()
    assert b"thinwire" in captured  # the name that TLS asks for
    assert len(captured) > 3 * simulated.metrics[-1]["bytes_per_agent"]
    sent = [value.numpy().tobytes() for value in weight.view(-1)]  # the mean crosses each link whole
    assert not [clear for clear in (*sent, b"compressor", b"patience") if clear in captured]


def test_one_site_is_lost_one_comes_back_and_one_is_added(processes, tmp_path):
    addresses = {name: free_address() for name in RING}
    write_sites(tmp_path, RING, addresses)
    (tmp_path / "slow").touch()
    sites = {name: processes.start(name) for name in RING}
    processes.await_links("c", 2)
    processes.await_links("a", 2)
    sites.pop("b").kill()
    write_sites(tmp_path, RING | {"e": ["a", "c"]}, addresses)
    sites["e"] = processes.start("e")
    processes.await_links("e", 2)
    sites["d"].kill()
    sites["d"].wait()
    sites["d"] = processes.start("d")
    processes.await_links("d", 4)
    (tmp_path / "slow").unlink()
    assert (processes.one_model(sites) - optimum([0, 2, 3, 4])).abs().max() < 1e-8
    assert all(int(event["step"]) for event in events(tmp_path / "e") if event["event"] == "opened")


def test_a_site_is_stopped_and_changes_its_key_as_the_manual_says(processes, tmp_path):
    """Each site has its own copy of the keys. The run is too long to end, so at last all are stopped."""
    neighbours = {"a": ["c"], "b": ["a"], "c": ["b"]}
    sites_file = write_sites(tmp_path, neighbours)
    for name in neighbours:
        shutil.copytree(tmp_path / "keys", tmp_path / f"at-{name}" / "keys")
        shutil.copy(sites_file, tmp_path / f"at-{name}")
    experiment = write_experiment(tmp_path, steps=10**7, eval_every=10**6, data={"agents": 3})

    def start(name):
        where = ["--sites", tmp_path / f"at-{name}" / "sites.toml", "--site", name, "--out", tmp_path / name]
        return processes.spawn(*THINWIRE, "run", experiment, *where, "--resume")

    def stop(*sites):
        for process in sites:
            process.terminate()
        for status, errors in wait_for(sites):
            assert status == 143, errors
            assert re.fullmatch(r"\S+\+00:00 on SIGTERM, .*", errors.splitlines()[-1])

    sites = {name: start(name) for name in neighbours}
    processes.await_links("a", 2)
    until(lambda: (tmp_path / "a" / "summary.json").exists())
    key, certificate = make_keys("a", tmp_path / "new-keys", days=1)
    stop(sites["a"])
    shutil.copy(key, tmp_path / "at-a" / "keys")
    for name in neighbours:
        shutil.copy(certificate, tmp_path / f"at-{name}" / "keys")
    sites["a"] = start("a")
    processes.await_links("a", 4)
    processes.await_links("b", 3)
    stop(*sites.values())

    old, new = (Certificate.read(path).fingerprint for path in (tmp_path / "keys" / "a.crt", certificate))
    about_a = [row for row in events(tmp_path / "b") if row["neighbour"] == "a" and row["event"] != "failed"]
    story = [(row["event"], row["fingerprint"]) for row in about_a[:6]]
    assert story[:3] == [("connected", old), ("opened", old), ("closed", old)]
    assert story[3:] == [("changed", new), ("connected", new), ("opened", new)]
    assert about_a[2]["cause"] == 'it hung up, saying "it was told to stop"'
