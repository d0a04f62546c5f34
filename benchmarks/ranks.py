"""One rank's CPU time and memory for a step of DoCoM on MNIST, against the simulator's for one agent on one thread.

python benchmarks/ranks.py [PROCESSES]
"""

import statistics
import sys
import time

import torch
from measure import milliseconds_per_step, peak, reset_peak, stage_of
from speed import DOCOM, MNIST

from thinwire.training.run import Run
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.launch import is_launched, launch

STEPS = 100


def measure(team):
    """The CPU time of a step in ms, with Gloo's threads, and the peak and the estimate in floats, all for one agent."""
    stage, method = stage_of(*MNIST, {"name": "mlp", "l2": 1e-4}, DOCOM, team=team)
    milliseconds_per_step(Run(method, stage), 5)  # loads the kernels
    agents, times = len(stage.objective.local), []
    idle, unit = reset_peak(), 4 * agents * stage.objective.size
    run = Run(method, stage)
    for _ in range(5):
        if len(times) == 1:  # after the first gradient, whose activations on a whole shard are no part of a step
            reset_peak()
        begin = time.process_time()
        milliseconds_per_step(run, STEPS)
        times.append(1000 * (time.process_time() - begin) / STEPS / agents)
    return statistics.median(times), (peak() - idle) / unit, stage.memory_needed(method) / unit


if __name__ == "__main__":
    torch.set_num_threads(1)
    if is_launched():
        team = Collectives(connect(300))
        cpu, memory, estimate = map(max, zip(*team.gather(measure(team)), strict=True))
        if team.leads:
            print(f"The worst of {team.size} ranks: {cpu:.2f} ms; it peaks at {memory:.1f} d of {estimate:.1f} d")
    else:
        print("The simulator: {:.2f} ms an agent; it peaks at {:.1f} d of {:.1f} d".format(*measure(Collectives())))
        sys.exit(launch([sys.executable, __file__], int(sys.argv[1]) if sys.argv[1:] else 10))
