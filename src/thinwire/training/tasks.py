"""Turns a `Problem` into a `Task`: this process's own copy of the model, and its agents' data.

Every problem comes through here, from a script or from an experiment file.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from thinwire.data import Data
from thinwire.data.rows import alone
from thinwire.errors import InputError
from thinwire.objectives.models import BuiltModel, build_model
from thinwire.objectives.module_copies import Memo, copy_loss_or_metric, copy_module
from thinwire.objectives.problem import Problem, Task, as_point, count_agents, metrics_by_column
from thinwire.parameters import trained_parameters
from thinwire.training.class_weights import weigh_classes
from thinwire.training.local_data import given_data, loaded_data
from thinwire.transport.collectives import Collectives


def make_task(
    problem: Problem, everyone: Collectives, seed: int, dtype: torch.dtype | None, is_private: bool = False
) -> Task:
    """Return this process's share of a problem. All processes must call it, as they compare their data."""
    if is_private:
        _require_no_counting(problem, everyone)
    dtype = dtype or _dtype_of(problem.model)
    if isinstance(problem.shards, Data):
        data = loaded_data(problem.shards, everyone, dtype)
    else:
        data = given_data(problem, everyone, dtype)

    model = problem.model
    if isinstance(model, str):
        assert data.schema
        model = build_model(model, data.schema, seed)
    memo = Memo()
    if isinstance(model, nn.Module):
        originals = list(model.parameters())
        model = BuiltModel(copy_module(model, memo), copy_loss_or_metric(problem.loss, memo))
    else:
        originals = []

    metrics = metrics_by_column(problem.metrics)
    task = Task(
        model.module,
        model.loss,
        count_agents(problem),
        data.train,
        data.test,
        data.is_test_shared,
        dtype,
        l2=problem.l2,
        nonconvex=problem.nonconvex,
        weighting=problem.weighting,
        metrics={column: copy_loss_or_metric(own, memo) for column, own in metrics.items() if not isinstance(own, str)},
        named_metrics={column: name for column, name in metrics.items() if isinstance(name, str)},
        positive=problem.positive,
        optimum=_optimum(problem.optimum),
        is_convex=model.is_convex,
        link=model.link,
        schema=data.schema,
        originals=originals,
        counted_rows=problem.shards.counted_rows if isinstance(problem.shards, Data) else None,
    )
    return weigh_classes(task, problem.class_weight, alone if is_private else everyone.gather)


def _require_no_counting(problem: Problem, everyone: Collectives) -> None:
    """Under privacy, refuse what would tell the others which labels an agent has."""
    if isinstance(problem.class_weight, str):
        raise InputError(
            'under privacy, class_weight = "balanced" would give away the number of rows in each class. Give explicit '
            "weights, as in [1, 3]"
        )
    if isinstance(problem.class_weight, Mapping) and isinstance(problem.model, nn.Module):
        raise InputError("under privacy, give class_weight as a list, with a weight for each of the module's classes")
    if isinstance(problem.model, str) and not problem.classes and everyone.size > 1:
        raise InputError(
            "under privacy, no agent may say which labels it has. Give the Problem their number as classes=, or for "
            "regression a module of your own"
        )


def _dtype_of(model: object) -> torch.dtype:
    is_double = isinstance(model, nn.Module) and any(p.dtype == torch.float64 for p in model.parameters())
    return torch.float64 if is_double else torch.float32


def _optimum(given: Any) -> Tensor | Literal["solve"] | None:
    if given is None:
        return None
    if isinstance(given, str):
        if given != "solve":
            raise InputError(f'optimum must be "solve", a point or a module, not {given!r}')
        return "solve"
    if isinstance(given, nn.Module):
        return trained_parameters(given).flatten(torch.float64)
    return as_point(given, "optimum")
