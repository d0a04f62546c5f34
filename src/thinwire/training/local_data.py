"""Takes the local agents' data from a problem, and checks that all agents' data is of one kind.

Data from an experiment file has been through those checks as it was loaded. A script's has not.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from thinwire.data import Data, Rows, Schema
from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.objectives.problem import MOST_CLASSES, Problem, count_agents
from thinwire.objectives.shards import Collated, Pool, Separate, Shards, are_sets, is_flat_pair, is_pair, make_shards
from thinwire.transport.collectives import Collectives

HOW_TO_NUMBER_CLASSES = (
    "A built-in model takes whole targets as class numbers from 0. Renumber them, or for regression pass your own "
    "module and loss"
)

Variants = dict[tuple[Any, ...], str]
"""Each value that occurs among some shards, such as the shape of a row, with the name of the first that has it."""


class LocalData(NamedTuple):
    train: Shards
    test: Shards | None
    is_test_shared: bool
    """Whether `test` is one set for all, and not a shard for each agent."""
    schema: Schema | None
    """It is unknown for a script's own module, which may take anything."""


def loaded_data(data: Data, everyone: Collectives, dtype: torch.dtype) -> LocalData:
    """Return the data that `load_data` has read for this process, without copying it."""
    first_agent = everyone.place(data.agents).local.start

    def shards_of(rows: Rows | list[Any], first_agent: int | None, kind: str) -> Shards:
        if isinstance(rows, Rows):
            return Pool(rows, dtype, data.schema.pixel_scale).of(first_agent, kind)
        return Separate(rows, first_agent, kind)

    train = shards_of(data.train, first_agent, "data")
    test = shards_of(data.test, None if data.shared_test else first_agent, "test data") if data.test else None
    return LocalData(train, test, data.shared_test, data.schema)


def given_data(problem: Problem, everyone: Collectives, dtype: torch.dtype) -> LocalData:
    """Return the local agents' part of the arrays or `Dataset`s that a script has given."""
    local = everyone.place(count_agents(problem)).local

    def local_sets(source: Any) -> list[Any]:
        return [source(agent) if callable(source) else source[agent] for agent in local]

    def shards_of(sets: list[Any], first_agent: int | None, kind: str) -> Shards:
        if problem.collate:
            return Collated(sets, problem.collate, first_agent, kind)
        return make_shards(sets, first_agent, dtype, kind)

    train_sets = local_sets(problem.shards)
    is_test_shared = not _has_a_test_set_each(problem, train_sets[0])
    train = shards_of(train_sets, local.start, "data")
    columns = _columns(train, train_sets)
    test = None
    if problem.test is not None:
        test_sets = [problem.test] if is_test_shared else local_sets(problem.test)
        test = shards_of(test_sets, None if is_test_shared else local.start, "test data")
        for names, owner in _columns(test, test_sets).items():
            columns.setdefault(names, owner)
    _require_alike(columns, "the columns", everyone)

    schema = None
    if isinstance(problem.model, str):
        schema = _prepare_for_built_in([train, test] if test else [train], problem.classes, everyone)
    return LocalData(train, test, is_test_shared, schema)


def _has_a_test_set_each(problem: Problem, first_shard: Any) -> bool:
    """Tell whether `problem.test` has a set for each agent, and refuse it if their number is wrong."""
    test = problem.test
    agents = count_agents(problem)
    if callable(test):
        return True
    if problem.collate:
        is_a_set_each = are_sets(test, agents)
    else:
        # Two tuples of arrays are two agents' sets, unless one agent's training data has that form too.
        is_one_pair = is_flat_pair(test) or (is_pair(test) and is_pair(first_shard) and not is_flat_pair(first_shard))
        is_a_set_each = isinstance(test, list | tuple) and not is_one_pair
    if is_a_set_each and len(test) != agents:
        raise InputError(f"test has {len(test)} sets for {agents} agents. Give one for each, or one for all")
    return is_a_set_each


def _columns(shards: Shards, sets: list[Any]) -> Variants:
    """Collect the columns of data frames. They become inputs by their place, so all must have one order."""
    found: Variants = {}
    for place, given in enumerate(sets):
        if is_pair(given) and hasattr(given[0], "columns"):
            found.setdefault(tuple(map(str, given[0].columns)), shards.name(place))
    return found


def _row_shapes(all_shards: list[Shards]) -> Variants:
    found: Variants = {}
    for shards in all_shards:
        if isinstance(shards, Pool):
            found.setdefault(shards.inputs.shape[1:], shards.name(0))
        elif isinstance(shards, Separate):
            for place, shard in enumerate(shards.shards):
                found.setdefault(tuple(getattr(shard[0], "shape", ())[1:]), shards.name(place))
    return found


def _require_alike(ours: Variants, what: str, everyone: Collectives) -> None:
    """Refuse the data unless all shards of all processes have one value."""
    theirs = gather_lists(everyone.gather, list(ours.items()))
    # A site that comes after the start is not among those that were gathered, so ours are added again.
    found = [(tuple(value), owner) for value, owner in [*theirs, *ours.items()]]
    for value, owner in found[1:]:
        first_value, first_owner = found[0]
        if value != first_value:
            raise InputError(f"{owner} has {what} {value}, but {first_owner} has {first_value}")


def _prepare_for_built_in(all_shards: list[Shards], classes: int | None, everyone: Collectives) -> Schema:
    """Cast the rows as a built-in model takes them, and describe them. Targets that are all whole are classes."""
    _require_alike(_row_shapes(all_shards), "rows of the shape", everyone)
    pools = [pool for pool in all_shards if isinstance(pool, Pool) and pool.targets.ndim == 1]
    if len(pools) < len(all_shards):
        raise InputError(
            "a built-in model needs shards and test sets that are pairs of arrays, with one target per row"
        )
    for pool in pools:
        _refuse_targets(pool, ~np.isfinite(pool.targets), "Fill it in, or drop the row")
        if pool.inputs.dtype.kind != "f":
            pool.inputs = pool.inputs.astype(np.float64)
    shape = pools[0].inputs.shape[1:]

    if classes:
        remedy = f"With classes={classes}, targets are whole numbers from 0 to {classes - 1}"
    else:
        targets = np.concatenate([pool.targets for pool in pools])
        summaries = everyone.gather([bool((targets % 1).any()), float(targets.max(initial=1))])
        has_fractions, highest = zip(*summaries, strict=True)
        if any(has_fractions):
            return Schema(shape)
        classes = min(int(max(highest)) + 1, MOST_CLASSES)
        remedy = HOW_TO_NUMBER_CLASSES
    for pool in pools:
        labels = pool.targets
        _refuse_targets(pool, (labels < 0) | (labels >= classes) | (labels % 1 != 0), remedy)
        pool.targets = labels.astype(np.int64)
    return Schema(shape, tuple(map(str, range(classes))))


def _refuse_targets(pool: Pool, is_wrong: np.ndarray, remedy: str) -> None:
    if not is_wrong.any():
        return
    row = int(is_wrong.argmax())
    agent = int(np.searchsorted(pool.bounds, row, "right")) - 1
    raise InputError(f"{pool.name(agent, row - pool.bounds[agent])} has the target {pool.targets[row]:g}. {remedy}")
