"""The time of a step beside a plain loop's, of evaluation, of selection and of starting. Run it on an idle machine."""

import subprocess
import sys
import time
from itertools import islice

import numpy as np
import torch
from measure import median_seconds, milliseconds_per_step, start
from plain import LOOPS

import thinwire as tw
from thinwire.compressors import make_compressor
from thinwire.training.summary import hardware

DOCOM = {"name": "docom", "lr": 0.01, "consensus_step": 0.2, "beta": 0.01, "compressor": "top-k:5%"}
MNIST = ("mnist", 10, "by-class")
WORKLOADS = {
    "mnist-docom": (100, *MNIST, {"name": "mlp", "l2": 1e-4}, DOCOM),
    "mnist-docom, own module": (100, *MNIST, {"name": "own_mlp.py:Network", "l2": 1e-4}, DOCOM),
    "synthetic-docom": (
        500,
        "leaf-synthetic",
        25,
        "by-user",
        {"name": "sigmoid-linear", "l2": 1e-4},
        DOCOM | {"batch_size": 2},
    ),
    "femnist-docom": (5, "femnist", 36, "by-user", {"name": "lenet5", "l2": 1e-4}, DOCOM | {"beta": 0.3}),
    "a9a-dsgd": (2000, "a9a", 100, "iid", {"name": "logistic"}, {"name": "dsgd", "lr": 0.1}),
    "a1a-cfgd": (2000, "a1a", 40, "iid", {"name": "logistic", "nonconvex": 0.1, "init": "unit"}, {"name": "cfgd-1"}),
}


def plain_loop(name, run):
    """The same steps in a plain loop, once the first three have given the run's point."""
    loop, first = LOOPS[run.method.name](run), run.x.clone()
    *_, theirs = islice(loop, 3)
    milliseconds_per_step(run, 3)
    if not (error := (theirs - run.x).norm() / (run.x - first).norm()) < 0.01:
        sys.exit(f"{name}: the plain loop is off by {error:.1%} of the way that the run has come")
    return loop


def plain_milliseconds(loop, steps):
    begin = time.perf_counter()
    for _ in range(steps):
        next(loop)
    return 1000 * (time.perf_counter() - begin) / steps


def steps_and_evaluation():
    runs = {name: (steps, start(*workload)) for name, (steps, *workload) in WORKLOADS.items()}
    loops, times = {name: plain_loop(name, run) for name, (_, run) in runs.items()}, {name: [] for name in runs}
    for _ in range(6):  # all take turns, so that a busy moment on the machine does not fall on one of them
        for name, (steps, run) in runs.items():
            times[name].append((milliseconds_per_step(run, steps), plain_milliseconds(loops[name], 3 + steps // 10)))
    medians = {name: np.median(pairs[1:], axis=0) for name, pairs in times.items()}
    for name, (ours, plain) in medians.items():
        print(f"{name}: {ours:.3g} ms a step, against {plain:.3g} in a plain loop: {plain / ours:.1f} times")
    evaluation = median_seconds(runs["mnist-docom"][1].evaluate)
    share = evaluation / (evaluation + 0.25 * medians["mnist-docom"][0])
    print(f"MNIST evaluation: {evaluation:.2f} s, or {share:.0%} of training and evaluation at one every 250 steps")


def selection():
    d = 11_000_000
    x, compressor, context = torch.randn(d), make_compressor("top-k:1%"), tw.Context(((d,),), torch.float32)
    magnitudes = x.abs()
    ours = median_seconds(lambda: compressor.encode(x, context))
    theirs = median_seconds(lambda: torch.topk(magnitudes, d // 100, sorted=False))
    print(f"top-k:1% of 11 million: {1000 * ours:.1f} ms with packing; torch.topk alone {1000 * theirs:.0f} ms")


def start_up():
    command = [sys.executable, "-m", "thinwire", "--help"]
    print(f"thinwire --help: {median_seconds(lambda: subprocess.run(command, capture_output=True, check=True)):.2f} s")


if __name__ == "__main__":
    print(hardware(torch.device("cpu")))
    steps_and_evaluation()
    selection()
    start_up()
