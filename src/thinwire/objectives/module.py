"""Gradients of any `nn.Module`: agent by agent, or all at once where that gives the same."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.answers import Answers, WatchedLoss, read_answers
from thinwire.objectives.batching import SafeLayers
from thinwire.objectives.diagnosis import naming_bad_rows
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.passes import Passes
from thinwire.objectives.sampled import SampledObjective, Scores
from thinwire.objectives.shards import Batch, Shards, map_tensors
from thinwire.objectives.together import Together
from thinwire.objectives.trial import Traits, try_out


class ModuleObjective(SampledObjective):
    def rehearse(self) -> None:
        _ = self._traits

    def restart(self, batch_size: BatchSize) -> None:
        super().restart(batch_size)
        self._step, self._statistics_before = 0, self.statistics

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        rows, x, self.edits = self.draw(t, batch_size), x.expand(len(self.local), -1), None
        result, before = torch.empty(x.shape, dtype=x.dtype, device=x.device), self._statistics_at(t)
        statistics = before.clone()
        with torch.enable_grad():
            if rows is None or not self._together.run(t, rows, x, result, statistics):
                for i, key in enumerate(self.keys(t, random.DROPOUT).tolist()):
                    statistics[i] = self._one_agent(i, key, rows, x[i], before[i], result[i])
                    if t > 0 and (edit := self.parameters.change_from(x[i])) is not None:
                        self.edits = torch.zeros_like(result) if self.edits is None else self.edits
                        self.edits[i] = edit
        if t > 0:
            self.statistics = statistics
        return self._add_nonconvex(result, x)

    @torch.no_grad()
    def loss(self, x: Tensor, t: int) -> Tensor:
        rows, x, statistics = self.rows_at(t, self.batch_size), x.expand(len(self.local), -1), self._statistics_at(t)
        losses = self.penalty(x)
        for i, key in enumerate(self.keys(t, random.DROPOUT).tolist()):
            with random.seeded(key, self.device):
                for output, targets, share in self._outputs(i, rows, x[i], statistics[i]):
                    losses[i] += self.weights[i] * share * self.replica.loss(output, targets)
        return losses

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        if rule.order == 1:
            return self.gradient(x, t)
        if self.buffers.sizes:
            self.gradient(x, t)  # for the running statistics, which the moved points leave alone
        samples, rows, x = self.samples, self.draw(t, None), x.expand(len(self.local), -1)
        wanted = random.to_device(np.tile(np.arange(self.size), (len(x), 1)) if only is None else only, self.device)
        self.samples += (self.samples - samples) * rule.nodes * wanted.shape[1]
        result, statistics = torch.zeros_like(x), self._statistics_at(t)
        derive = self._fractional_by_gradients if self._fault_as_function else self._fractional_as_function
        for i, key in enumerate(self.keys(t, random.DROPOUT).tolist()):
            result[i].scatter_(0, wanted[i], derive(rule, wanted[i], i, key, rows, x[i], statistics[i]))
        return result

    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        shards = (self.task.test if test else None) or self.task.train
        count = max(len(shards.sizes), len(x) if x.dim() == 2 else 1)
        points, statistics, passes = x.expand(count, -1), statistics.expand(count, -1), self._passes
        self.replica.warn_of_shared_buffers()
        sums = {name: np.zeros(count) for name in ("loss", "accuracy")}
        scores, total = Scores(sums, np.zeros(count)), torch.zeros_like(points[0]) if gradient else None
        with self.replica.evaluating(), torch.set_grad_enabled(gradient):
            for i, key in enumerate(random.make_keys(self.seed, self.local.start, count, 0, random.PROBE).tolist()):
                shard = i % len(shards.sizes)
                self.replica.install(points[i], statistics[i])
                with random.seeded(key, self.device):  # a Dataset may augment at random
                    for output, targets, share in passes.outputs(shards, shard):
                        loss = self._add_scores(scores, i, output, targets, share * shards.sizes[shard])
                        if total is not None and self.present[i]:
                            self.replica.add_gradient(loss, self.weights[i] * share, total)
        if total is not None:
            scores.gradient = total + int(self.present.sum()) * self._add_nonconvex(self.task.l2 * x, x)
        return scores

    @torch.no_grad()
    def outcomes(self, x: Tensor, statistics: Tensor, shards: Shards) -> Iterator[tuple[int, Answers | Tensor]]:
        passes, keys = self._passes, random.make_keys(self.seed, self.local.start, len(shards.sizes), 0, random.PROBE)
        with self.replica.evaluating():
            for i, key in enumerate(keys.tolist()):
                self.replica.install(x, statistics)
                with random.seeded(key, self.device):
                    for output, targets, _ in passes.outputs(shards, i):
                        outcome = self._outcome(output, targets, is_doubled=shards.sizes[i] == 1)
                        yield from [] if outcome is None else [(i, outcome)]

    def plan_batches(self, batch_size: BatchSize) -> None:
        if batch_size == "full" or self._together.path(batch_size):
            return
        rows, start = np.linspace(0, self.sizes[0] - 1, batch_size).astype(int)[None], self.replica.start
        try:
            with torch.enable_grad():
                self._one_agent(0, 0, rows, start, self.replica.start_statistics, torch.empty_like(start))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the model or its loss failed on a batch of {batch_size}: {error}") from error

    def batch_bytes(self, batch_size: int) -> float:
        return 2.0 * self._traits.whole.of(batch_size) + 16 * self.statistics.numel()

    def _one_agent(
        self, i: int, key: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor, result: Tensor
    ) -> Tensor:
        """Fills `result`, and returns the buffers after one update, however many parts the shard takes."""
        replica, moved = self.replica, []
        torch.mul(x, self.task.l2, out=result)
        with random.seeded(key, self.device):
            for output, targets, share in self._outputs(i, rows, x, statistics):
                replica.add_gradient(replica.loss(output, targets), self.weights[i] * share, result)
                moved.append(replica.statistics())
                if share < 1:
                    replica.install(x, statistics)
        return moved[0] if len(moved) == 1 else self.buffers.mean(torch.stack(moved))

    def _outputs(
        self, i: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor
    ) -> Iterator[tuple[Any, Any, float]]:
        passes = self._passes  # first, as the trial that it may set off leaves other weights installed
        self.replica.install(x, statistics)
        if rows is None:
            yield from passes.outputs(self.task.train, i)
        else:
            inputs, targets = self.replica.convert(self.task.train.take(i, rows[i]))
            yield self.replica(inputs), targets, 1.0

    def _add_scores(self, scores: Scores, i: int, output: Any, targets: Any, rows: float) -> Tensor:
        """Returns the loss."""
        with WatchedLoss() as watched:
            loss = self.replica.loss(output, targets)
        scores.sums["loss"][i] += loss.item() * rows
        with torch.no_grad():
            output = tree_map_only(Tensor, Tensor.detach, output)
            answers = read_answers(self.replica.loss, output, targets, watched.calls)
            right = answers and answers.predicted() == answers.actual()
            copies = 2 if rows == 1 else 1  # a lone row runs twice
            scores.sums["accuracy"][i] += math.nan if right is None else right.sum().item() / copies
            scores.labels[i] += 0 if right is None else right.numel() / copies
            for name, metric in self.task.metrics.items():
                if (value := metric(output, targets)) is not None:
                    scores.sums.setdefault(name, np.zeros_like(scores.labels))[i] += float(value) * rows
        return loss

    def _outcome(self, output: Any, targets: Any, is_doubled: bool) -> Answers | Tensor | None:
        if answers := read_answers(self.replica.loss, output, targets):
            return answers.of_rows(slice(len(answers.labels) // (1 + is_doubled)))
        if isinstance(output, Tensor) and isinstance(targets, Tensor) and output.numel() == targets.numel():
            return (output.reshape(targets.shape).double() - targets.double())[: len(targets) // (1 + is_doubled)]
        return None

    def _fractional_as_function(
        self, rule: Caputo, wanted: Tensor, i: int, key: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor
    ) -> Tensor:
        with random.seeded(key, self.device):
            if rows is None:
                batches = list(self._passes.batches(self.task.train, i))
            else:
                batches = [(self.replica.convert(self.task.train.take(i, rows[i])), 1.0)]
        terms = [partial(self._loss_at, key, batch, self.weights[i] * share, statistics) for batch, share in batches]
        at_once = self._together.group_size(self.sizes[i] if rows is None else rows.shape[1])
        return rule.of_sum([*terms, self.penalty], x, wanted, max(1, at_once))

    def _fractional_by_gradients(
        self, rule: Caputo, wanted: Tensor, i: int, key: int, rows: np.ndarray | None, x: Tensor, statistics: Tensor
    ) -> Tensor:
        if rule.delta:
            raise InputError(f"a delta needs second derivatives, which this model lacks: {self._fault_as_function}")

        @torch.enable_grad()
        def gradient(point: Tensor) -> Tensor:
            self._one_agent(i, key, rows, point, statistics, result := torch.empty_like(point))
            return self._add_nonconvex(result, point)

        return rule.of_gradient(gradient, x, gradient(x), wanted.tolist())

    def _loss_at(self, key: int, batch: Batch, factor: float, statistics: Tensor, x: Tensor) -> Tensor:
        tensors = self.replica.stand_ins(self.parameters.views(x), statistics)
        with random.seeded(key, self.device), SafeLayers():
            return factor * self.replica.loss(self.replica(batch[0], tensors), batch[1])

    @cached_property
    def _fault_as_function(self) -> str | None:
        """Why the loss cannot be differentiated as a pure function of the point, which is much quicker."""

        def path(batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
            leaf, losses = x.detach().requires_grad_(), []
            for i, point in enumerate(leaf):
                own = map_tensors(itemgetter(i), batch)
                losses.append(self._loss_at(0, own, 1.0, statistics[i], point))
            result.copy_(torch.autograd.grad(sum(losses), leaf)[0] + self.task.l2 * x)  # type: ignore[arg-type]
            return torch.stack(losses)

        return self._together.fault_of(path, 4, moves_statistics=False)

    def _statistics_at(self, t: int) -> Tensor:
        """The buffers as step `t` found them. Each gradient of the step starts from these, and the last one counts."""
        if t != self._step:
            self._step, self._statistics_before = t, self.statistics
        return self._statistics_before

    def _add_nonconvex(self, gradient: Tensor, x: Tensor) -> Tensor:
        if self.task.nonconvex:
            gradient.addcdiv_(x, x.square().add_(1).square_(), value=2 * self.task.nonconvex)
        return gradient

    @cached_property
    def _traits(self) -> Traits:
        with naming_bad_rows(self.replica, self.task.train):
            return try_out(self.replica, self.task.train, self.task.originals)

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.replica, self._traits)

    @cached_property
    def _together(self) -> Together:
        return Together(self.replica, self._traits, self.task.train, self.weights, self.task.l2)
