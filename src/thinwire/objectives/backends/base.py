"""The interface of a gradient back end, and what all back ends share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.objectives.bad_rows import naming_bad_rows
from thinwire.objectives.chunking import ShardRunner
from thinwire.objectives.model_profile import ModelProfile, profile_model
from thinwire.objectives.problem import Task
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, tensors_in

CPU_GROUP_BYTES = 2**24
"""Agents run together in groups that fit the CPU's cache."""
GPU_GROUP_BYTES = 2**30


class UnsupportedModelError(RuntimeError):
    """A back end cannot stand in for the replica. The message says why, as in "it has hooks"."""


class Gradients(NamedTuple):
    """What a back end computes. Each tensor has a row for each local agent."""

    values: Tensor
    """The gradients of `f_i`, with the agent's weight and the penalties."""
    statistics: Tensor
    """The buffers, such as BatchNorm's running statistics, after the forward pass."""
    edits: Tensor | None = None
    """How the module changed its own weights, if it did."""


class _KeptBatch(NamedTuple):
    draw: tuple[int, bytes]
    """The step and the rows."""
    batch: Batch
    versions: list[int]


class Workload:
    """The functions to differentiate: the replica and its loss, on each local agent's training shard.

    Args:
        weights: the factor on each agent's mean loss.
    """

    def __init__(self, task: Task, replica: Replica, weights: np.ndarray, seed: int, local: range) -> None:
        self.task = task
        self.replica = replica
        self.weights = weights
        self.seed = seed
        self.local = local
        self.agents = len(local)
        self._kept: _KeptBatch | None = None

    @cached_property
    def profile(self) -> ModelProfile:
        """The model's profile. The first use measures it, which overwrites the weights in the replica."""
        with naming_bad_rows(self.replica, self.task.train):
            return profile_model(self.replica, self.task.train, self.task.originals)

    @cached_property
    def shard_runner(self) -> ShardRunner:
        return ShardRunner(self.replica, self.profile)

    def group_size(self, batch_size: int) -> int:
        """Return how many agents can run such a batch at once. It is 0 if even one batch is too large."""
        budget = CPU_GROUP_BYTES if self.replica.device.type == "cpu" else GPU_GROUP_BYTES
        bytes_per_agent = self.profile.whole_pass.bytes_for(batch_size) + 2 * self.replica.start.nbytes
        return int(budget // bytes_per_agent)

    def stacked_batch(self, agents: slice, rows: np.ndarray) -> Batch:
        """Return these agents' rows on the device, with the agent as the first axis."""
        return self.replica.convert(self.task.train.take_stacked(range(agents.start, agents.stop), rows))

    def cached_batch(self, t: int, rows: np.ndarray) -> Batch:
        """Return the stacked batch of the first `len(rows)` agents.

        A step's second gradient, or the next probe, gets the same batch again, unless the model changed it in place.
        """
        draw = (t, rows.tobytes())
        kept = self._kept
        if kept is None or kept.draw != draw or _versions(kept.batch) != kept.versions:
            batch = self.stacked_batch(slice(0, len(rows)), rows)
            kept = _KeptBatch(draw, batch, _versions(batch))
            self._kept = kept
        return kept.batch

    def add_nonconvex(self, gradient: Tensor, x: Tensor, factor: float = 1.0) -> Tensor:
        """Add `factor` times the gradient of the non-convex penalty to `gradient`, in place, and return that."""
        if self.task.nonconvex:
            gradient.addcdiv_(x, x.square().add_(1).square_(), value=2 * factor * self.task.nonconvex)
        return gradient


class Backend(ABC):
    """One way to compute the gradients of a workload."""

    name: ClassVar[str]
    is_compiled: ClassVar[bool] = False
    """Whether it computes in a compiled loop, and not in PyTorch."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._replica = workload.replica
        self._l2 = workload.task.l2

    @abstractmethod
    def gradients(self, t: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor) -> Gradients:
        """Return every local agent's gradient at step `t`, and change none of the arguments.

        Args:
            rows: each agent's batch, as `[agents, batch_size]` places in its shard, or None for the whole shard.
            x: the points, as `[agents, d]`, or `[d]` if all agents share one.
            statistics: each agent's buffers before the step.
        """


class FastBackend(Backend):
    """A back end that does not call the replica's `backward`, and so must pass a probe before it is used."""

    @abstractmethod
    def on_batch(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        """Compute some agents' gradients on a given batch, and return their losses. The probe calls this.

        The agent is the first axis of every argument. Each row of `result` gets the gradient of the agent's loss, times
        its weight, plus `l2 x`. The buffers in `statistics` are updated in place.
        """


class StackedBackend(FastBackend):
    """A fast back end that follows the module's own `forward`, on batches that are stacked by agent.

    It takes no whole shards. As `forward` may act differently from one step to the next, it may raise at any step.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._weights = torch.tensor(workload.weights, dtype=self._replica.dtype).to(self._replica.device)

    def gradients(self, t: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor) -> Gradients:
        assert rows is not None
        x = x.expand(self._workload.agents, -1)
        result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        statistics = statistics.clone()
        with torch.enable_grad():
            self._fill(t, rows, x, result, statistics)
        return Gradients(self._workload.add_nonconvex(result, x), statistics)

    def _fill(self, t: int, rows: np.ndarray, x: Tensor, result: Tensor, statistics: Tensor) -> None:
        """Call `on_batch` for all agents at once."""
        self.on_batch(self._workload.cached_batch(t, rows), x, self._weights, result, statistics)


def _versions(batch: Batch) -> list[int]:
    """Return PyTorch's count of in-place changes for each tensor."""
    return [tensor._version for tensor in tensors_in(batch)]
