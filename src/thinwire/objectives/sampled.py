"""What objectives over shards of data share: batches, penalties, the count of samples, and scores."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from thinwire.data.rows import gather_lists
from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.network.team import Team
from thinwire.objectives.flat import saved_buffers, trained_parameters
from thinwire.objectives.objective import BatchSize, Objective
from thinwire.objectives.problem import Task
from thinwire.objectives.smoothness import GivenSmoothness, Smoothness, estimate_curvature

CURVATURE_ROWS = 512


@dataclass
class Scores:
    """`sums` holds, for "loss", "accuracy" and each user's metric, each shard's sum over its rows."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)
    gradient: Tensor | None = None
    """The sum of the local agents' `∇f_i`."""


class SampledObjective(Objective):
    def __init__(self, task: Task, team: Team, seed: int, device: torch.device, cyclic: bool) -> None:
        self.task, self.seed, self.device, self.dtype, self._cyclic = task, seed, device, task.dtype, cyclic
        self.local, self.sizes = team.block(task.agents), task.train.sizes
        self.all_sizes = gather_lists(team.gather, self.sizes.tolist())
        if 0 in self.all_sizes:
            raise InputError(f"agent {self.all_sizes.index(0)} has no training rows. Give it some, or use fewer agents")
        self._rows = int(self.sizes.sum())
        by_size = self.sizes * task.agents / sum(self.all_sizes)
        self.weights = by_size if task.weighting == "size" else np.ones(len(self.sizes))
        # Half-precision weights stay so in the module, under a float32 state.
        widen = torch.float64 if self.dtype == torch.float64 else None
        is_double = any(parameter.dtype == torch.float64 for parameter in task.module.parameters())
        self.module = task.module.to(device, self.dtype if is_double else widen)
        self.parameters, self.buffers = trained_parameters(self.module), saved_buffers(self.module)
        self.shapes = self.parameters.shapes
        self._curvature: np.ndarray | None = None
        self.restart("full")

    def restart(self, batch_size: BatchSize) -> None:
        """Get ready for a new run."""
        self.batch_size, self.samples = batch_size, 0
        self.statistics = self.buffers.flatten(torch.float64).to(self.device).repeat(len(self.local), 1)
        """Each local agent's buffers."""

    def draw(self, t: int, batch_size: BatchSize | None) -> np.ndarray | None:
        """Each agent's rows at step `t`, or None for all of them. They count as samples."""
        size = batch_size or self.batch_size
        if size == "full":
            self.samples += self._rows
            return None
        self.samples += size * len(self.local)
        if self._cyclic:
            return (t * size + np.arange(size)) % self.sizes[:, None]
        return random.integers(self.keys(t, random.BATCH), self.sizes, size)

    def keys(self, t: int, purpose: int) -> np.ndarray:
        return random.make_keys(self.seed, self.local.start, len(self.local), t, purpose)

    def penalty(self, x: Tensor) -> Tensor:
        squares = x.square()
        return (self.task.l2 / 2 * squares + self.task.nonconvex * squares / (1 + squares)).sum(-1)

    @abstractmethod
    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        """Evaluate one model on every local shard, or each agent's own model on its own shard."""

    def full_gradient(self, x: Tensor, statistics: Tensor) -> Tensor:
        """The sum of the local agents' `∇f_i` at one point, on all their data. It counts no samples."""
        gradient = self.scores(x, statistics, gradient=True).gradient
        assert gradient is not None
        return gradient

    @abstractmethod
    def batch_bytes(self, batch_size: int) -> float:
        """The memory that one gradient of the local agents needs, beyond their state."""

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self._curvature is None:
            size: BatchSize = "full" if max(self.all_sizes) <= CURVATURE_ROWS else CURVATURE_ROWS
            precision = max(torch.finfo(parameter.dtype).eps for parameter in self.parameters.tensors.values())
            points = x.expand(len(self.local), -1)
            self._curvature = estimate_curvature(lambda p: self.gradient(p, 0, size), points, self.shapes, precision)
        return GivenSmoothness(self._curvature, list(map(math.prod, self.shapes)) if layerwise else [self.size])
