"""What a method sees of the data."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from thinwire.objectives.fractional import Caputo
from thinwire.objectives.smoothness import Smoothness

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

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @abstractmethod
    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        """A new `[agents, d]` tensor. `batch_size` defaults to the method's."""

    @abstractmethod
    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        """Like `gradient`. Given `only`, agent i's row is computed at `only[i]` and may be zero elsewhere."""

    @abstractmethod
    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        """The local agents' smoothness matrices; estimates are made at the shared point `x`."""
