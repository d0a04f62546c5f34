"""A model, a loss and each agent's data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.errors import InputError, unknown
from thinwire.objectives.models import Loss
from thinwire.objectives.shards import Shards, is_flat_pair
from thinwire.parameters import require_usable

Metric = Callable[[Any, Any], Tensor | float]

METRICS_OF_CLASSES = ("auc", "precision", "recall", "f1", "balanced_accuracy")
METRICS_OF_NUMBERS = ("rmse", "mae")
NAMED_METRICS = (*METRICS_OF_CLASSES, *METRICS_OF_NUMBERS)
"""The metrics that a problem may ask for by name. `metrics/tallies.py` computes them."""


class Point(nn.Module):
    """The model of a problem that has only functions."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(start.detach().clone())

    def forward(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Functions:
    """The loss of such a problem. An agent's one row has the place of its function as the target."""

    functions: Sequence[Callable[[Tensor], Tensor]]
    noise: float

    def __call__(self, x: Tensor, place: Tensor) -> Tensor:
        return self.functions[int(place)](x)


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
    _: KW_ONLY
    l2: float = 0.0
    nonconvex: float = 0.0
    weighting: str = "equal"
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    named_metrics: Mapping[str, str] = field(default_factory=dict)
    """The built-in ones, by column."""
    positive: int = 1
    """The class that precision and recall are about, if there are two."""
    optimum: Tensor | Literal["solve"] | None = None
    is_convex: bool = False
    """Whether it is a built-in model with a convex loss."""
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
        metrics: names, such as `["auc", "f1"]`, which fill the columns `NAME` and `test_NAME`. Or a dict from columns
            to names and to your own functions. Each `metric(output, targets)` is a mean over a batch, like the loss.
        class_weight: `"balanced"`, or a list or dict with a weight for each class.
        collate: makes `(inputs, targets)` of a list of a `Dataset`'s items, as a `DataLoader`'s `collate_fn` does.
        optimum: the point at which `f` is least, or a module with those weights, or for a convex built-in model
            `"solve"`. It gives the columns `optimality_gap` and `distance`.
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
    metrics: Mapping[str, Metric | str] | Sequence[str] = field(default_factory=dict)
    class_weight: Literal["balanced"] | Mapping[Any, float] | Sequence[float] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    optimum: Any = field(default=None, repr=False)

    @classmethod
    def from_functions(
        cls, functions: Sequence[Callable[[Tensor], Tensor]], start: Any, *, noise: float = 0.0, optimum: Any = None
    ) -> Self:
        """A problem without data, in which `functions[i](x)` is `f_i`, written in PyTorch.

        Args:
            start: the first point. It sets the shape of `x`, and its type.
            noise: the standard deviation of what one sample adds to each coordinate of a gradient.
            optimum: the point at which `f` is least, or if you know `f` to be convex, `"solve"`.
        """
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            raise InputError("functions must be a list with a function of the point for each agent")
        if not 0 <= noise < math.inf:
            raise InputError(f"noise must not be negative, and is {noise}")
        shards = [(torch.zeros(1, 1), torch.tensor([place])) for place in range(len(functions))]
        return cls(Point(as_point(start, "start")), Functions(tuple(functions), float(noise)), shards, optimum=optimum)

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
        if self.collate and isinstance(self.model, str):
            raise InputError("collate is for a module of your own, as a built-in model takes rows of one size")
        object.__setattr__(self, "metrics", metrics_by_column(self.metrics))


def known_metric(name: str) -> str:
    """Return a metric's name in lower case, or refuse it."""
    if name.lower() not in NAMED_METRICS:
        raise unknown("metric", name, NAMED_METRICS)
    return name.lower()


def metrics_by_column(given: Mapping[str, Metric | str] | Sequence[str]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {column: known_metric(metric) if isinstance(metric, str) else metric for column, metric in given.items()}
    names = [given] if isinstance(given, str) else given
    if not all(isinstance(name, str) for name in names):
        raise InputError('a list of metrics holds names. Give functions in a dict, as {"auc": "auc", "mine": mine}')
    return {name: name for name in map(known_metric, names)}


def as_point(given: Any, key: str) -> Tensor:
    try:
        point = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{key} must be a tensor or an array of numbers, not {given!r}") from None
    if not point.isfinite().all():
        raise InputError(f"{key} holds NaN or an infinite value")
    return point if point.is_floating_point() else point.double()


def count_agents(problem: Problem) -> int:
    return int(problem.agents or 0) if callable(problem.shards) else len(problem.shards)
