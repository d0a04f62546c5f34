"""Time and memory as agents, degree and features grow. Each case runs in a fresh process."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse
from measure import instance_of, milliseconds_per_step, peak, reset_peak, start
from sklearn.datasets import dump_svmlight_file

from thinwire.store.checkpoints import Origin
from thinwire.training import state
from thinwire.training.checkpoints import Checkpoints
from thinwire.training.run import Run

DOCOM = {"name": "docom", "lr": 0.01, "compressor": "top-k:5%"}


def agents(count):
    milliseconds_per_step(start("a9a", 10, "iid", {"name": "logistic"}, DOCOM), 2)  # loads the kernels
    idle = reset_peak()
    run = start("a9a", int(count), "iid", {"name": "logistic"}, DOCOM)
    gap, _ = run.instance.graph.spectral_gap, run.evaluate()
    time = statistics.median(milliseconds_per_step(run, 20) for _ in range(7))
    print(f"{count} agents on a ring (gap {gap:.2g}): {time:.3g} ms a step, {(peak() - idle) / 1e6:.0f} MB above idle")


def changing(count):
    events = [{"step": 3, "leave": [1]}]
    networks = {
        "fixed": {},
        "link_up 0.9": {"link_up": 0.9},
        "a departure": {"event": events},
        "one-peer turns": {"turns": "one-peer"},
        "loss, sleep and a departure": {"link_up": 0.9, "awake": 0.9, "event": events},
    }
    workload = "a9a", int(count), "iid", {"name": "logistic"}, DOCOM
    runs = {name: start(*workload, network={"topology": "ring", **keys}) for name, keys in networks.items()}
    rounds = [{name: milliseconds_per_step(run, 20) for name, run in runs.items()} for _ in range(8)]
    times = {name: statistics.median(each[name] for each in rounds[1:]) for name in runs}
    for name, run in runs.items():
        saved = sum(getattr(value, "nbytes", 0) for value in run.stepper.state_dict().values())
        figures = f"{times[name]:.3g} ms a step, {times[name] / times['fixed']:.1f}x, saves {saved / 1e6:.3g} MB"
        print(f"{count} agents on a ring, {name}: {figures}")


def degree(topology):
    model, network = {"name": "mlp"}, {"topology": topology}
    start("digits", 2, "iid", model, DOCOM).advance()  # loads the kernels
    instance, method = instance_of("mnist", 100, "iid", model, DOCOM, network=network)
    idle, unit = reset_peak(), 100 * instance.objective.size * 4
    run = Run(method, instance)
    milliseconds_per_step(run, 10)
    run.evaluate()
    with tempfile.TemporaryDirectory() as folder:
        Checkpoints(Path(folder), 100, Origin({}, {}), instance.team.reporters).save(run.snapshot())
    highest, saved = peak() - idle, sum(tensor.nbytes for tensor in state.flatten(run.state).values())
    print(f"DoCoM, 100 agents, {topology}: saves {saved / unit:.1f} d floats an agent, peaks at {highest / unit:.1f} d")


def sparse(_):
    rows = scipy.sparse.random_array((20_000, 50_000), density=0.001, format="csr", rng=np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "wide.libsvm"))
        dump_svmlight_file(rows, rows @ np.random.default_rng(1).normal(size=50_000) > 0, file)
        method = {"name": "cfgd-1", "compressor": "rand-k:50"}
        run = start(file, 20, "iid", {"name": "logistic", "l2": 1e-4}, method, steps=1000)
    time, _ = milliseconds_per_step(run, 50), run.evaluate()
    print(f"20,000 x 50,000 sparse, 20 agents, CFGD: {time:.3g} ms a step, {peak() / 1e6:.0f} MB in all")


def long_run(_):
    run = start("digits", 10, "by-class", {"name": "softmax"}, DOCOM, eval_every=100)
    used = []
    for _ in range(200):
        milliseconds_per_step(run, 100)
        run.evaluate()
        used.append(psutil.Process().memory_info().rss)
    print(f"Memory from step 2,000 to step 20,000: {(used[-1] - used[19]) / 1e6:+.1f} MB")


CASES = [
    "agents 1000",
    "agents 10000",
    "changing 1000",
    "changing 10000",
    "degree ring",
    "degree complete",
    "sparse -",
    "long_run -",
]

if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](sys.argv[2])
    else:
        for case in CASES:
            subprocess.run([sys.executable, __file__, *case.split()], check=True)
