"""A closer look at a run's final model: which classes it confuses, and how it does at each site."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.metrics.intervals import intervals
from thinwire.metrics.tallies import Tally, local_outcomes, new_tally, pooling
from thinwire.objectives.problem import METRICS_OF_NUMBERS, Task
from thinwire.objectives.sampled import SampledObjective
from thinwire.transport.collectives import Collectives

MOST_SITES = 100
"""With more agents, they are not listed one by one."""


class Assessed(NamedTuple):
    assessment: dict[str, Any]
    """As `summary.json` holds it. It is empty if the model's outputs have no known meaning."""
    labels: np.ndarray
    """How many of the assessed rows each class has."""


def assess(
    objective: SampledObjective, x: Tensor, buffers: Tensor, ranks: Collectives, agents: int, names: Sequence[str]
) -> Assessed:
    """Assess one model, on test rows if there are any. `names` are those of all agents, if they have any."""
    task = objective.task
    on_test = task.test is not None
    whole, by_site = _tallies(objective, x, buffers, on_test, ranks, agents <= MOST_SITES)
    total = pooling(ranks)
    counts = total(whole.counts)
    found = of_classes(counts, total(whole.confusion), task.positive, on_test)
    labels = counts[0] if counts.size else counts
    if agents > MOST_SITES:
        return Assessed(found, labels)
    if on_test and task.shared_test:  # which says nothing about the sites, so they are assessed on their training rows
        on_test = False
        _, by_site = _tallies(objective, x, buffers, on_test, ranks, True)
    sizes = task.test.sizes if task.test and on_test else objective.sizes
    ours = [
        site_entry(objective.local[place], names) | scores
        for place, tally in by_site.items()
        if (scores := site_scores(tally, int(sizes[place]), task))
    ]
    return Assessed(found | of_sites(gather_lists(ranks.gather, ours), on_test), labels)


def of_classes(counts: np.ndarray, confusion: np.ndarray, positive: int, on_test: bool) -> dict[str, Any]:
    """Describe a classifier by a `Tally`'s arrays, beside one that always names the commonest class."""
    if not (counts.size and counts.any()):
        return {}
    labels, _, right = counts
    found: dict[str, Any] = {
        "rows": _word_for_rows(on_test),
        "labels": int(labels.sum()),
        "right": int(right.sum()),
        "commonest": int(labels.argmax()),
        "commonest_labels": int(labels.max()),
    }
    if confusion.size:
        found["confusion"] = confusion.tolist()
    if len(labels) == 2:
        found["positive"] = positive
    return found


def of_sites(entries: list[dict[str, Any]], on_test: bool) -> dict[str, Any]:
    return {"site_rows": _word_for_rows(on_test), "sites": entries} if entries else {}


def site_entry(agent: int, names: Sequence[str] | Mapping[int, str]) -> dict[str, Any]:
    return {"agent": agent, "site": names[agent]} if names else {"agent": agent}


def site_scores(tally: Tally, rows: int, task: Task) -> dict[str, Any]:
    """Return the metrics on one agent's rows, with their intervals. There are none if it has counted nothing."""
    if not (tally.counts.size or tally.errors.size):
        return {}
    wanted = {name: name for name in ("accuracy", *METRICS_OF_NUMBERS)} | dict(task.named_metrics)
    metrics = tally.metrics(wanted, task.positive, pooling(Collectives()))
    by_name = {wanted[column]: value for column, value in metrics.items() if wanted[column] == column}
    return {"rows": rows, **metrics, **(intervals(by_name, tally.counts[0]) if tally.counts.size else {})}


def _word_for_rows(on_test: bool) -> str:
    return "test" if on_test else "training"


def _tallies(
    objective: SampledObjective, x: Tensor, buffers: Tensor, test: bool, ranks: Collectives, lists_sites: bool
) -> tuple[Tally, dict[int, Tally]]:
    """Return the tally of all local rows, and if asked that of each local shard, in one pass."""
    whole = new_tally(objective)
    by_site = defaultdict[int, Tally](partial(new_tally, objective))
    for place, outcome in local_outcomes(objective, x, buffers, test, ranks):
        whole.add(outcome)
        if lists_sites:
            by_site[place].add(outcome)
    return whole, by_site
