"""A final model's results over the rows of the agents that a run reports on, as `summary.json` holds them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.metrics.assessment import MOST_SITES, assess
from thinwire.metrics.evaluation import Metrics
from thinwire.metrics.pooled import PREFIXES, Arrays, LocalTallies, intervals_of, read_sums
from thinwire.teams.sums import add_over_ranks
from thinwire.training.instance import Instance


class FinalResults(NamedTuple):
    pooled: dict[str, Any]
    """The metrics by column, with the numbers of rows and the intervals."""
    assessment: dict[str, Any]


def of_mean_model(instance: Instance, x: Tensor, buffers: Tensor, metrics: Metrics) -> FinalResults:
    """Return the results of one model, whose `metrics` have been measured."""
    task = instance.task
    objective = instance.objective
    ranks = instance.team.reporters
    assessment, labels = assess(objective, x, buffers, ranks, instance.reported_agents, instance.names)

    pooled = _sites_present(instance)
    pooled["rows"] = sum(ranks.gather(int(objective.sizes[objective.present].sum())))
    if task.test and task.shared_test:
        pooled["test_rows"] = int(task.test.sizes[0])
    elif task.test:
        pooled["test_rows"] = sum(ranks.gather(int(task.test.sizes[objective.present].sum())))
    names = ("loss", "accuracy", *task.named_metrics, *task.metrics)
    for prefix in PREFIXES.values():
        measured = {name: metrics[prefix + name] for name in names if metrics.get(prefix + name) is not None}
        if prefix == ("test_" if task.test else "") and labels.size:
            measured |= intervals_of(measured, labels, task.named_metrics)
        pooled |= {prefix + name: value for name, value in measured.items()}
    return FinalResults(pooled, assessment)


def of_own_models(instance: Instance, points: Tensor, statistics: Tensor) -> FinalResults:
    """Return the results of agents that have trained alone: each one's own model on its own rows, taken together."""

    def add_up(arrays: Arrays) -> Arrays:
        ours = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return {name: sums.numpy() for name, sums in add_over_ranks(ours, instance.team.reporters).tensors.items()}

    share = LocalTallies(instance.objective, points, statistics, are_own_models=True)
    pooled = _sites_present(instance) | read_sums(add_up(share.arrays), share, dict(enumerate(instance.names)), add_up)
    assessment = pooled.pop("assessment")
    return FinalResults(pooled, assessment)


def _sites_present(instance: Instance) -> dict[str, Any]:
    if instance.task.agents > MOST_SITES:
        return {}
    objective = instance.objective
    ours = [agent for agent, is_present in zip(objective.local, objective.present, strict=True) if is_present]
    agents = gather_lists(instance.team.reporters.gather, ours)
    return {"sites": [instance.names[agent] if instance.names else str(agent) for agent in agents]}
