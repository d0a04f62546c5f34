"""A run's result over all sites' rows, from one sum of their tallies. It is the `pooled` entry of `summary.json`.

Each site measures its `LocalTallies`: arrays by name, which add up. `read_sums` turns the sums into the metrics that
the simulator would give. The names say what the arrays hold, where ROWS is "train" or "test":

| Name | Holds |
|---|---|
| `ROWS/rows` | the number of rows |
| `ROWS/mean/COLUMN` | the sum of the loss, the accuracy or a user's metric, and the count that it is over |
| `ROWS/counts`, `ROWS/confusion`, `ROWS/errors` | a `Tally`'s arrays |
| `ROWS/histogram` | the scores by bin and class, for the AUC |
| `site/ROWS/AGENT/COLUMN` | one site's own result. Only that site gives the name, so its sum is the value |
| `test set/CHECKSUM` | 1, if the site's test set may be one that all have a copy of |

A simulation of agents that train alone has no one model to measure, so it takes this way too.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels.random import seeded
from thinwire.metrics.assessment import MOST_SITES, of_classes, of_sites, site_entry, site_scores
from thinwire.metrics.auc import areas_of_histogram, fixed_histogram, mean_area
from thinwire.metrics.evaluation import sums_and_counts
from thinwire.metrics.intervals import intervals
from thinwire.metrics.tallies import Tally, new_tally
from thinwire.objectives.sampled import SampledObjective, Scores
from thinwire.objectives.shards import Pool, Shards, tensors_in
from thinwire.transport.tensors import checksum

Arrays = dict[str, np.ndarray]
AddUp = Callable[[Arrays], Arrays]
"""Returns the sums of each array over all sites."""

AUC_TOLERANCE = 0.002
ROWS_COMPARED = 8
PREFIXES = {"train": "", "test": "test_"}
"""For each kind of rows, how its columns begin."""


class SitesChangedError(Exception):
    """A further sum is over other sites than the first was."""


class LocalTallies:
    """What the local agents add to a pooled result.

    Args:
        x, buffers: the model of all, or with a row for each local agent, their own models.
        are_own_models: whether the sites' models differ.
    """

    def __init__(self, objective: SampledObjective, x: Tensor, buffers: Tensor, are_own_models: bool) -> None:
        self.task = objective.task
        self.are_own_models = are_own_models
        self.arrays: Arrays = {}
        self.tallies = {rows: new_tally(objective) for rows in PREFIXES}
        self._objective = objective
        self._x = x.expand(len(objective.local), -1)
        self._buffers = buffers.expand(len(objective.local), -1)

        task = self.task
        self._add_objective(self._add_means("train", task.train))
        lists_training_rows = task.test is None or (task.shared_test and not are_own_models)
        if task.named_metrics or lists_training_rows:
            self._add_tallies("train", task.train, lists_training_rows)
        if task.test:
            self._add_means("test", task.test)
            self._add_tallies("test", task.test, lists_sites=True)
            if task.shared_test:
                self.arrays[f"test set/{self._checksum_of(task.test)}"] = np.array(len(objective.local))

    def _add_means(self, rows: str, shards: Shards) -> Scores:
        scores = self._objective.scores(self._x, self._buffers, test=rows == "test")
        everyone = np.ones(len(self._x), bool)
        for column, pair in sums_and_counts(scores, shards.sizes, everyone, prefix="").items():
            self.arrays[f"{rows}/mean/{column}"] = np.array(pair)
        self.arrays[f"{rows}/rows"] = np.array(np.broadcast_to(shards.sizes, len(self._x)).sum())
        return scores

    def _add_objective(self, scores: Scores) -> None:
        """Replace the training loss by the objective `f`, in which each agent counts by its weight."""
        objective = self._objective
        own_objectives = scores.sums["loss"] / objective.sizes + objective.penalty(self._x).cpu().numpy()
        self.arrays["train/mean/loss"] = np.array([objective.weights @ own_objectives, objective.weights.sum()])

    def _add_tallies(self, rows: str, shards: Shards, lists_sites: bool) -> None:
        whole = self.tallies[rows]
        for place, agent in enumerate(self._objective.local):
            shard = place % len(shards.sizes)  # all agents may share one test set
            if not shards.sizes[shard]:
                continue
            own = new_tally(self._objective)
            model = self._x[place], self._buffers[place]
            for _, outcome in self._objective.outcomes(*model, shards, range(shard, shard + 1)):
                own.add(outcome)
                whole.add(outcome)
            if lists_sites and self.task.agents <= MOST_SITES:
                for column, value in site_scores(own, int(shards.sizes[shard]), self.task).items():
                    self.arrays[f"site/{rows}/{agent}/{column}"] = np.array(value)

        counted = {"counts": whole.counts, "errors": whole.errors}
        if rows == "test" or self.task.test is None:
            counted["confusion"] = whole.confusion
        if whole.ranked:
            counted["histogram"] = fixed_histogram(*whole.scores_by_class(whole.counts.shape[1]))
        self.arrays |= {f"{rows}/{name}": array for name, array in counted.items() if array.size}

    def _checksum_of(self, test: Shards) -> int:
        """Tell a test set from others. A `Dataset` is known by its size and by rows from all over it."""
        if isinstance(test, Pool):
            return test.checksum(0)
        size = int(test.sizes[0])
        with seeded(0, torch.device("cpu")):  # it may augment at random
            batch = test.take(0, np.linspace(0, size - 1, min(size, ROWS_COMPARED)).astype(int))
        return zlib.crc32(str([size, *map(checksum, tensors_in(batch))]).encode())


def read_sums(sums: Arrays, ours: LocalTallies, names: Mapping[int, str], add_up: AddUp) -> dict[str, Any]:
    """Return the pooled metrics by column, and their `assessment`.

    Args:
        sums: those of all sites' shares, `ours` among them.
        names: of the agents in the sums, if they have any.
        add_up: for the rare case that the AUC needs further sums. It may raise `SitesChangedError`.
    """
    task = ours.task
    test_sets = _under("test set/", sums)
    is_one_test_set = len(test_sets) == 1
    copies = int(sum(test_sets.values())) if is_one_test_set else 1  # it counts once, however many sites have it
    assessed = "test" if "test/rows" in sums else "train"

    pooled: dict[str, Any] = {}
    assessment = {}
    for rows, prefix in PREFIXES.items():
        arrays = _under(f"{rows}/", sums)
        if not arrays:
            continue
        tally = _as_tally(arrays, copies if rows == "test" else 1)
        metrics = _means(arrays) | _named(tally, arrays, ours, rows, add_up)
        metrics = {column: value for column, value in metrics.items() if math.isfinite(value)}
        pooled[f"{prefix}rows"] = int(arrays["rows"]) // (copies if rows == "test" else 1)
        if rows == assessed:
            assessment = of_classes(tally.counts, tally.confusion, task.positive, on_test=rows == "test")
            metrics |= intervals_of(metrics, tally.counts[0], task.named_metrics) if assessment else {}
        pooled |= {prefix + column: value for column, value in metrics.items()}

    # One model on one test set does the same at every site, so the sites are then listed by their training rows.
    sites_on_test = assessed == "test" and (copies == 1 or ours.are_own_models)
    by_site = _sites(_under("site/test/" if sites_on_test else "site/train/", sums), names)
    return pooled | {"assessment": assessment | of_sites(by_site, sites_on_test)}


def intervals_of(metrics: Mapping[str, Any], labels: np.ndarray, named: Mapping[str, str]) -> dict[str, Any]:
    """Return the intervals of these metrics. A user's own metric may be called "auc" too, and has none."""
    built_in = [column for column in metrics if column == "accuracy" or named.get(column) == column]
    return intervals({column: metrics[column] for column in built_in}, labels)


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _as_tally(arrays: Arrays, copies: int) -> Tally:
    counted = {name: np.rint(arrays[name] / copies).astype(int) for name in ("counts", "confusion") if name in arrays}
    nothing = np.zeros(0)
    return Tally(
        counts=counted.get("counts", nothing),
        confusion=counted.get("confusion", nothing),
        errors=arrays.get("errors", nothing),
    )


def _means(arrays: Arrays) -> dict[str, float]:
    return {column: float(total / count) for column, (total, count) in _under("mean/", arrays).items() if count}


def _named(tally: Tally, arrays: Arrays, ours: LocalTallies, rows: str, add_up: AddUp) -> dict[str, float]:
    named = ours.task.named_metrics
    of_counts = {column: name for column, name in named.items() if name != "auc"}
    metrics = tally.metrics(of_counts, ours.task.positive, total=lambda already_summed: already_summed)
    if "histogram" in arrays and np.count_nonzero(arrays["counts"][0]) > 1:
        auc = _auc(arrays["histogram"], arrays["counts"][0], ours.tallies[rows], add_up)
        metrics |= {column: auc for column, name in named.items() if name == "auc"}
    return metrics


def _auc(histogram: np.ndarray, labels: np.ndarray, our_tally: Tally, add_up: AddUp) -> float:
    """Return the AUC from the histogram. Where scores crowd into a few of its bins, the sites take `areas` instead.

    The result is NaN if a score is.
    """
    if histogram[0].sum() < labels.sum():
        return math.nan
    by_class, errors = areas_of_histogram(histogram)
    if mean_area(errors, labels) <= AUC_TOLERANCE:
        return mean_area(by_class, labels)
    return our_tally.auc(labels, lambda ours: add_up({"bins": ours})["bins"])


def _sites(arrays: Arrays, names: Mapping[int, str]) -> list[dict[str, Any]]:
    """Return an entry for each site, from arrays that are named `AGENT/COLUMN`."""
    entries: dict[int, dict[str, Any]] = {}
    for name, array in arrays.items():
        agent, _, column = name.partition("/")
        entries.setdefault(int(agent), site_entry(int(agent), names))[column] = array.tolist()
    return [entries[agent] for agent in sorted(entries)]
