"""A model, a loss and each agent's data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.network.team import Team
from thinwire.objectives.copying import Memo, copy_measure, copy_module
from thinwire.objectives.flat import require_usable
from thinwire.objectives.models import Loss, built_in
from thinwire.objectives.shards import Pool, Separate, Shards, is_flat_pair, is_pair, make_shards

Metric = Callable[[Any, Any], Tensor | float]
MOST_CLASSES = 10**6


@dataclass(frozen=True)
class Task:
    """A problem as one process holds it: its own copy of the module, and the local agents' data."""

    module: nn.Module
    loss: Loss
    agents: int
    train: Shards
    test: Shards | None
    shared_test: bool
    dtype: torch.dtype
    l2: float = 0.0
    nonconvex: float = 0.0
    weighting: str = "equal"
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    link: int | None = None
    """The closed form, if the module is a built-in linear model."""
    schema: Schema | None = None
    originals: Sequence[Tensor] = ()
    """The parameters of the user's module, if `module` is a copy of it."""


@dataclass(frozen=True, eq=False)
class Problem:
    """The objective `f = (f_1 + ... + f_n) / n`, where `f_i` is agent i's mean loss plus the penalties.

    Args:
        model: an `nn.Module`, which is copied and never changed, or the name of a built-in model.
        loss: `loss(output, targets)`, the mean over a batch; None for a built-in model, which has its own.
        shards: one `(inputs, targets)` or `Dataset` per agent. Or a function from an agent's number to its data, which
            is called for the local agents only. Inputs may be tuples or dicts of tensors.
        agents: how many there are, if `shards` is a function.
        test: the same forms as `shards`, or one set for all.
        l2: adds `l2 / 2 * |x|²`.
        nonconvex: adds `nonconvex * sum(x² / (1 + x²))`.
        weighting: `"size"` weighs each agent's loss by its number of rows.
        metrics: columns of your own. Each `metric(output, targets)` is a mean over a batch, like the loss, and fills
            the columns `NAME` and `test_NAME`.
    """

    model: nn.Module | str
    loss: Loss | None
    shards: Sequence[Any] | Callable[[int], Any] = field(repr=False)
    _: KW_ONLY
    agents: int | None = None
    test: Any = field(default=None, repr=False)
    l2: float = 0.0
    nonconvex: float = 0.0
    weighting: Literal["equal", "size"] = "equal"
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module | str):
            raise InputError(f"model must be an nn.Module or a built-in name, not {type(self.model).__name__}")
        if isinstance(self.model, nn.Module):
            require_usable(self.model.parameters(), "the model")
        if isinstance(self.model, nn.parallel.DistributedDataParallel):
            raise InputError("the model is wrapped in DDP, which would average the agents' gradients. Pass its .module")
        if isinstance(self.model, str) != (self.loss is None):
            raise InputError("give a loss with an nn.Module, and loss=None with a built-in model, which has its own")
        if not callable(self.shards) and (is_flat_pair(self.shards) or not isinstance(self.shards, Sequence)):
            raise InputError("shards must be a list with one entry per agent, or a function of the agent's number")
        if callable(self.shards) and self.agents is None:
            raise InputError("shards is a function, so say how many agents there are with agents=")
        if not callable(self.shards) and self.agents not in (None, len(self.shards)):
            raise InputError(f"there are {len(self.shards)} shards for agents={self.agents}")
        if not isinstance(self.agents, Integral | None):
            raise InputError(f"agents must be a whole number, not {self.agents!r}")
        for key in ("l2", "nonconvex"):  # NumPy's numbers cannot be written as JSON
            if isinstance(getattr(self, key), np.generic):
                object.__setattr__(self, key, getattr(self, key).item())
        if count_agents(self) < 1:
            raise InputError("a problem needs at least one agent")
        if not (0 <= self.l2 < math.inf and 0 <= self.nonconvex < math.inf):
            raise InputError(f"l2 and nonconvex must not be negative, and are {self.l2} and {self.nonconvex}")
        if self.weighting not in ("equal", "size"):
            raise InputError(f'weighting must be "equal" or "size", not {self.weighting!r}')


def count_agents(problem: Problem) -> int:
    return int(problem.agents or 0) if callable(problem.shards) else len(problem.shards)


def make_task(problem: Problem, team: Team, seed: int, dtype: torch.dtype | None) -> Task:
    agents, model, test = count_agents(problem), problem.model, problem.test
    local = team.block(agents)
    if dtype is None:
        is_double = isinstance(model, nn.Module) and any(p.dtype == torch.float64 for p in model.parameters())
        dtype = torch.float64 if is_double else torch.float32

    def local_part(source: Any) -> list[Any]:
        return [source(agent) if callable(source) else source[agent] for agent in local]

    given = local_part(problem.shards)
    # Two tuples of arrays are two agents' sets, unless the training data has that form too.
    is_one_pair = is_flat_pair(test) or (is_pair(test) and is_pair(given[0]) and not is_flat_pair(given[0]))
    shared = not callable(test) and (is_one_pair or not isinstance(test, list | tuple))
    if not shared and not callable(test) and len(test) != agents:
        raise InputError(f"test has {len(test)} sets for {agents} agents. Give one for each, or one for all")
    given_tests = [] if test is None else [test] if shared else local_part(test)
    train = make_shards(given, local.start, dtype)
    tests = make_shards(given_tests, None if shared else local.start, dtype, "test data") if given_tests else None
    _require_same_columns([(train, given), *([(tests, given_tests)] if tests else [])], team)
    link, schema, memo, originals = None, None, Memo(), []
    if isinstance(model, str):
        schema = _describe([train, *([tests] if tests else [])], team)
        chosen = built_in(model.lower(), schema.input_shape, schema.classes, "the data")
        with seeded(seed, torch.device("cpu")):
            module, loss, link = chosen.build(schema.input_shape, len(schema.classes or "1")), chosen.loss, chosen.link
    else:
        module, loss, originals = copy_module(model, memo), copy_measure(problem.loss, memo), list(model.parameters())
    metrics = {name: copy_measure(metric, memo) for name, metric in problem.metrics.items()}
    objective = problem.l2, problem.nonconvex, problem.weighting
    return Task(module, loss, agents, train, tests, shared, dtype, *objective, metrics, link, schema, originals)


def _require_same_columns(sets: list[tuple[Shards, list[Any]]], team: Team) -> None:
    """A data frame's columns become inputs by their place, so another order would be read as other data."""
    ours: dict[tuple[str, ...], str] = {}
    for shards, given in sets:
        for i, shard in enumerate(given):
            if is_pair(shard) and hasattr(shard[0], "columns"):
                ours.setdefault(tuple(map(str, shard[0].columns)), shards.name(i))
    _require_alike(ours, "the columns", team)


def _require_alike(ours: dict[tuple[Any, ...], str], what: str, team: Team) -> None:
    """`ours` has each value that occurs here, with the name of the first shard that has it."""
    found = gather_lists(team.gather, list(ours.items()))
    for value, name in found[1:]:
        if tuple(value) != tuple(found[0][0]):
            raise InputError(f"{name} has {what} {tuple(value)}, but {found[0][1]} has {tuple(found[0][0])}")


def _describe(sets: list[Shards], team: Team) -> Schema:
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
