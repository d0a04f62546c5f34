"""A closer look at a run's final model: which classes it confuses, and how it does at each site."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.metrics.tallies import Tally, local_outcomes, new_tally, pooling
from thinwire.objectives.problem import METRICS_OF_NUMBERS
from thinwire.objectives.sampled import SampledObjective
from thinwire.transport.collectives import Collectives

MOST_SITES = 100
"""With more agents, they are not listed one by one."""


def assess(objective: SampledObjective, x: Tensor, buffers: Tensor, ranks: Collectives, agents: int) -> dict[str, Any]:
    """Assess one model, on test rows if there are any, as `summary.json` holds it.

    The result is empty if the model's outputs have no known meaning.
    """
    task = objective.task
    on_test = task.test is not None
    whole, by_site = _tallies(objective, x, buffers, on_test, ranks, agents <= MOST_SITES)
    found = _of_classes(whole, task.positive, ranks)
    if found:
        found = {"rows": "test" if on_test else "training"} | found
    if agents > MOST_SITES:
        return found
    if on_test and task.shared_test:  # which says nothing about the sites, so they are assessed on their training rows
        on_test = False
        _, by_site = _tallies(objective, x, buffers, on_test, ranks, True)
    if sites := gather_lists(ranks.gather, _of_sites(objective, by_site, on_test)):
        found |= {"site_rows": "test" if on_test else "training", "sites": sites}
    return found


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


def _of_classes(tally: Tally, positive: int, ranks: Collectives) -> dict[str, Any]:
    """Describe a classifier over all processes' rows, beside one that always names the commonest class."""
    total = pooling(ranks)
    counts = total(tally.counts)
    confusion = total(tally.confusion)
    if not (counts.size and counts.any()):
        return {}
    labels, _, right = counts
    found: dict[str, Any] = {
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


def _of_sites(objective: SampledObjective, by_site: dict[int, Tally], on_test: bool) -> list[dict[str, Any]]:
    """Return each local agent's metrics on its own rows."""
    task = objective.task
    names = {name: name for name in ("accuracy", *METRICS_OF_NUMBERS)} | dict(task.named_metrics)
    sizes = task.test.sizes if task.test and on_test else objective.sizes
    unpooled = pooling(Collectives())
    return [
        {"agent": objective.local[place], "rows": int(sizes[place]), **tally.metrics(names, task.positive, unpooled)}
        for place, tally in by_site.items()
        if tally.counts.size or tally.errors.size
    ]
