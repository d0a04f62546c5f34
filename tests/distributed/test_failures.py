import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support import (
    THINWIRE,
    finish,
    linked_hosts,
    start_rank,
    timeless,
    torchrun,
    train_file,
    wait_for,
    write_experiment,
)

import thinwire as tw
from thinwire.exchange.channel import Channel
from thinwire.exchange.network import NetworkPlan
from thinwire.report import read_results
from thinwire.testing.processes import require_same_metrics

pytestmark = pytest.mark.slow

FAULTY = {"name": f"{Path(__file__).with_name('faults.py')}:Faulty", "lr": 0.05, "compressor": "qsgd:4"}


@pytest.fixture
def experiment(tmp_path, no_report):
    methods = [{"name": "beer", "lr": 0.05}, FAULTY]
    return write_experiment(tmp_path, steps=60, checkpoint_every=20, dtype="float64", method=methods)


def launch(experiment, out, *options, fault="none"):
    """The command's status and errors. Its pipes close only when every process that it started has ended."""
    command = list(map(str, [*THINWIRE, "run", experiment, "--out", out, *options]))
    done = subprocess.run(
        command, env=os.environ | {"FAULT": fault}, capture_output=True, text=True, timeout=300, check=False
    )
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr


def assert_like_the_simulator(experiment, out):
    require_same_metrics(train_file(experiment).rows, read_results(out).rows, "after resuming")


def test_after_each_kind_of_stop_a_resumed_run_is_the_unbroken_one(experiment, tmp_path):
    options = [tmp_path / "out", "--processes", 2, "--resume"]
    status, errors = launch(experiment, *options, fault="kill 1 25")
    assert (status, "rank 1 died" in errors, "--resume" in errors) == (1, True, True)
    assert launch(experiment, *options, fault="save 1 35")[0] == -9
    status, errors = launch(experiment, *options, fault="terminate 0 45")
    assert "passing over the checkpoint of step 40" in errors
    assert (status, "on SIGTERM, stopped and saved at step 50" in errors) == (143, True)
    assert launch(experiment, *options)[0] == launch(experiment, tmp_path / "unbroken", "--processes", 2)[0] == 0
    assert timeless(read_results(tmp_path / "out").rows) == timeless(read_results(tmp_path / "unbroken").rows)


def test_a_hung_rank_is_named_and_ended(experiment, tmp_path):
    status, errors = launch(experiment, tmp_path / "out", "--processes", 3, "--set", "timeout=20", fault="hang 2 25")
    assert status == 1
    assert errors.count("rank 2 died, or did not answer within 20 s") == 2
    train_file(experiment, out=tmp_path / "out", resume=True)  # three processes' checkpoints, in one
    assert_like_the_simulator(experiment, tmp_path / "out")


def test_a_rank_that_never_starts_is_named(experiment, tmp_path):
    command = [*THINWIRE, "run", experiment, "--out", tmp_path / "out", "--set", "timeout=1"]
    ((status, errors),) = wait_for([start_rank(command, 0, 2, tmp_path / "store")])
    assert (status, "rank 1 did not start within 1 s" in errors) == (1, True)


def test_both_ends_of_a_cut_link_stop(experiment, tmp_path):
    store = {"MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "wire0"}
    options = ["--set", "timeout=20", "--set", "steps=100000000"]
    with linked_hosts() as hosts:
        commands = [[*host, *THINWIRE, "run", experiment, "--out", tmp_path / host[2], *options] for host in hosts]
        ranks = [start_rank(command, rank, 2, None, **store) for rank, command in enumerate(commands)]
        began = any("step 0/" in line for line in ranks[0].stderr)
        finish([*hosts[0], "ip", "link", "set", "wire0", "down"])
        first, second = wait_for(ranks)
    assert (began, first[0], second[0]) == (True, 1, 1)
    assert "rank 1 died, or did not answer within 20 s" in first[1]
    assert "rank 0, or the host that keeps the job's store, has died or cannot be reached" in second[1]
    assert "Traceback" not in first[1] + second[1]


def test_a_wrong_interface_is_named_to_all(experiment, tmp_path):
    command = [*THINWIRE, "run", experiment, "--out", tmp_path / "out"]
    ranks = [
        start_rank(command, rank, 2, tmp_path / "store", GLOO_SOCKET_IFNAME=name)
        for rank, name in enumerate(["lo", "absent7"])
    ]
    (status, errors), (other_status, _) = wait_for(ranks)
    assert (status, other_status, "timeout" in errors) == (2, 2, False)
    assert re.search(r"rank 1 cannot open .*absent7.* Set GLOO_SOCKET_IFNAME there to one of: .*lo", errors)


def test_after_a_divergence_every_rank_fails_but_not_before_the_report(tmp_path):
    experiment = write_experiment(tmp_path, method=[{"name": "dsgd", "lr": 1e4}])
    command = [*THINWIRE, "run", experiment, "--out", tmp_path / "out"]
    ranks = [start_rank(command, rank, 2, tmp_path / "store") for rank in range(2)]
    ranks[1].wait(400)
    had_report = (tmp_path / "out" / "report.html").exists()
    assert ([status for status, _ in wait_for(ranks)], had_report) == ([1, 1], True)


def test_a_folder_in_use_on_any_host_stops_all_and_a_killed_run_leaves_no_lock(experiment, tmp_path):
    command = [*THINWIRE, "run", experiment, "--resume", "--out"]
    other = start_rank([*command, tmp_path / "b", "--set", "steps=100000000"], 0, 1, None)
    try:
        other.stderr.readline()  # training has begun
        ranks = [start_rank([*command, tmp_path / host], rank, 2, tmp_path / "store") for rank, host in enumerate("ab")]
        (status, errors), (other_status, _) = wait_for(ranks)
    finally:
        other.kill()
        other.communicate()
    assert (status, other_status) == (2, 2)
    assert f"rank 1: another thinwire is writing to {tmp_path / 'b'}" in errors
    train_file(experiment, out=tmp_path / "b", overwrite=True)
    assert_like_the_simulator(experiment, tmp_path / "b")


def test_processes_are_refused_on_windows(cli, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr("thinwire.transport.launch.sys", SimpleNamespace(platform="win32"))
    status, _, errors = cli("run", experiment, "--out", tmp_path / "out", "--processes", 2)
    assert (status, "--processes does not work on Windows" in errors) == (2, True)


def test_ranks_name_the_key_that_differs(experiment, tmp_path):
    commands = [
        [*THINWIRE, "run", experiment, "--out", tmp_path / "out", "--set", f"method.1.lr={lr}"] for lr in (1, 2)
    ]
    first, second = wait_for(
        [start_rank(command, rank, 2, tmp_path / "store") for rank, command in enumerate(commands)]
    )
    assert (first[0], second[0]) == (2, 2)
    assert "ranks differ in method.1.lr: 1.0 at rank 0, 2.0 at rank 1" in first[1]


def test_hosts_that_share_no_disk_resume_with_their_ranks_changed(experiment, tmp_path):
    for attempt, (hosts, steps) in enumerate([("ab", 40), ("cba", 60)]):
        commands = [
            [*THINWIRE, "run", experiment, "--out", tmp_path / host, "--resume", "--set", f"steps={steps}"]
            for host in hosts
        ]
        ranks = [
            start_rank(command, rank, len(hosts), tmp_path / str(attempt)) for rank, command in enumerate(commands)
        ]
        assert [status for status, _ in wait_for(ranks)] == [0] * len(hosts)
    assert read_results(tmp_path / "c").rows[:5] == read_results(tmp_path / "a").rows[:5]
    assert_like_the_simulator(experiment, tmp_path / "c")


def test_torchrun_restarts_from_the_checkpoint(experiment, tmp_path):
    command = torchrun(2, "--max-restarts", 1, "-m", "thinwire", "run", experiment, "--out", tmp_path / "out")
    finish(command, env=os.environ | {"FAULT": "kill 1 25"})
    assert_like_the_simulator(experiment, tmp_path / "out")


def test_sites_read_their_own_files_and_listen_on_loopback(tmp_path, no_report):
    generator = np.random.default_rng(0)
    for site, labels in enumerate(["ab", "abc", "bc"]):
        rows = [f"{generator.normal(site)},{generator.choice(['red', 'blue'][site % 2 :])},{y}" for y in labels * 9]
        (tmp_path / f"site-{site}.csv").write_text("\n".join(["size,colour,label", *rows]))
    data = {"source": "site-{agent}.csv", "agents": 3, "standardize": True, "test_share": 0.25}
    methods = [{"name": "docom", "lr": 0.1, "compressor": "rand-k:4"}, {"name": "cfgd-2", "batch_size": 4}]
    settings = {"steps": 100, "dtype": "float64", "worst_agent": True, "model": {"name": "softmax"}}
    experiment = write_experiment(tmp_path, data=data, method=methods, **settings)
    expected = train_file(experiment)
    for size, blocks in ((2, ["01", "2"]), (3, "012")):
        ranks, addresses = [], set()
        for rank, sites in enumerate(blocks):
            (host := tmp_path / f"host-{size}-{rank}").mkdir()
            for name in (experiment.name, *(f"site-{site}.csv" for site in sites)):
                shutil.copy(tmp_path / name, host)
            command = [*THINWIRE, "run", host / experiment.name, "--out", host / "out"]
            ranks.append(start_rank(command, rank, size, tmp_path / f"store-{size}"))
        ranks[0].stderr.readline()  # training has begun
        addresses |= {link.laddr.ip for link in psutil.Process(ranks[0].pid).net_connections()}
        assert ([status for status, _ in wait_for(ranks)], addresses) == ([0] * size, {"127.0.0.1"})
        results = read_results(tmp_path / f"host-{size}-0" / "out")
        require_same_metrics(expected.rows, results.rows, f"on {size} sites")
        assert results.summary["data"]["classes"] == ["a", "b", "c"]
        assert results.summary["methods"]["docom"]["runs"][0]["evaluation_bytes_per_agent"] > 0


@pytest.mark.parametrize(("payload", "cause"), [(b"short", "5 bytes instead of 8"), (b"\xff" * 8, "not finite")])
def test_a_damaged_message_names_its_sender(payload, cause):
    from thinwire.compressors import make_compressor
    from thinwire.transport.collectives import Collectives

    network = tw.Network(
        NetworkPlan(2, None, tw.Context(((4,),), torch.float32), torch.device("cpu"), 0), Collectives()
    )
    channel = Channel(network.traffic, "stream", make_compressor("rand-k:2"), network.context)
    with pytest.raises(tw.RunError, match=f"agent 7 sent a damaged message.*{cause}"):
        list(channel.unpack(payload, [7], step=1, purpose=16))
