"""What several test files share."""

import doctest
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

import pytest
import tomli_w
import torch
from forking import ISOLATED

import thinwire as tw
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import make_job
from thinwire.teams.cluster import Cluster
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.tasks import make_task
from thinwire.transport.collectives import Collectives

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests" / "vectors" / "tiny.libsvm"
THINWIRE = [sys.executable, "-m", "thinwire"]


def write_experiment(folder, **changes):
    """A small experiment file. A table in `changes` is laid over the default one."""
    document = {
        "steps": 20,
        "eval_every": 10,
        "data": {"source": str(TINY), "agents": 5},
        "model": {"name": "logistic", "l2": 0.01},
        "network": {"topology": "ring"},
        "method": [{"name": "docom", "lr": 0.05, "batch_size": 4, "compressor": "top-k:3"}],
    }
    for key, value in changes.items():
        document[key] = (
            document[key] | value if isinstance(value, dict) and isinstance(document.get(key), dict) else value
        )
    path = folder / "experiment.toml"
    path.write_text(tomli_w.dumps({key: value for key, value in document.items() if value is not None}))
    return path


def train_file(path, *assignments, case="", out=None, **options):
    job = make_job(load_experiments(path, assignments)[case], Collectives(), out, **options)
    with closing(job):
        job.check_start()
        job.models = [model for *_, model in job.train()]
    return job


def make_instance(problem, graph="ring", dtype=torch.float64, seed=0, conditions=None, **settings):
    task = make_task(problem, Collectives(), seed, dtype)
    return Instance(
        task, tw.Graph(graph, task.agents), RunSettings(**{"steps": 100, **settings}), seed, Cluster(), conditions
    )


def start_run(method, instance):
    return Run(instance.prepare(method), instance)


def assert_example_runs(documented, names):
    """The docstring has an example, which passes with these global names."""
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, documented.__name__, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > outcome.failed == 0


def timeless(rows):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def finish(command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@cache
def _can_isolate():
    command = ["unshare", "--net", "--map-root-user", "ip", "link", "set", "lo", "up"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True, check=False).returncode == 0


def isolated(*command):
    """The command in a network namespace of its own, as torchrun listens on every interface."""
    if not _can_isolate():
        pytest.skip("needs network namespaces and iproute2")
    return [*ISOLATED, *map(str, command)]


@contextmanager
def linked_hosts(others=1):
    """What to put before a command to run it in each of some namespaces. The first has a wire to each of the others.

    On `wireK` it is 10.9.K.1, and the other end 10.9.K.2. It forwards nothing.
    """
    with ExitStack() as keepers:

        def keep(*namespace):
            command = [*namespace, "sh", "-c", "ip link set lo up && echo && exec cat"]
            keeper = keepers.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            keeper.stdout.readline()
            return keeper.pid, ["nsenter", "--target", str(keeper.pid), "--user", "--net", "--preserve-credentials"]

        hosts = [keep(*isolated())[1]]
        for k in range(others):
            pid, other = keep(*hosts[0], "unshare", "--net")
            finish([*hosts[0], *f"ip link add name wire{k} type veth peer name wire{k} netns {pid}".split()])
            for end, host in enumerate((hosts[0], other), 1):
                finish([*host, "sh", "-c", f"ip address add 10.9.{k}.{end}/24 dev wire{k} && ip link set wire{k} up"])
            hosts.append(other)
        yield hosts


def torchrun(processes, *arguments):
    options = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1"]
    return isolated(sys.executable, "-m", "torch.distributed.run", *options, *arguments)


def start_rank(command, rank, size, store, **environment):
    """One rank on loopback, as `--processes` would start it, for tests that give each rank its own command."""
    team = {"RANK": str(rank), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo", **environment}
    if store:
        team["THINWIRE_STORE"] = str(store)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(list(map(str, command)), env=os.environ | team, text=True, **pipes)


def wait_for(ranks):
    """Each rank's exit status and errors."""
    try:
        return [(rank.wait(400), rank.stderr.read()) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
