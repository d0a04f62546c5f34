"""Accuracy against ε: heart disease at four real sites on this machine, and MNIST with one digit at each of ten agents.

    python benchmarks/private_accuracy.py heart FOLDER
    python benchmarks/private_accuracy.py mnist

The folder holds the four `processed.*.data` files of the UCI Heart Disease data set. The noise is secret, so no two
calls give the same figures.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import heart
from sklearn.metrics import accuracy_score, roc_auc_score

import thinwire as tw
from thinwire.experiments.experiment import make_experiment
from thinwire.experiments.jobs import make_instance
from thinwire.teams.cluster import Cluster
from thinwire.training.run import Run

RUNS = 5
EPSILONS = (0.5, 1, 3, 8, None)
LEAST_AUC = 0.83
LEAST_ACCURACY = 0.88

HEART = {
    "steps": 40,
    "data": heart.EXPERIMENT["data"],
    "model": {"name": "softmax", "weighting": "size"},
    "method": [{"name": "gnsd", "batch_size": "full", "lr": 1}],
}
MNIST = {
    "steps": 300,
    "data": {"source": "mnist", "agents": 10, "partition": "by-class"},
    "model": {"name": "softmax"},
    "network": {"topology": "ring"},
    "method": [{"name": "docom", "compressor": "top-k:10%", "batch_size": 300, "lr": 0.5, "beta": 0.1}],
}


def with_budget(experiment: dict, epsilon: float | None, delta: float) -> dict:
    return experiment | {"privacy": {"epsilon": epsilon, "delta": delta}} if epsilon else experiment


def heart_run(folder: Path, epsilon: float | None) -> tuple[float, float]:
    """Train at four sites with new ledgers, and return the accuracy and the AUC of their model on all test rows."""
    for hospital in heart.HOSPITALS:
        shutil.rmtree(folder / hospital, ignore_errors=True)
    heart.train(folder, with_budget(HEART, epsilon, delta=1e-4))
    test = heart.test_rows(folder)
    answers = tw.load(folder / heart.HOSPITALS[0]).predict(test)
    accuracy = accuracy_score(test["disease"], answers["prediction"].astype(int))
    return accuracy, roc_auc_score(test["disease"], answers["probability_1"])


def mnist_run(epsilon: float | None, seed: int) -> float:
    """Simulate one run, and return the test accuracy of the agents' mean model."""
    experiment = make_experiment(with_budget(MNIST, epsilon, delta=1e-5), Path(__file__))
    instance = make_instance(experiment, seed, Cluster(None))
    run = Run(instance.prepare(experiment.methods[0]), instance)
    while run.step < MNIST["steps"]:
        run.advance(pause_every=MNIST["steps"])
    return run.evaluate()["test_accuracy"]


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def mnist_passes() -> bool:
    means = {}
    for epsilon in EPSILONS:
        accuracies = [mnist_run(epsilon, seed) for seed in range(RUNS)]
        print(f"ε = {epsilon}: accuracy {spread(accuracies)}", flush=True)
        means[epsilon] = statistics.mean(accuracies)
    return means[1] >= LEAST_ACCURACY


def heart_passes(raw: Path) -> bool:
    means = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        heart.split_as_flamby(raw, folder)
        heart.write_ring(folder)
        for epsilon in EPSILONS:
            runs = [heart_run(folder, epsilon) for _ in range(RUNS if epsilon else 1)]
            accuracies, aucs = map(list, zip(*runs, strict=True))
            print(f"ε = {epsilon}: accuracy {spread(accuracies)}, AUC {spread(aucs)}", flush=True)
            means[epsilon] = statistics.mean(aucs)
    return means[1] >= LEAST_AUC


def main() -> None:
    match sys.argv[1:]:
        case ["heart", raw]:
            passes = heart_passes(Path(raw))
        case ["mnist"]:
            passes = mnist_passes()
        case _:
            sys.exit(__doc__)
    sys.exit(0 if passes else 1)


if __name__ == "__main__":
    main()
