"""The interface through which a method sees the data."""

import logging
import math
from abc import ABC, abstractmethod
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels.combine import combine
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.smoothness import Smoothness

log = logging.getLogger("thinwire")

BatchSize = int | Literal["full"]


class Carry(Protocol):
    """Carries a running estimate `v` of the gradients to a new point. `Objective.carry_from` returns one."""

    def __call__(self, v: Tensor, to: Tensor, beta: float) -> Tensor:
        """Return `g(to) + (1 - beta) (v - g(x_old))`, as a new tensor."""


class Objective(ABC):
    """Gives each local agent's gradient, at given points, on the batch of a given step.

    A method gets an objective in `init` and `step`, and never builds one. The local agents are those of this process.

    `x` holds a point for each of them, as `[agents, d]`, or it is `[d]` if they share one. A point is the model's `d`
    trained parameters, end to end. `t` is the step, which fixes agent i's batch `ξ_i(t)` and its dropout masks:

        gradient(x, t)[i] = ∇f_i(x[i]; ξ_i(t))

    So two calls with the same `t` differ only by their points. That does not hold under privacy, where each call has
    its own batch and noise. Variance reduction should therefore use `carry_from`.

    Example:
        >>> class LocalDescent(thinwire.Method):
        ...     lr: float
        ...     def init(self, x, objective, network):
        ...         return thinwire.State(x=x)
        ...     def step(self, s, t, objective, network):
        ...         s.x -= self.lr * objective.gradient(s.x, t)
        ...         return s
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0])
        >>> thinwire.run(problem, LocalDescent(lr=0.25), "ring", steps=1).points.tolist()
        [[0.5], [2.5]]
    """

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the trained parameter tensors, which a point holds end to end."""
    dtype: torch.dtype
    device: torch.device
    edits: Tensor | None = None
    """What each agent's module did to its own weights in the last gradient, as an embedding's `max_norm` does."""

    _has_lost_edits: Tensor | bool = False
    _has_warned_of_edits = False

    @property
    def size(self) -> int:
        """The number of values in a point, `d`."""
        return sum(map(math.prod, self.shapes))

    # What methods call

    @abstractmethod
    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        """Return the gradients as a new `[agents, d]` tensor. `batch_size` defaults to the method's."""

    def carry_from(self, x_old: Tensor, t: int) -> Carry:
        """Begin a step of variance reduction at `x_old`, and return the function that ends it at the new point:

            carry(V, to=X, beta=β) = g(X) + (1 - β) (V - g(X_old))

        Both gradients are on the batch of step `t`. The first is taken now, so that it can overlap an exchange.
        """
        g_old = self.gradient(x_old, t)

        def carry(v: Tensor, to: Tensor, beta: float) -> Tensor:
            g = self.gradient(to, t)
            return combine(g, 1 - beta, v, minus=g_old, out=g)

        return carry

    def loss(self, x: Tensor, t: int) -> Tensor:
        """Return each local agent's `f_i`, of which `gradient(x, t)` is the gradient. This counts no samples."""
        raise NotImplementedError(f"{type(self).__name__} gives no loss")

    @abstractmethod
    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        """Return the fractional gradients, in the same form as `gradient`.

        Given `only`, agent i's row is computed at the coordinates `only[i]`, and may be zero elsewhere.
        """

    @abstractmethod
    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        """Return the local agents' smoothness matrices. Any estimate is made at the shared point `x`."""

    # What the training loop calls

    def for_trial(self, agents: int) -> "Objective":
        """Return the objective for a step of this many agents that is thrown away."""
        return self

    def note_start(self) -> None:  # noqa: B027
        """Take note that a method is about to start, with its `init`."""

    def take_part(self, present: np.ndarray, active: np.ndarray) -> None:  # noqa: B027
        """From now on, count only the `present` local agents in sums, and the samples of only the `active` ones."""

    def keep_edits(self, x: Tensor, agents: int) -> None:
        """After a step, add to `x` what the module did to its own weights, as a plain loop would keep it.

        With a server, several agents share one point and may have changed it differently. Their edits are dropped.
        """
        if self.edits is None:
            return
        if x.dim() == 2 or agents == 1:
            x += self.edits.view(x.shape)
        else:
            self._has_lost_edits = self.edits.any()
        self.edits = None

    def warn_of_lost_edits(self) -> None:
        """Say once that edits were dropped. This is no part of the step, because it has to wait for a GPU."""
        if not self._has_warned_of_edits and self._has_lost_edits:
            self._has_warned_of_edits = True
            log.warning("the model changes its own weights, and with a server that counts for the gradient only")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:  # noqa: B027
        pass
