"""One rank's CPU time and memory for a step of DoCoM on MNIST, against the simulator's for one agent on one thread.

python benchmarks/ranks.py [--agents 10] [--processes 10] [--wide]
"""

import argparse
import statistics
import sys
import time

import torch
from measure import instance_of, milliseconds_per_step, peak, reset_peak
from speed import DOCOM

from thinwire.training.run import Run
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.launch import is_launched, launch


def measure(ranks, asked):
    """The CPU time of a step in ms, with Gloo's threads, and the peak and the estimate in floats, all for one agent."""
    name, steps, more = ("own_mlp.py:wide", 3, {"initial_batch_size": 16}) if asked.wide else ("mlp", 100, {})
    instance, method = instance_of(
        "mnist", asked.agents, "by-class", {"name": name, "l2": 1e-4}, DOCOM | more, ranks=ranks
    )
    milliseconds_per_step(Run(method, instance), 5)  # loads the kernels
    agents, times = len(instance.objective.local), []
    idle, unit = reset_peak(), 4 * agents * instance.objective.size
    run = Run(method, instance)
    for _ in range(5):
        if len(times) == 1:  # after the first gradient, whose activations on a whole shard are no part of a step
            reset_peak()
        begin = time.process_time()
        milliseconds_per_step(run, steps)
        times.append(1000 * (time.process_time() - begin) / steps / agents)
    return statistics.median(times), (peak() - idle) / unit, instance.memory_needed(method) / unit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=10)
    parser.add_argument("--processes", type=int, help="by default, one for each agent")
    parser.add_argument("--wide", action="store_true", help="200 times the parameters")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    ranks = Collectives(connect(300) if is_launched() else None)
    cpu, memory, estimate = map(max, zip(*ranks.gather(measure(ranks, asked)), strict=True))
    who = f"The worst of {ranks.size} ranks" if is_launched() else "The simulator"
    if ranks.leads:
        print(f"{who}: {cpu:.2f} ms an agent; it peaks at {memory:.1f} d of {estimate:.1f} d", flush=True)
    if not is_launched():
        sys.exit(launch([sys.executable, *sys.argv], asked.processes or asked.agents))
