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
from thinwire.errors import InputError
from thinwire.objectives.flat import require_usable
from thinwire.objectives.models import Loss
from thinwire.objectives.shards import Shards, is_flat_pair

Metric = Callable[[Any, Any], Tensor | float]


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
