"""Whole jobs, from the command to the report: a small one, the same beside a busy core, and a sweep.

    python benchmarks/whole_job.py [small] [busy] [sweep]

Each figure is a ratio of medians, whose two sides are timed in turn. The small job is the first of `docs/guide.md`.
"""

import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
SWEEP = """
steps = 15000
[data]
source = "digits"
agents = 10
partition = "by-class"
[model]
name = "mlp"
[network]
topology = "ring"
[[method]]
name = "docom"
lr = { sweep = [0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.12] }
"""


def seconds_of(*arguments, **variables):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | variables, capture_output=True, check=True)
    return time.perf_counter() - began


def run(file, *options, **variables):
    """Return the seconds of the whole command, and those of its training."""
    out = file.with_suffix("")
    whole = seconds_of("-m", "thinwire", "run", file, "--out", out, "--overwrite", *options, **variables)
    with (out / "metrics.csv").open() as metrics:
        at_the_end = {row["method"]: float(row["seconds"]) for row in csv.DictReader(metrics)}
    return whole, sum(at_the_end.values())


def compare(title, ours, other, repeats):
    pairs = [(ours(), other()) for _ in range(repeats)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"{title}: {first:.3g} s against {second:.3g} s, or {first / second:.2f} times", flush=True)


@contextmanager
def busy_core():
    other_job = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        other_job.kill()
        other_job.wait()


def guides_job(folder):
    guide = (ROOT / "docs" / "guide.md").read_text("utf-8")
    file = folder / "patients.toml"
    file.write_text(
        re.search(r"# patients.toml.*?(?=```)", guide, re.DOTALL)[0].replace("examples/", f"{ROOT}/examples/")
    )
    run(file)  # which may compile
    return file


def small(folder):
    file = guides_job(folder)
    compare(
        "the guide's job, against importing PyTorch", lambda: run(file)[0], lambda: seconds_of("-c", "import torch"), 9
    )


def busy(folder):
    def training(file, *options):
        return run(file, "--no-report", *options)[1]

    def beside_another_job(*arguments):
        with busy_core():
            return training(*arguments)

    jobs = {
        "the guide's training": [guides_job(folder)],
        "1,000 steps of examples/mnist.toml": [folder / "mnist.toml", "--set", "steps=1000"],
    }
    (folder / "mnist.toml").write_text((ROOT / "examples" / "mnist.toml").read_text("utf-8"))
    for name, job in jobs.items():
        title = f"{name} beside a busy core, against idle cores"
        compare(title, lambda job=job: beside_another_job(*job), lambda job=job: training(*job), 3)


def sweep(folder):
    file = folder / "sweep.toml"
    file.write_text(SWEEP)
    run(file, "--set", "steps=10")
    title = "a sweep of 8 runs in turn on one thread, against the default"
    compare(title, lambda: run(file, "--jobs", 1, OMP_NUM_THREADS="1")[0], lambda: run(file)[0], 1)


if __name__ == "__main__":
    # Let Python cache thinwire's bytecode, as pip does for PyTorch's. Many containers turn that off.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    parts = {part.__name__: part for part in (small, busy, sweep)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
