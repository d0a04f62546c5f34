"""What a method sees of the data."""

import logging
import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from thinwire.objectives.fractional import Caputo
from thinwire.objectives.smoothness import Smoothness

log = logging.getLogger("thinwire")

BatchSize = int | Literal["full"]


class Objective(ABC):
    """Gives each local agent's gradient, at given points, on the batch of a given step.

    Points are `[agents, d]`, or `[d]` if all agents share one. Calls with the same `t` use the same batch and the same
    dropout masks.
    """

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the trained parameter tensors, which a point holds end to end."""
    dtype: torch.dtype
    device: torch.device
    edits: Tensor | None = None
    """What each agent's module did to its own weights in the last gradient, as an embedding's `max_norm` does."""

    _lost_edits: Tensor | bool = False
    _has_warned = False

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def take_part(self, present: np.ndarray, active: np.ndarray) -> None:  # noqa: B027
        """From now on, only the `present` local agents count in sums, and only the `active` ones draw samples."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:  # noqa: B027
        pass

    def keep_edits(self, x: Tensor, agents: int) -> None:
        """After a step, let them count, as they do in a plain loop."""
        if self.edits is not None and (x.dim() == 2 or agents == 1):
            x += self.edits.view(x.shape)
        elif self.edits is not None:
            self._lost_edits = self.edits.any()
        self.edits = None

    def warn_of_lost_edits(self) -> None:
        """Apart from the step, which must not wait for a GPU."""
        if not self._has_warned and self._lost_edits:
            self._has_warned = True
            log.warning("the model changes its own weights, and with a server that counts for the gradient only")

    @abstractmethod
    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        """A new `[agents, d]` tensor. `batch_size` defaults to the method's."""

    def loss(self, x: Tensor, t: int) -> Tensor:
        """Each local agent's `f_i`, of which `gradient(x, t)` is the gradient. It counts no samples."""
        raise NotImplementedError(f"{type(self).__name__} gives no loss")

    @abstractmethod
    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        """Like `gradient`. Given `only`, agent i's row is computed at `only[i]` and may be zero elsewhere."""

    @abstractmethod
    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        """The local agents' smoothness matrices; estimates are made at the shared point `x`."""
