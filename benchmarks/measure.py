"""What the benchmarks share."""

import ctypes
import gc
import statistics
import time
from pathlib import Path

import psutil

from thinwire.experiments.experiment import make_experiment
from thinwire.experiments.jobs import make_instance
from thinwire.teams.cluster import Cluster
from thinwire.training.run import Run


def instance_of(source, agents, partition, model, method, ranks=None, **settings):
    data = {"source": source, "agents": agents, "partition": partition}
    document = {"steps": 10**6, "data": data, "model": model, "network": {"topology": "ring"}, "method": [method]}
    experiment = make_experiment(document | settings, Path(__file__))
    instance = make_instance(experiment, 0, Cluster(ranks))
    return instance, instance.prepare(experiment.methods[0])


def start(*workload, **settings):
    instance, method = instance_of(*workload, **settings)
    return Run(method, instance)


def milliseconds_per_step(run, steps):
    """Over the next `steps` steps, by the run's own clock."""
    seconds, end = run.stopwatch.seconds, run.step + steps
    while run.step < end:
        run.advance(pause_every=end)
    return 1000 * (run.stopwatch.seconds - seconds) / steps


def median_seconds(work, repeats=5):
    def once():
        begin = time.perf_counter()
        work()
        return time.perf_counter() - begin

    work()
    return statistics.median(once() for _ in range(repeats))


def reset_peak():
    """Returns the memory in use now. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss


def peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
