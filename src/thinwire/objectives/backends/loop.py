"""The back end that takes any module: the agents use the replica in turn, each with an ordinary `backward`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels import random
from thinwire.objectives.backends.base import Backend, Gradients


class AgentStep(NamedTuple):
    """What fixes one agent's function of the point at one step."""

    place: int
    """The agent's place among the local agents."""
    key: int
    """The seed of its random draws, such as dropout masks."""
    rows: np.ndarray | None
    """Its batch, or None for its whole shard."""
    statistics: Tensor
    """Its buffers before the step."""


class LoopBackend(Backend):
    name = "loop"

    def gradients(self, t: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor) -> Gradients:
        x = x.expand(self._workload.agents, -1)
        result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        new_statistics = torch.empty_like(statistics)
        edits = None
        with torch.enable_grad():
            for i, agent in enumerate(self.agent_steps(t, rows, statistics)):
                new_statistics[i] = self.write_gradient(agent, x[i], result[i])
                # Step 0 is a method's set-up, which leaves the model as it is.
                edit = self._replica.parameters.change_from(x[i]) if t > 0 else None
                if edit is not None:
                    if edits is None:
                        edits = torch.zeros_like(result)
                    edits[i] = edit
        return Gradients(self._workload.add_nonconvex(result, x), new_statistics, edits)

    def agent_steps(self, t: int, rows: np.ndarray | None, statistics: Tensor) -> Iterator[AgentStep]:
        """Split a step's rows and buffers by agent, and give each agent its seed."""
        workload = self._workload
        keys = random.make_keys(workload.seed, workload.local.start, workload.agents, t, random.DROPOUT)
        for i, key in enumerate(keys.tolist()):
            yield AgentStep(i, key, None if rows is None else rows[i], statistics[i])

    def write_gradient(self, agent: AgentStep, x: Tensor, result: Tensor) -> Tensor:
        """Fill `result` with one agent's weighted gradient plus `l2 x`, and return its new buffers.

        The buffers get one update, however many parts the shard runs in.
        """
        replica = self._replica
        weight = self._workload.weights[agent.place]
        updated = []
        torch.mul(x, self._l2, out=result)
        with random.seeded(agent.key, replica.device):
            for output, targets, share in self.outputs(agent, x):
                replica.add_gradient(replica.loss(output, targets), weight * share, result)
                updated.append(replica.statistics())
                if share < 1:
                    replica.install(x, agent.statistics)
        if len(updated) == 1:
            return updated[0]
        return replica.buffers.mean(torch.stack(updated))

    def outputs(self, agent: AgentStep, x: Tensor) -> Iterator[tuple[Any, Any, float]]:
        """Run the replica at `x`, and yield its outputs, their targets, and their share of the agent's rows."""
        shards = self._workload.task.train
        runner = self._workload.shard_runner  # before `install`, as its first use overwrites the replica's weights
        self._replica.install(x, agent.statistics)
        if agent.rows is None:
            yield from runner.outputs(shards, agent.place)
        else:
            inputs, targets = self._replica.convert(shards.take(agent.place, agent.rows))
            yield self._replica(inputs), targets, 1.0
