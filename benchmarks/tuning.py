"""`thinwire tune`, given only the method and its compressor, against the best point of the grid in `grid.toml`.

    python benchmarks/tuning.py digits|fashion-mnist [TRIALS]

By default the search gets as many trials as the grid has points. It has no limit of time, so its result repeats.
"""

import sys
import tempfile
from pathlib import Path

from thinwire.experiments.experiment import load_experiments, make_experiment
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.tuning import tune_experiment
from thinwire.report import Target
from thinwire.training.run import Run

A_DAY = 86_400


def grid(experiment):
    """Each point runs until it has sent as much as the best so far."""
    instance, target, best = make_instance(experiment, 0), Target.parse(experiment.report.target), float("inf")
    for method in experiment.methods:
        run, row = Run(instance.prepare(method), instance), {"bytes_per_agent": 0}
        while not (run.is_over or target.met_by(row) or row["bytes_per_agent"] >= best):
            run.advance()
            row = run.measure(target.column) if run.evaluation_is_due else row
        best = min(best, row["bytes_per_agent"]) if target.met_by(row) else best
        outcome = "reached" if target.met_by(row) else "diverged" if run.divergence else "not reached"
        print(f"{run.label}: {outcome} at {row['bytes_per_agent'] / 1e6:.3g} MB", flush=True)
    return best


if __name__ == "__main__":
    name = sys.argv[1]
    experiment = load_experiments(Path(__file__).with_name("grid.toml"), wanted=[name])[name]
    trials = int(sys.argv[2]) if sys.argv[2:] else len(experiment.methods)
    untuned = experiment.document | {"method": [{"name": "docom", "compressor": "top-k:5%", "lr": 0.03}]}
    with tempfile.TemporaryDirectory() as out:
        table = tune_experiment(make_experiment(untuned, experiment.path), Path(out), A_DAY, trials, "bytes", False)
    print("tune:", dict(zip(table.header, table.rows[0], strict=True)), flush=True)
    print(f"best of the grid: {grid(experiment) / 1e6:.3g} MB")
