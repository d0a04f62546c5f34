"""What objectives over shards of data share: batches, penalties, the count of samples, and scores."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.answers import Answers
from thinwire.objectives.diagnosis import bad_row, naming_bad_rows
from thinwire.objectives.objective import BatchSize, Objective
from thinwire.objectives.problem import Task
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Shards
from thinwire.objectives.smoothness import GivenSmoothness, Smoothness, estimate_curvature

CURVATURE_ROWS = 512


@dataclass
class Scores:
    """`sums` holds, for "loss", "accuracy" and each user's metric, each shard's sum. An unknown accuracy is NaN."""

    sums: dict[str, np.ndarray]
    labels: np.ndarray
    """How many labels each shard's "accuracy" is a sum over. The others are sums over its rows."""
    gradient: Tensor | None = None
    """The sum of `∇f_i` over the local agents that are present."""


class SampledObjective(Objective):
    """Of the agents `local`. `all_sizes` has the number of rows at every agent that the run began with."""

    def __init__(
        self, task: Task, local: range, all_sizes: list[int], seed: int, device: torch.device, cyclic: bool
    ) -> None:
        self.task, self.seed, self.device, self.dtype, self._cyclic = task, seed, device, task.dtype, cyclic
        self.local, self.sizes, self.all_sizes = local, task.train.sizes, all_sizes
        for agent, size in [*enumerate(all_sizes), *zip(local, self.sizes, strict=True)]:
            if not size:
                raise InputError(f"agent {agent} has no training rows. Give it some, or use fewer agents")
        by_size = self.sizes * len(self.all_sizes) / sum(self.all_sizes)
        self.weights = by_size if task.weighting == "size" else np.ones(len(self.sizes))
        self.replica = Replica(task.module, task.loss, task.dtype, device)
        self.parameters, self.shapes = self.replica.parameters, self.replica.parameters.shapes
        self._curvature: np.ndarray | None = None
        self.rehearse()
        self.buffers = self.replica.buffers
        self.restart("full")

    def rehearse(self) -> None:
        """Find out what must be known of the model before it has any state."""

    def plan_batches(self, batch_size: BatchSize) -> None:
        """Settle how such batches will run, off the first step's clock."""

    def restart(self, batch_size: BatchSize) -> None:
        """Get ready for a new run."""
        self.batch_size, self.samples, self.edits = batch_size, 0, None
        self.statistics = self.replica.start_statistics.repeat(len(self.local), 1)
        """Each local agent's buffers."""
        self.take_part(*np.ones((2, len(self.local)), bool))

    def take_part(self, present: np.ndarray, active: np.ndarray) -> None:
        self.present, self._drawing, self._rows = present, int(active.sum()), int(self.sizes[active].sum())

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "buffers": self.statistics}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.samples = saved["samples"]
        self.statistics[:, : saved["buffers"].shape[1]] = saved["buffers"]  # format 1 lacks those that are not saved

    def check_data(self) -> None:
        """Run the starting model on every local row, and name the first that it cannot take."""
        replica = self.replica
        for test, shards in ((False, self.task.train), (True, self.task.test)):
            if shards is None:
                continue
            with naming_bad_rows(replica, shards):
                scores = self.scores(replica.start, replica.start_statistics, test=test, gradient=not test)
            spoilt = np.flatnonzero(~np.isfinite(scores.sums["loss"])).tolist()
            if not spoilt and (scores.gradient is None or scores.gradient.isfinite().all()):
                continue
            if fault := bad_row(replica, shards, spoilt or None):
                raise InputError(fault)
            if spoilt and not test:
                raise InputError(
                    f"agent {self.local[spoilt[0]]}'s loss is not finite before any step. Are all its labels ignored?"
                )

    def draw(self, t: int, batch_size: BatchSize | None) -> np.ndarray | None:
        """Each agent's rows at step `t`, or None for all of them, counted as samples."""
        size = batch_size or self.batch_size
        self.samples += self._rows if size == "full" else size * self._drawing
        return self.rows_at(t, size)

    def rows_at(self, t: int, size: BatchSize) -> np.ndarray | None:
        if size == "full":
            return None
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

    def outcomes(self, x: Tensor, statistics: Tensor, shards: Shards) -> Iterator[tuple[int, Answers | Tensor]]:
        """One model's answers, or a regression's errors, with their shard's place. A shard may come in parts."""
        return iter(())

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
            precision = torch.finfo(self.parameters.precision).eps
            points = x.expand(len(self.local), -1)
            self._curvature = estimate_curvature(lambda p: self.gradient(p, 0, size), points, self.shapes, precision)
        return GivenSmoothness(self._curvature, list(map(math.prod, self.shapes)) if layerwise else [self.size])
