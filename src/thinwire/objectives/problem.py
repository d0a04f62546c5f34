"""A model, a loss and each agent's data."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.network.team import Team
from thinwire.objectives.models import Loss, built_in
from thinwire.objectives.shards import Pool, Shards, is_pair, make_shards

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
        if isinstance(self.model, str) != (self.loss is None):
            raise InputError("give a loss with an nn.Module, and loss=None with a built-in model, which has its own")
        if not callable(self.shards) and (is_pair(self.shards) or not isinstance(self.shards, Sequence)):
            raise InputError("shards must be a list with one entry per agent, or a function of the agent's number")
        if callable(self.shards) and self.agents is None:
            raise InputError("shards is a function, so say how many agents there are with agents=")
        if not callable(self.shards) and self.agents not in (None, len(self.shards)):
            raise InputError(f"there are {len(self.shards)} shards for agents={self.agents}")
        if count_agents(self) < 1:
            raise InputError("a problem needs at least one agent")
        if not (0 <= self.l2 < math.inf and 0 <= self.nonconvex < math.inf):
            raise InputError(f"l2 and nonconvex must not be negative, and are {self.l2} and {self.nonconvex}")
        if self.weighting not in ("equal", "size"):
            raise InputError(f'weighting must be "equal" or "size", not {self.weighting!r}')


def count_agents(problem: Problem) -> int:
    return (problem.agents or 0) if callable(problem.shards) else len(problem.shards)


def make_task(problem: Problem, team: Team, seed: int, dtype: torch.dtype | None) -> Task:
    agents, model, test = count_agents(problem), problem.model, problem.test
    local = team.block(agents)
    if dtype is None:
        is_double = isinstance(model, nn.Module) and any(p.dtype == torch.float64 for p in model.parameters())
        dtype = torch.float64 if is_double else torch.float32

    def local_shards(source: Any) -> Shards:
        return make_shards(
            [source(agent) if callable(source) else source[agent] for agent in local], local.start, dtype
        )

    train = local_shards(problem.shards)
    shared = not (callable(test) or (isinstance(test, list | tuple) and not is_pair(test)))
    if not shared and not callable(test) and len(test) != agents:
        raise InputError(f"test has {len(test)} sets for {agents} agents. Give one for each, or one for all")
    tests = None if test is None else make_shards([test], 0, dtype) if shared else local_shards(test)
    link, loss, schema = None, problem.loss, None
    if isinstance(model, str):
        schema = _describe(train, tests, team)
        chosen = built_in(model.lower(), schema.input_shape, schema.classes, "the data")
        with seeded(seed, torch.device("cpu")):
            module, loss, link = chosen.build(schema.input_shape, len(schema.classes or "1")), chosen.loss, chosen.link
    else:
        module = copy.deepcopy(model)
    assert loss is not None
    penalties = problem.l2, problem.nonconvex
    return Task(
        module, loss, agents, train, tests, shared, dtype, *penalties, problem.weighting, problem.metrics, link, schema
    )


def _describe(train: Shards, test: Shards | None, team: Team) -> Schema:
    """Targets that are all whole numbers are classes, whatever their type."""
    pools = [pool for pool in (train, test) if isinstance(pool, Pool) and pool.targets.ndim == 1]
    if len(pools) < 1 + (test is not None):
        raise InputError(
            "a built-in model needs shards and test sets that are pairs of arrays, with one target per row"
        )
    shape, targets = pools[0].inputs.shape[1:], np.concatenate([pool.targets for pool in pools])
    if pools[-1].inputs.shape[1:] != shape:
        raise InputError(f"test rows have the shape {pools[-1].inputs.shape[1:]}, and training rows {shape}")
    summaries = team.gather([bool((targets % 1).any()), float(targets.min(initial=0)), float(targets.max(initial=1))])
    has_fractions, lowest, highest = zip(*summaries, strict=True)
    if any(has_fractions):
        return Schema(shape)
    if min(lowest) < 0 or max(highest) >= MOST_CLASSES:
        raise InputError(
            f"a built-in model takes whole targets as class numbers from 0, and these run from {min(lowest):g} to "
            f"{max(highest):g}. Renumber them, or for regression pass your own module and loss"
        )
    for pool in pools:
        pool.targets = pool.targets.astype(np.int64)
    return Schema(shape, tuple(map(str, range(int(max(highest)) + 1))))
