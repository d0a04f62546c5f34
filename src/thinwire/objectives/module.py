"""The objective of any `nn.Module` on shards of data."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.backends.base import Workload
from thinwire.objectives.backends.loop import AgentStep
from thinwire.objectives.backends.selector import BackendSelector
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.module_fractional import ModuleFractional
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.predictions import Answers, WatchedLoss, read_answers
from thinwire.objectives.sampled import SampledObjective, Scores
from thinwire.objectives.shards import Shards


class ModuleObjective(SampledObjective):
    """Draws each step's batches, keeps each agent's buffers, and leaves the gradients to a back end.

    Losses and scores always come from the replica.
    """

    def _set_up(self) -> None:
        self.backends = BackendSelector(self.workload)
        _ = self.workload.profile  # measured now, as it may find more buffers that each agent must keep

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.task, self.replica, self.weights, self.seed, self.local)

    def restart(self, batch_size: BatchSize) -> None:
        super().restart(batch_size)
        self._step = 0
        self._statistics_before_step = self.statistics

    def plan_batches(self, batch_size: BatchSize) -> None:
        loop = self.backends.loop
        if batch_size == "full" or self.backends.backend_for(batch_size) is not loop:
            return
        # No probe has passed, so the model may not take such a batch at all.
        rows = np.linspace(0, self.sizes[0] - 1, batch_size).astype(int)
        first_agent = AgentStep(place=0, key=0, rows=rows, statistics=self.replica.start_statistics)
        try:
            with torch.enable_grad():
                loop.write_gradient(first_agent, self.replica.start, torch.empty_like(self.replica.start))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the model or its loss failed on a batch of {batch_size}: {error}") from error

    def batch_bytes(self, batch_size: int) -> float:
        return 2.0 * self.workload.profile.whole_pass.bytes_for(batch_size) + 16 * self.statistics.numel()

    def activation_bytes(self, rows: int) -> float:
        return self.workload.profile.whole_pass.bytes_for(rows)

    def has_compiled_gradients(self, batch_size: BatchSize) -> bool:
        return self.backends.backend_for(batch_size).is_compiled

    # Training

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        gradients = self.backends.gradients(t, self.draw(t, batch_size), x, self._statistics_at(t))
        self.edits = gradients.edits
        if t > 0:  # step 0 is a method's set-up, which leaves the model as it is
            self.statistics = gradients.statistics
        return gradients.values

    @torch.no_grad()
    def loss(self, x: Tensor, t: int) -> Tensor:
        loop = self.backends.loop
        rows = self.rows_at(t, self.batch_size)
        x = x.expand(len(self.local), -1)
        losses = self.penalty(x)
        for i, agent in enumerate(loop.agent_steps(t, rows, self._statistics_at(t))):
            with random.seeded(agent.key, self.device):
                for output, targets, share in loop.outputs(agent, x[i]):
                    losses[i] += self.weights[i] * share * self.replica.loss(output, targets)
        return losses

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        if rule.order == 1:
            return self.gradient(x, t)
        if self.buffers.sizes:
            self.gradient(x, t)  # to update the running statistics, which the moved points leave alone
        wanted = random.to_device(self._coordinates(only), self.device)
        samples_before = self.samples
        rows = self.draw(t, None)
        moved_points = rule.nodes * wanted.shape[1]
        self.samples += (self.samples - samples_before) * moved_points  # each costs another pass over the batch

        x = x.expand(len(self.local), -1)
        result = torch.zeros_like(x)
        for i, agent in enumerate(self.backends.loop.agent_steps(t, rows, self._statistics_at(t))):
            result[i].scatter_(0, wanted[i], self._fractional.derivatives(rule, agent, x[i], wanted[i]))
        return result

    @cached_property
    def _fractional(self) -> ModuleFractional:
        return ModuleFractional(self.workload, self.backends.loop, self.penalty)

    def _statistics_at(self, t: int) -> Tensor:
        """Return the buffers as step `t` found them.

        Each gradient of the step starts from these, so they move once in a step, by its last gradient.
        """
        if t != self._step:
            self._step = t
            self._statistics_before_step = self.statistics
        return self._statistics_before_step

    # Evaluation

    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        shards = self.task.test if test and self.task.test else self.task.train
        models = len(x) if x.dim() == 2 else 1
        count = max(len(shards.sizes), models)
        points = x.expand(count, -1)
        statistics = statistics.expand(count, -1)
        runner = self.workload.shard_runner
        self.replica.warn_of_shared_buffers()

        scores = Scores({"loss": np.zeros(count), "accuracy": np.zeros(count)}, labels=np.zeros(count))
        gradient_sum = torch.zeros_like(points[0]) if gradient else None
        with self.replica.evaluating(), torch.set_grad_enabled(gradient):
            for i, key in enumerate(self._evaluation_keys(count)):
                shard = i % len(shards.sizes)  # all agents may share one test set
                self.replica.install(points[i], statistics[i])
                with random.seeded(key, self.device):
                    for output, targets, share in runner.outputs(shards, shard):
                        loss = self._add_scores(scores, i, output, targets, share * shards.sizes[shard])
                        if gradient_sum is not None and self.present[i]:
                            self.replica.add_gradient(loss, self.weights[i] * share, gradient_sum)
        if gradient_sum is not None:
            penalty_gradient = self.workload.add_nonconvex(self.task.l2 * x, x)
            scores.gradient = gradient_sum + int(self.present.sum()) * penalty_gradient
        return scores

    @torch.no_grad()
    def outcomes(
        self, x: Tensor, statistics: Tensor, shards: Shards, places: range
    ) -> Iterator[tuple[int, Answers | Tensor]]:
        runner = self.workload.shard_runner
        with self.replica.evaluating():
            keys = self._evaluation_keys(len(shards.sizes))
            for i in places:
                self.replica.install(x, statistics)
                with random.seeded(keys[i], self.device):
                    for output, targets, _ in runner.outputs(shards, i):
                        outcome = self._outcome(output, targets, _copies_of_each(shards.sizes[i]))
                        if outcome is not None:
                            yield i, outcome

    def _evaluation_keys(self, count: int) -> list[int]:
        """Return a seed for each shard. Even in eval mode it matters, as a `Dataset` may augment at random."""
        return random.make_keys(self.seed, self.local.start, count, 0, random.PROBE).tolist()

    def _add_scores(self, scores: Scores, i: int, output: Any, targets: Any, rows: float) -> Tensor:
        """Add the loss, the accuracy and the user's metrics on `rows` rows to entry `i`, and return the loss."""
        with WatchedLoss() as watched:
            loss = self.replica.loss(output, targets)
        scores.sums["loss"][i] += loss.item() * rows
        with torch.no_grad():
            output = tree_map_only(Tensor, Tensor.detach, output)
            answers = read_answers(self.replica.loss, output, targets, watched.calls)
            if answers is None:
                scores.sums["accuracy"][i] = math.nan
            else:
                is_right = answers.predicted() == answers.actual()
                copies = _copies_of_each(rows)
                scores.sums["accuracy"][i] += is_right.sum().item() / copies
                scores.labels[i] += is_right.numel() / copies
            for name, metric in self.task.metrics.items():
                value = metric(output, targets)
                sums = scores.sums.setdefault(name, np.zeros_like(scores.labels))
                sums[i] += math.nan if value is None else float(value) * rows  # a mean with a gap is no mean
        return loss

    def _outcome(self, output: Any, targets: Any, copies: int) -> Answers | Tensor | None:
        """Return a classifier's answers or a regression's errors, or None if the output is neither."""
        if answers := read_answers(self.replica.loss, output, targets):
            return answers.of_rows(slice(len(answers.labels) // copies))
        if isinstance(output, Tensor) and isinstance(targets, Tensor) and output.numel() == targets.numel():
            errors = output.reshape(targets.shape).double() - targets.double()
            return errors[: len(targets) // copies]
        return None


def _copies_of_each(rows: float) -> int:
    """Return how often each row of a shard is in the outputs. `ShardRunner` runs a lone row twice."""
    return 2 if rows == 1 else 1
