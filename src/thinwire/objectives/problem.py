"""What a user asks to minimise, as a `Problem`, and one process's part of it, as a `Task`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.data import Data, Schema
from thinwire.errors import InputError, unknown
from thinwire.objectives.models import BuiltModel, Loss
from thinwire.objectives.shards import Shards, is_flat_pair
from thinwire.parameters import require_usable

Metric = Callable[[Any, Any], Tensor | float]

MOST_CLASSES = 10**6
METRICS_OF_CLASSES = ("auc", "precision", "recall", "f1", "balanced_accuracy")
METRICS_OF_NUMBERS = ("rmse", "mae")
NAMED_METRICS = (*METRICS_OF_CLASSES, *METRICS_OF_NUMBERS)
"""The metrics that a problem may ask for by name. `metrics/tallies.py` computes them."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, a loss and each agent's data, which `thinwire.run` trains.

    The `n` agents look for one point `x`, the model's trained parameters, that is best for all of their data. Agent i
    has the `m_i` rows of `shards[i]`, and can compute only its own `f_i`:

        f(x)   = (f_1(x) + ... + f_n(x)) / n
        f_i(x) = w_i loss(model(inputs_i), targets_i) + l2 / 2 * sum(x²) + nonconvex * sum(x² / (1 + x²))

    The weight `w_i` is 1, or with `weighting="size"` it is `n m_i / (m_1 + ... + m_n)`.

    Args:
        model: an `nn.Module`, which is copied and never changed. Or the name of a built-in model: `"logistic"`,
            `"two-layer-logistic"`, `"sigmoid-linear"`, `"softmax"`, `"mlp"` or `"lenet5"`.
        loss: `loss(output, targets)`, the mean over a batch. It is None for a built-in model, which has its own.
        shards: one `(inputs, targets)` or `Dataset` for each agent. Or a function from an agent's number to its data,
            which a process calls for its own agents only. Inputs may be tuples or dicts of tensors.
        agents: how many there are, if `shards` is a function.
        test: data for the `test_` columns, in the same forms as `shards`, or as one set for all.
        l2: the factor of the quadratic penalty.
        nonconvex: the factor of the bounded, non-convex penalty.
        weighting: `"equal"` gives each agent the same say, and `"size"` each row.
        metrics: names, such as `["auc", "f1"]`, which fill the columns `NAME` and `test_NAME`. Or a dict from columns
            to names and to your own functions. Each `metric(output, targets)` is a mean over a batch, like the loss.
        classes: how many a built-in model has. By default the highest label says so, which privacy does not allow
            between processes or sites.
        positive: which of two classes, 0 or 1, precision, recall and F1 are about.
        class_weight: `"balanced"`, or a list or dict with a weight for each class. It multiplies each row's loss.
        collate: makes `(inputs, targets)` of a list of a `Dataset`'s items, as a `DataLoader`'s `collate_fn` does.
        optimum: the point at which `f` is least, or a module with those weights, or for a convex built-in model
            `"solve"`. It gives the columns `optimality_gap` and `distance`.

    Example:
        Alone, the two agents would fit the lines `y = x` and `y = 3 x`. Together they find `y = 2 x`.

        >>> inputs = torch.tensor([[-1.0], [1.0]])
        >>> shards = [(inputs, 1 * inputs), (inputs, 3 * inputs)]
        >>> problem = thinwire.Problem(torch.nn.Linear(1, 1, bias=False), torch.nn.functional.mse_loss, shards)
        >>> result = thinwire.run(problem, thinwire.DSGD(lr=0.25, batch_size="full"), "ring", steps=20)
        >>> round(result.model.weight.item(), 3)
        2.0
    """

    # An experiment file gives a `BuiltModel` and `Data`, which it has made for this process.
    model: nn.Module | str | BuiltModel
    loss: Loss | None
    shards: Sequence[Any] | Callable[[int], Any] | Data = field(repr=False)
    _: KW_ONLY
    agents: int | None = None
    test: Any = field(default=None, repr=False)
    l2: float = 0.0
    nonconvex: float = 0.0
    weighting: Literal["equal", "size"] = "equal"
    metrics: Mapping[str, Metric | str] | Sequence[str] = field(default_factory=dict)
    classes: int | None = None
    positive: int = 1
    class_weight: Literal["balanced"] | Mapping[Any, float] | Sequence[float] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    optimum: Any = field(default=None, repr=False)

    @classmethod
    def from_functions(
        cls, functions: Sequence[Callable[[Tensor], Tensor]], start: Any, *, noise: float = 0.0, optimum: Any = None
    ) -> Self:
        """Return a problem without data, in which `functions[i](x)` is `f_i`, written in PyTorch.

        Noise stands in for sampling. With a standard normal ξ, the gradient on a batch of `b` samples is

            ∇f_i(x) + noise / sqrt(b) * ξ

        and a `"full"` batch has no noise.

        Args:
            start: the first point. It sets the shape of `x`, and its type.
            noise: the standard deviation of what one sample adds to each coordinate of a gradient.
            optimum: the point at which `f` is least, or if you know `f` to be convex, `"solve"`.

        Example:
            >>> functions = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
            >>> problem = thinwire.Problem.from_functions(functions, start=[0.0], optimum=[3.0])
            >>> result = thinwire.run(problem, thinwire.DSGD(lr=0.25), "ring", steps=20)
            >>> result.metrics[0]["distance"], round(result.metrics[-1]["distance"], 3)
            (3.0, 0.0)
        """
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            raise InputError("functions must be a list with a function of the point for each agent")
        if not 0 <= noise < math.inf:
            raise InputError(f"noise must not be negative, and is {noise}")
        model = Point(as_point(start, "start"))
        loss = Functions(tuple(functions), float(noise))
        shards = [(torch.zeros(1, 1), torch.tensor([place])) for place in range(len(functions))]
        return cls(model, loss, shards, optimum=optimum)

    def __post_init__(self) -> None:
        self._check_model()
        self._check_agents()
        for key in ("l2", "nonconvex", "positive", "classes"):
            value = getattr(self, key)
            if isinstance(value, np.generic):  # NumPy's numbers cannot be written as JSON
                object.__setattr__(self, key, value.item())
        self._check_options()
        object.__setattr__(self, "metrics", metrics_by_column(self.metrics))

    def _check_model(self) -> None:
        if not isinstance(self.model, nn.Module | str | BuiltModel):
            raise InputError(f"model must be an nn.Module or a built-in name, not {type(self.model).__name__}")
        if isinstance(self.model, nn.Module):
            require_usable(self.model.parameters(), "the model")
        if isinstance(self.model, nn.parallel.DistributedDataParallel):
            raise InputError("the model is wrapped in DDP, which would average the agents' gradients. Pass its .module")
        if isinstance(self.model, nn.Module) == (self.loss is None):
            raise InputError("give a loss with an nn.Module, and loss=None with a built-in model, which has its own")

    def _check_agents(self) -> None:
        if isinstance(self.shards, Data):
            return
        if callable(self.shards):
            if self.agents is None:
                raise InputError("shards is a function, so say how many agents there are with agents=")
        elif is_flat_pair(self.shards) or not isinstance(self.shards, Sequence):
            raise InputError("shards must be a list with one entry per agent, or a function of the agent's number")
        elif self.agents not in (None, len(self.shards)):
            raise InputError(f"there are {len(self.shards)} shards for agents={self.agents}")
        if not isinstance(self.agents, Integral | None):
            raise InputError(f"agents must be a whole number, not {self.agents!r}")
        if count_agents(self) < 1:
            raise InputError("a problem needs at least one agent")

    def _check_options(self) -> None:
        if not (0 <= self.l2 < math.inf and 0 <= self.nonconvex < math.inf):
            raise InputError(f"l2 and nonconvex must not be negative, and are {self.l2} and {self.nonconvex}")
        if self.weighting not in ("equal", "size"):
            raise InputError(f'weighting must be "equal" or "size", not {self.weighting!r}')
        if not isinstance(self.positive, int) or self.positive not in (0, 1):
            raise InputError(f"positive must be 0 or 1, the number of one of two classes, not {self.positive!r}")
        if self.classes is not None and not (isinstance(self.classes, int) and 2 <= self.classes <= MOST_CLASSES):
            raise InputError(f"classes must be their number, from 2 to {MOST_CLASSES:,}, not {self.classes!r}")
        if self.classes and not isinstance(self.model, str):
            raise InputError("classes is for a built-in model. A module of your own has its outputs already")
        if self.collate and isinstance(self.model, str):
            raise InputError("collate is for a module of your own, as a built-in model takes rows of one size")


@dataclass(frozen=True)
class Task:
    """A problem as one process holds it: its own copy of the module, and the local agents' data."""

    module: nn.Module
    loss: Loss
    agents: int
    """The number of agents in all processes."""
    train: Shards
    test: Shards | None
    shared_test: bool
    """Whether `test` is one set for all, and not a shard for each agent."""
    dtype: torch.dtype
    """The type of the points and of a method's state."""
    _: KW_ONLY
    l2: float = 0.0
    nonconvex: float = 0.0
    weighting: str = "equal"
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    """The user's own metrics, by column."""
    named_metrics: Mapping[str, str] = field(default_factory=dict)
    """The names of the built-in metrics, by column."""
    positive: int = 1
    """The class that precision and recall are about, if there are two."""
    optimum: Tensor | Literal["solve"] | None = None
    is_convex: bool = False
    """Whether it is a built-in model with a convex loss."""
    link: int | None = None
    """Which closed form in `kernels/linear.py` the module and its loss have, if any."""
    schema: Schema | None = None
    originals: Sequence[Tensor] = ()
    """The parameters of the user's module, if `module` is a copy of it."""
    counted_rows: np.ndarray | None = None
    """Under privacy, each local agent's rows together with those that cannot be used."""

    @property
    def public_sizes(self) -> np.ndarray:
        """The local agents' numbers of training rows, as the others know them."""
        return self.train.sizes if self.counted_rows is None else self.counted_rows


class Point(nn.Module):
    """The model of `Problem.from_functions`, which is nothing but its parameter."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(start.detach().clone())

    def forward(self) -> Tensor:
        return self.x


@dataclass(frozen=True)
class Functions:
    """The loss of `Problem.from_functions`. Each agent has one row, whose target is the place of its function."""

    functions: Sequence[Callable[[Tensor], Tensor]]
    noise: float

    def __call__(self, x: Tensor, place: Tensor) -> Tensor:
        return self.functions[int(place)](x)


def count_agents(problem: Problem) -> int:
    if isinstance(problem.shards, Data):
        return problem.shards.agents
    if callable(problem.shards):
        return int(problem.agents or 0)
    return len(problem.shards)


def as_point(given: Any, key: str) -> Tensor:
    """Return a user's numbers as a floating-point tensor, or refuse them. `key` names the argument."""
    try:
        point = given.detach() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{key} must be a tensor or an array of numbers, not {given!r}") from None
    if not point.isfinite().all():
        raise InputError(f"{key} holds NaN or an infinite value")
    return point if point.is_floating_point() else point.double()


def metrics_by_column(given: Mapping[str, Metric | str] | Sequence[str]) -> dict[str, Any]:
    """Return a user's metrics as a dict from each column to a known name or a function."""
    if isinstance(given, Mapping):
        return {column: known_metric(metric) if isinstance(metric, str) else metric for column, metric in given.items()}
    names = [given] if isinstance(given, str) else given
    if not all(isinstance(name, str) for name in names):
        raise InputError('a list of metrics holds names. Give functions in a dict, as {"auc": "auc", "mine": mine}')
    return {name: name for name in map(known_metric, names)}


def known_metric(name: str) -> str:
    """Return a metric's name in lower case, or refuse it."""
    if name.lower() not in NAMED_METRICS:
        raise unknown("metric", name, NAMED_METRICS)
    return name.lower()
