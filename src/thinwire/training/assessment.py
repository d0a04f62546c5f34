"""A closer look at a run's final model: which classes it confuses, and how it does at each site."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.objectives.sampled import SampledObjective
from thinwire.objectives.tally import OF_NUMBERS, Tally, sum_of
from thinwire.transport.collectives import Collectives

MOST_SITES = 100


def pooling(team: Collectives) -> Callable[[np.ndarray], np.ndarray]:
    return lambda ours: sum_of(map(np.array, team.gather(ours.tolist()))) if team.size > 1 else ours


def tally_of(objective: SampledObjective, x: Tensor, buffers: Tensor, test: bool, team: Collectives) -> Tally:
    """Of this process's part of the rows. The one test set of all falls to rank 0."""
    return _tallies(objective, x, buffers, test, team, by_site=False)[0]


def assess(objective: SampledObjective, x: Tensor, buffers: Tensor, team: Collectives, agents: int) -> dict[str, Any]:
    """On test rows if there are any, as `summary.json` holds it. It is empty if the outputs have no known meaning."""
    task, total, found = objective.task, pooling(team), dict[str, Any]()
    is_tested, lists_sites = task.test is not None, agents <= MOST_SITES
    has_own_rows = not (is_tested and task.shared_test)
    whole, sites = _tallies(objective, x, buffers, is_tested, team, by_site=lists_sites and has_own_rows)
    counts, confusion = total(whole.counts), total(whole.confusion)
    if counts.size and counts.any():
        labels, _, right = counts
        found = {"rows": "test" if is_tested else "training", "labels": int(labels.sum()), "right": int(right.sum())}
        found |= {"commonest": int(labels.argmax()), "commonest_labels": int(labels.max())}
        found |= {"confusion": confusion.tolist()} if confusion.size else {}
        found |= {"positive": task.positive} if len(labels) == 2 else {}
    if lists_sites:
        sites = sites if has_own_rows else _tallies(objective, x, buffers, False, team, by_site=True)[1]
        rows = "test" if is_tested and has_own_rows else "training"
        names = {"accuracy": "accuracy", **{name: name for name in OF_NUMBERS}, **task.named_metrics}
        sizes = task.test.sizes if task.test and rows == "test" else objective.sizes
        ours = [
            {"agent": objective.local[i], "rows": int(sizes[i]), **tally.metrics(names, task.positive, lambda own: own)}
            for i, tally in sites.items()
            if tally.counts.size or tally.errors.size
        ]
        found |= {"site_rows": rows, "sites": each} if (each := gather_lists(team.gather, ours)) else {}
    return found


def _tallies(
    objective: SampledObjective, x: Tensor, buffers: Tensor, test: bool, team: Collectives, by_site: bool
) -> tuple[Tally, dict[int, Tally]]:
    task, keeps_scores = objective.task, "auc" in objective.task.named_metrics.values()
    shards, is_shared = task.test if test else task.train, test and task.shared_test
    whole, sites = Tally(keeps_scores), dict[int, Tally]()
    if shards and (team.leads or not is_shared):
        for i, outcome in objective.outcomes(x, buffers, shards):
            if shards.sizes[i] and (is_shared or objective.present[i]):
                whole.add(outcome)
                if by_site:
                    sites.setdefault(i, Tally(keeps_scores)).add(outcome)
    return whole, sites
