"""The time spent saving, for runs with more and more evaluations.

python benchmarks/saving.py [EVALUATIONS...]
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from thinwire.experiments.experiment import make_experiment
from thinwire.experiments.jobs import make_job
from thinwire.training.checkpoints import Checkpoints
from thinwire.training.outputs import Outputs
from thinwire.transport.collectives import Collectives

CHECKPOINT_EVERY = 100
EXPERIMENT = {
    "eval_every": 1,
    "checkpoint_every": CHECKPOINT_EVERY,
    "data": {"source": "breast-cancer", "agents": 4, "standardize": True},
    "model": {"name": "logistic", "l2": 0.01},
    "network": {"topology": "ring"},
    "method": [{"name": "docom", "lr": 0.01}],
}


def timing(kind, name, times):
    def timed(*arguments, method=getattr(kind, name)):  # noqa: B008
        begin = time.perf_counter()
        method(*arguments)
        times.append(time.perf_counter() - begin)

    return patch.object(kind, name, timed)


def seconds_saving(evaluations):
    """In checkpoints, and in `metrics.csv` and `summary.json`."""
    checkpoints, results = [], []
    experiment = make_experiment(EXPERIMENT | {"steps": evaluations}, Path(__file__))
    with (
        tempfile.TemporaryDirectory() as out,
        closing(make_job(experiment, Collectives(), Path(out))) as job,
        timing(Checkpoints, "save", checkpoints),
        timing(Outputs, "add", results),
        timing(Outputs, "flush", results),
    ):
        job.check_start()
        list(job.train())
    return sum(checkpoints), sum(results)


if __name__ == "__main__":
    print(f"A checkpoint every {CHECKPOINT_EVERY} evaluations")
    for evaluations in map(int, sys.argv[1:] or (2000, 5000, 10000, 20000)):
        checkpoints, results = seconds_saving(evaluations)
        each = 1e6 * (checkpoints + results) / evaluations
        print(
            f"{evaluations:>7,}: checkpoints {checkpoints:.3f} s, results {results:.3f} s, {each:.0f} µs an evaluation"
        )
