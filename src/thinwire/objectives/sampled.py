"""The base of the objectives that draw their own batches: sampling, the penalties, and the count of samples."""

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
from thinwire.objectives.bad_rows import describe_bad_row, naming_bad_rows
from thinwire.objectives.objective import BatchSize, Objective
from thinwire.objectives.predictions import Answers
from thinwire.objectives.problem import Task
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Shards
from thinwire.objectives.smoothness import GivenSmoothness, Smoothness, estimate_curvature

CURVATURE_ROWS = 512
"""Curvature is estimated on at most this many of an agent's rows."""
ROWS_DRAWN_AT_ONCE = 2048
"""Small batches are drawn for several steps at once, as a call costs more than its draws."""


@dataclass
class Scores:
    """The result of evaluating models on whole shards. Each array has an entry for each shard or model."""

    sums: dict[str, np.ndarray]
    """The sums of "loss", "accuracy" and each of the user's metrics. An unknown accuracy is NaN."""
    labels: np.ndarray
    """How many labels "accuracy" is a sum over. The others are sums over rows."""
    gradient: Tensor | None = None
    """The sum of `∇f_i` over the local agents that are present."""


class SampledObjective(Objective):
    """The objective of a task. An agent's batch follows from the seed, the agent's number and the step alone.

    Args:
        local: the numbers of this process's agents.
        all_sizes: the number of rows at every agent that the run began with.
        cyclic: take the rows in their order, rather than at random.
    """

    def __init__(
        self, task: Task, local: range, all_sizes: list[int], seed: int, device: torch.device, cyclic: bool
    ) -> None:
        self.task = task
        self.local = local
        self.all_sizes = all_sizes
        self.sizes = task.train.sizes
        self.public_sizes = task.public_sizes
        self.seed = seed
        self.device = device
        self.dtype = task.dtype
        self._cyclic = cyclic
        self._require_rows()
        self.weights = self._agent_weights()
        """The factor on each local agent's mean loss. Over all agents their mean is 1."""
        self.replica = Replica(task.module, task.loss, task.dtype, device)
        self.parameters = self.replica.parameters
        self.shapes = self.parameters.shapes
        self._curvature: np.ndarray | None = None
        self._batches: dict[tuple[int, int], np.ndarray] = {}
        """The rows that have been drawn ahead, by the step and the batch size. They are only to be read."""
        self._set_up()
        self.buffers = self.replica.buffers
        self.restart("full")

    @abstractmethod
    def _set_up(self) -> None:
        """Find out what must be known of the model before the agents have any state."""

    def _require_rows(self) -> None:
        for agent, size in [*enumerate(self.all_sizes), *zip(self.local, self.sizes, strict=True)]:
            if not size:
                raise InputError(f"agent {agent} has no training rows. Give it some, or use fewer agents")

    def _agent_weights(self) -> np.ndarray:
        if self.task.weighting == "size":
            return self.public_sizes * len(self.all_sizes) / sum(self.all_sizes)
        return np.ones(len(self.sizes))

    # Before a run

    def check_data(self) -> None:
        """Run the starting model on every local row, and name the first that it cannot take."""
        self._check_shards(self.task.train, test=False)
        if self.task.test is not None:
            self._check_shards(self.task.test, test=True)

    def _check_shards(self, shards: Shards, test: bool) -> None:
        replica = self.replica
        with naming_bad_rows(replica, shards):
            scores = self.scores(replica.start, replica.start_statistics, test=test, gradient=not test)
        bad_shards = np.flatnonzero(~np.isfinite(scores.sums["loss"])).tolist()
        if not bad_shards and (scores.gradient is None or scores.gradient.isfinite().all()):
            return
        if fault := describe_bad_row(replica, shards, bad_shards or None):
            raise InputError(fault)
        if bad_shards and not test:
            agent = self.local[bad_shards[0]]
            raise InputError(f"agent {agent}'s loss is not finite before any step. Are all its labels ignored?")

    def plan_batches(self, batch_size: BatchSize) -> None:
        """Decide now how such batches will run, so that the first step's time does not include it."""

    @abstractmethod
    def batch_bytes(self, batch_size: int) -> float:
        """Estimate the memory that one gradient of the local agents needs, beyond their state."""

    def activation_bytes(self, rows: int) -> float:
        """Estimate what the model computes for so many of one agent's rows. It is infinite if that is not known."""
        return math.inf

    def has_compiled_gradients(self, batch_size: BatchSize) -> bool:
        """Whether the gradients of such batches come from a compiled loop."""
        return False

    def restart(self, batch_size: BatchSize) -> None:
        """Get ready for a new run, whose method has this batch size."""
        self.batch_size = batch_size
        self.samples = 0
        """How many rows the local agents have computed gradients on."""
        self.edits = None
        self.statistics = self.replica.start_statistics.repeat(len(self.local), 1)
        """Each local agent's buffers, such as BatchNorm's running statistics, as one row."""
        everyone = np.ones(len(self.local), bool)
        self.take_part(everyone, everyone)

    # During a run

    def take_part(self, present: np.ndarray, active: np.ndarray) -> None:
        self.present = present
        self._active_agents = int(active.sum())
        self._active_rows = int(self.sizes[active].sum())

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "buffers": self.statistics}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.samples = saved["samples"]
        # Format 1 lacks the buffers with `persistent=False`, which come last.
        self.statistics[:, : saved["buffers"].shape[1]] = saved["buffers"]

    def draw(self, t: int, batch_size: BatchSize | None) -> np.ndarray | None:
        """Return `rows_at` this step, and count them as samples. `batch_size` defaults to the method's."""
        size = batch_size or self.batch_size
        self.samples += self._active_rows if size == "full" else size * self._active_agents
        return self.rows_at(t, size)

    def rows_at(self, t: int, size: BatchSize) -> np.ndarray | None:
        """Return each agent's batch at step `t`, as `[agents, size]` places in its shard, or None for all rows."""
        if size == "full":
            return None
        if self._cyclic:
            return (t * size + np.arange(size)) % self.sizes[:, None]
        if (t, size) not in self._batches:
            steps = max(1, ROWS_DRAWN_AT_ONCE // (size * len(self.sizes)))
            drawn = random.batches(self.seed, self.local.start, self.sizes, t, steps, size)
            self._batches = {(t + later, size): rows for later, rows in enumerate(drawn)}
        return self._batches[t, size]

    def keys(self, t: int, purpose: int) -> np.ndarray:
        """Return each local agent's random key for this step and purpose."""
        return random.make_keys(self.seed, self.local.start, len(self.local), t, purpose)

    def penalty(self, x: Tensor) -> Tensor:
        """Return the sum of the `l2` and `nonconvex` penalties at each point."""
        squares = x.square()
        return (self.task.l2 / 2 * squares + self.task.nonconvex * squares / (1 + squares)).sum(-1)

    def _coordinates(self, only: np.ndarray | None) -> np.ndarray:
        """Return the coordinates of each agent's fractional gradient: `only`, or else all."""
        if only is not None:
            return only
        return np.tile(np.arange(self.size), (len(self.local), 1))

    # Evaluation

    @abstractmethod
    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        """Evaluate one model on every local shard, or each agent's own model on its own shard."""

    def outcomes(
        self, x: Tensor, statistics: Tensor, shards: Shards, places: range
    ) -> Iterator[tuple[int, Answers | Tensor]]:
        """Yield each of these shards' places, with one model's answers or a regression's errors, perhaps in parts."""
        return iter(())

    def full_gradient(self, x: Tensor, statistics: Tensor) -> Tensor:
        """Return the sum of the local agents' `∇f_i` at one point, on all their data. This counts no samples."""
        gradient = self.scores(x, statistics, gradient=True).gradient
        assert gradient is not None
        return gradient

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self._curvature is None:
            size: BatchSize = "full" if max(self.all_sizes) <= CURVATURE_ROWS else CURVATURE_ROWS
            epsilon = torch.finfo(self.parameters.precision).eps
            points = x.expand(len(self.local), -1)
            self._curvature = estimate_curvature(lambda at: self.gradient(at, 0, size), points, self.shapes, epsilon)
        block_sizes = list(map(math.prod, self.shapes)) if layerwise else [self.size]
        return GivenSmoothness(self._curvature, block_sizes)
