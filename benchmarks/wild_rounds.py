"""Apply the sites' rule for wild rounds to simulated runs, and count its alarms.

    python benchmarks/wild_rounds.py [examples] [papers] [grid] [sizes] [mistakes]

Each agent gets the gauge that it would have at a site, and is compared with every other agent, neighbour or not. A
run's *closeness* is the largest share of a limit that any agent reached, so above 1 is an alarm. An alarm is false if
the run went on to finish. The script exits with 1 if there is a false alarm, or if a mistake raises none.

`examples` and `papers` run each experiment with its first seed, the papers in their quick forms. `grid` is a seeded
sample of `stability.py`. In `sizes` one agent has 20 times the others' rows, and in `mistakes` too large an `lr`.
"""

import argparse
import random
import sys
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import stability
import torch
from sklearn.datasets import load_digits

import thinwire as tw
from thinwire.exchange.soundness import RUNAWAY, Extremes, Gauge
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import make_job
from thinwire.experiments.papers import PAPERS
from thinwire.experiments.papers.reproduction import load_paper
from thinwire.training.sampled_part import SampledPart
from thinwire.transport.collectives import Collectives

EXAMPLES = Path(__file__).parents[1] / "examples"
GRID_SAMPLE = 60


class Gauges:
    """Stands in for one site's gauge. It measures all agents at once and exactly, and lets a real gauge judge each."""

    def __init__(self, weights):
        self.closeness = 0.0
        self._extremes = torch.zeros(3, len(weights), dtype=torch.float64)
        self._gauges = [Gauge() for _ in weights]
        for gauge, weight in zip(self._gauges, weights, strict=True):
            gauge.weight = weight
            gauge.heaviest = max(weights)

    def start_at(self, rows):
        self._last = rows[0].clone()
        self._note(length=self._last.norm(dim=-1))

    def note_flow(self, rows):
        self._last += rows[0]

    @contextmanager
    def gossiping(self, rows):
        self._last -= rows[0]
        yield
        self._last += rows[0]

    def note_point(self, rows):
        (point,) = rows
        self._note(move=(point - self._last).norm(dim=-1), length=point.norm(dim=-1))
        self._last = point.clone()

    def note_move(self, rows):
        self._note(move=rows.norm(dim=-1))

    def note_tracker(self, rows):
        self._note(tracker=rows[0].norm(dim=-1))

    def note_other(self, rows):
        pass

    def _note(self, move=0.0, tracker=0.0, length=0.0):
        extremes = torch.zeros_like(self._extremes)
        extremes[0], extremes[1], extremes[2] = move, tracker, length
        extremes = extremes.nan_to_num(RUNAWAY).maximum(self._extremes)
        # A longer point only raises the limits.
        has_grown = not torch.equal(extremes[:2], self._extremes[:2])
        self._extremes = extremes
        if has_grown:
            for gauge, own in zip(self._gauges, extremes.T.tolist(), strict=True):
                gauge.extremes = Extremes(*own)
            moves, trackers, move_limits, tracker_limits = zip(*(each.reading for each in self._gauges), strict=True)
            self.closeness = max(self.closeness, max(moves) / min(move_limits), max(trackers) / min(tracker_limits))


class Watch:
    """Gives every run its gauges."""

    def __init__(self):
        self.newest = None

    def start(self, part, network, start=SampledPart.start):
        instance = part._instance
        self.newest = Gauges(instance.objective.weights.tolist())
        # The team has the gauge only while the method starts, so that it judges nothing itself.
        with patch.object(instance.team, "gauge", self.newest):
            start(part, network)


def of_experiments(experiments, watch):
    for case, experiment in experiments.items():
        experiment.settings.__dict__["seeds"] = experiment.settings.seeds[:1]
        with closing(make_job(experiment, Collectives(), None)) as job:
            job.check_start()
            for run_id, model in job.train():
                yield f"{experiment.path.stem} {case} {run_id.label}", model is not None, watch.newest.closeness


def examples(watch):
    for path in sorted(EXAMPLES.glob("*.toml")):
        yield from of_experiments(load_experiments(path), watch)


def papers(watch):
    for paper in PAPERS.values():
        yield from of_experiments(load_paper(paper, True, (), ()), watch)


def of_problem(name, problem, method, graph, steps, watch):
    result = tw.run(problem, method, graph, steps=steps, eval_every=steps)
    return name, result.status == "finished", watch.newest.closeness


def grid(watch):
    methods = list(stability.defaults(stability.GOSSIP, stability.COMPRESSORS, stability.LR))
    cells = list(product(("softmax", "mlp"), (16, 64), stability.GRAPHS, methods))
    for model, agents, graph, (name, method) in random.Random(0).sample(cells, GRID_SAMPLE):
        cell = f"{name}, {model}, {graph} of {agents}"
        try:
            yield of_problem(
                cell, stability.digits(model, agents), method, stability.graph_of(graph, agents), 300, watch
            )
        except tw.InputError:
            print(f"{cell}: refused")


def digits(sizes, model, by_class=False, **options):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[: sum(sizes)]
    order = order[labels[order].argsort(stable=True)] if by_class else order
    return tw.Problem(
        model, None, [(pixels[rows].float() / 16, labels[rows]) for rows in order.split(sizes)], **options
    )


def sizes(watch):
    methods = [tw.DoCoM(lr=0.1), tw.GNSD(lr=0.1), tw.LocalGossip(lr=0.1), tw.LocalGossip(lr=0.01, local="adamw")]
    for model, by_class, weighting, method in product(("softmax", "mlp"), (False, True), ("equal", "size"), methods):
        name = f"{method.name}, {model}, by class: {by_class}, weighting {weighting}"
        yield of_problem(name, digits([1600, 80, 80], model, by_class, weighting=weighting), method, "ring", 300, watch)


class TooFast(tw.LocalGossip):
    """The last agent's steps are `factor` times as long."""

    factor: float

    def local_update(self, s, g, t):
        update = super().local_update(s, g, t).clone()
        update[-1] *= self.factor
        return update


def mistakes(watch):
    for local, lr, factor in (("sgd", 0.3, 10), ("sgd", 0.3, 100), ("adamw", 0.003, 100)):
        method, problem = TooFast(lr=lr, local=local, factor=factor), digits([1200, 500, 97], "mlp")
        yield of_problem(f"{local} at {factor} times {lr}, first round", problem, method, "ring", 10, watch)


def main():
    groups = {group.__name__: group for group in (examples, papers, grid, sizes, mistakes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(groups), help=", ".join(groups))
    watch, faults = Watch(), 0
    with patch.object(SampledPart, "start", lambda part, network: watch.start(part, network)):
        for group in parser.parse_args().groups:
            finished = []
            for name, has_finished, closeness in groups[group](watch):
                print(f"{closeness:9.3g}  {name}" + ("" if has_finished else " (diverged)"), flush=True)
                if has_finished or group == "mistakes":
                    finished.append(closeness)
            alarms = sum(closeness > 1 for closeness in finished)
            faults += len(finished) - alarms if group == "mistakes" else alarms
            print(f"{group}: {alarms} alarms in {len(finished)} runs; from {min(finished):.3g} to {max(finished):.3g}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
