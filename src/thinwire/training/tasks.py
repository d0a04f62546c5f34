"""Turns a `Problem` into a `Task`: this process's own copy of the model, and its agents' data.

Every problem comes through here, from a script or from an experiment file.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from thinwire.data import Data
from thinwire.errors import InputError
from thinwire.objectives.models import BuiltModel, build_model
from thinwire.objectives.module_copies import Memo, copy_loss_or_metric, copy_module
from thinwire.objectives.problem import Problem, Task, as_point, count_agents, metrics_by_column
from thinwire.parameters import trained_parameters
from thinwire.training.class_weights import weigh_classes
from thinwire.training.local_data import given_data, loaded_data
from thinwire.transport.collectives import Collectives


def make_task(problem: Problem, everyone: Collectives, seed: int, dtype: torch.dtype | None) -> Task:
    """Return this process's share of a problem. All processes must call it, as they compare their data."""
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
    )
    return weigh_classes(task, problem.class_weight, everyone.gather)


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
