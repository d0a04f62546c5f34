"""The interface of a clipper."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels.linear import LARGEST_NORM
from thinwire.objectives.backends.base import Workload


class Query(NamedTuple):
    """Asks of each row for `u = g(x) - old_weight * g(x_old)`, cut to the length `clip`.

    The points have a row for each agent. Without `x_old`, `u` is the plain gradient.
    """

    x: Tensor
    clip: float
    x_old: Tensor | None = None
    old_weight: float = 0.0

    @property
    def terms(self) -> list[tuple[Tensor, float]]:
        """Each point, with the weight of its gradient."""
        if self.x_old is None:
            return [(self.x, 1.0)]
        return [(self.x, 1.0), (self.x_old, -self.old_weight)]


class Sample(NamedTuple):
    """One agent's part in a query."""

    rows: np.ndarray
    """Places in its shard. There may be none."""
    seed: int
    """For whatever the model or the data set draws. With a known seed, one row could shift the others' dropout."""


class Clipper(ABC):
    """One way to sum clipped gradients, without the penalties or the agents' weights."""

    name: ClassVar[str]

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._replica = workload.replica
        self._shards = workload.task.train

    @abstractmethod
    def add_clipped_gradients(self, query: Query, samples: Sequence[Sample], total: Tensor) -> None:
        """Add to each row of `total` the sum of the clipped `u` over that agent's sample.

        The samples are those of the first local agents. A probe leaves the rest out.
        """


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    """Return `min(1, clip / norm)` for each norm, and zero for one that is not finite."""
    factors = torch.where(norms > clip, clip / norms, 1.0)
    return torch.where(norms.isfinite(), factors, 0.0)


def exact_norms(rows: Tensor) -> Tensor:
    """Return the norms along the last axis. In float32 the squares of tiny or huge entries would be lost.

    One above `LARGEST_NORM` counts as infinite.
    """
    norms = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)
    return norms.masked_fill_(norms > LARGEST_NORM, torch.inf)


def without_non_finite(values: Tensor) -> Tensor:
    """Put zero for NaN and infinity, which a factor of zero would not remove."""
    return values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
