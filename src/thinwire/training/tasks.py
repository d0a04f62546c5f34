"""From a user's `Problem` to this process's part of it, with the facts that all processes must agree on."""

from typing import Any

import numpy as np
import torch
from torch import nn

from thinwire.data import Schema
from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.objectives.class_weights import weigh_classes
from thinwire.objectives.collated import Collated, are_sets
from thinwire.objectives.copying import Memo, copy_measure, copy_module
from thinwire.objectives.models import built_in
from thinwire.objectives.problem import Problem, Task, as_point, count_agents, metrics_by_column
from thinwire.objectives.shards import Pool, Separate, Shards, is_flat_pair, is_pair, make_shards
from thinwire.parameters import trained_parameters
from thinwire.transport.collectives import Collectives

MOST_CLASSES = 10**6


def make_task(problem: Problem, team: Collectives, seed: int, dtype: torch.dtype | None) -> Task:
    agents, model, test = count_agents(problem), problem.model, problem.test
    local = team.place(agents).local
    if dtype is None:
        is_double = isinstance(model, nn.Module) and any(p.dtype == torch.float64 for p in model.parameters())
        dtype = torch.float64 if is_double else torch.float32

    def local_part(source: Any) -> list[Any]:
        return [source(agent) if callable(source) else source[agent] for agent in local]

    def shards_of(sets: list[Any], first_agent: int | None, kind: str) -> Shards:
        collate = problem.collate
        return Collated(sets, collate, first_agent, kind) if collate else make_shards(sets, first_agent, dtype, kind)

    given = local_part(problem.shards)
    shared = not (callable(test) or (are_sets(test, agents) if problem.collate else _are_sets(test, given[0])))
    if not shared and not callable(test) and len(test) != agents:
        raise InputError(f"test has {len(test)} sets for {agents} agents. Give one for each, or one for all")
    given_tests = [] if test is None else [test] if shared else local_part(test)
    train = shards_of(given, local.start, "data")
    tests = shards_of(given_tests, None if shared else local.start, "test data") if given_tests else None
    _require_same_columns([(train, given), *([(tests, given_tests)] if tests else [])], team)
    memo, metrics, facts = Memo(), metrics_by_column(problem.metrics), dict[str, Any]()
    if isinstance(model, str):
        schema = _describe([train, *([tests] if tests else [])], team)
        chosen = built_in(model.lower(), schema.input_shape, schema.classes, "the data")
        with seeded(seed, torch.device("cpu")):
            module, loss = chosen.build(schema.input_shape, len(schema.classes or "1")), chosen.loss
        facts = {"schema": schema, "link": chosen.link, "is_convex": chosen.is_convex}
    else:
        module, loss = copy_module(model, memo), copy_measure(problem.loss, memo)
        facts = {"originals": list(model.parameters())}
    task = Task(
        *(module, loss, agents, train, tests, shared, dtype),
        l2=problem.l2,
        nonconvex=problem.nonconvex,
        weighting=problem.weighting,
        metrics={column: copy_measure(own, memo) for column, own in metrics.items() if not isinstance(own, str)},
        named_metrics={column: name for column, name in metrics.items() if isinstance(name, str)},
        optimum=_optimum(problem.optimum),
        **facts,
    )
    return weigh_classes(task, problem.class_weight, team.gather)


def _are_sets(test: Any, shard: Any) -> bool:
    """Two tuples of arrays are two agents' sets, unless the training data has that form too."""
    is_one_pair = is_flat_pair(test) or (is_pair(test) and is_pair(shard) and not is_flat_pair(shard))
    return isinstance(test, list | tuple) and not is_one_pair


def _optimum(given: Any) -> Any:
    if isinstance(given, str) and given != "solve":
        raise InputError(f'optimum must be "solve", a point or a module, not {given!r}')
    if isinstance(given, nn.Module):
        return trained_parameters(given).flatten(torch.float64)
    return given if given is None or isinstance(given, str) else as_point(given, "optimum")


def _require_same_columns(sets: list[tuple[Shards, list[Any]]], team: Collectives) -> None:
    """A data frame's columns become inputs by their place, so another order would be read as other data."""
    ours: dict[tuple[str, ...], str] = {}
    for shards, given in sets:
        for i, shard in enumerate(given):
            if is_pair(shard) and hasattr(shard[0], "columns"):
                ours.setdefault(tuple(map(str, shard[0].columns)), shards.name(i))
    _require_alike(ours, "the columns", team)


def _require_alike(ours: dict[tuple[Any, ...], str], what: str, team: Collectives) -> None:
    """`ours` has each value that occurs here, with the name of the first shard that has it."""
    found = [*gather_lists(team.gather, list(ours.items())), *ours.items()]  # a site may come after the start
    for value, name in found[1:]:
        if tuple(value) != tuple(found[0][0]):
            raise InputError(f"{name} has {what} {tuple(value)}, but {found[0][1]} has {tuple(found[0][0])}")


def _describe(sets: list[Shards], team: Collectives) -> Schema:
    """Targets that are all whole numbers are classes, whatever their type."""
    shapes: dict[tuple[int, ...], str] = {}
    for shards in sets:
        for i in range(len(shards.sizes) if isinstance(shards, Separate) else 1):
            inputs = shards.shards[i][0] if isinstance(shards, Separate) else shards.inputs  # type: ignore[attr-defined]
            shapes.setdefault(tuple(getattr(inputs, "shape", ())[1:]), shards.name(i))
    _require_alike(shapes, "rows of the shape", team)
    pools = [pool for pool in sets if isinstance(pool, Pool) and pool.targets.ndim == 1]
    if len(pools) < len(sets):
        raise InputError(
            "a built-in model needs shards and test sets that are pairs of arrays, with one target per row"
        )
    for pool in pools:
        _refuse_targets(pool, ~np.isfinite(pool.targets), "Fill it in, or drop the row")
        pool.inputs = pool.inputs if pool.inputs.dtype.kind == "f" else pool.inputs.astype(np.float64)
    shape, targets = pools[0].inputs.shape[1:], np.concatenate([pool.targets for pool in pools])
    summaries = team.gather([bool((targets % 1).any()), float(targets.max(initial=1))])
    has_fractions, highest = zip(*summaries, strict=True)
    if any(has_fractions):
        return Schema(shape)
    for pool in pools:
        remedy = (
            "A built-in model takes whole targets as class numbers from 0. Renumber them, or for regression pass your "
            "own module and loss"
        )
        _refuse_targets(pool, (pool.targets < 0) | (pool.targets >= MOST_CLASSES), remedy)
        pool.targets = pool.targets.astype(np.int64)
    return Schema(shape, tuple(map(str, range(int(max(highest)) + 1))))


def _refuse_targets(pool: Pool, wrong: np.ndarray, remedy: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        agent = int(np.searchsorted(pool.bounds, row, "right")) - 1
        raise InputError(f"{pool.name(agent, row - pool.bounds[agent])} has the target {pool.targets[row]:g}. {remedy}")
