"""Gradients of any `nn.Module`: all local agents at once through `vmap`, or in a loop where that cannot be."""

import logging
import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError, ThinwireError
from thinwire.kernels import random
from thinwire.objectives.batching import BatchedLayers
from thinwire.objectives.calling import Caller, accuracy
from thinwire.objectives.dense import DenseLayers, agent_losses
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.sampled import SampledObjective, Scores
from thinwire.objectives.shards import Batch, Shards, map_tensors

log = logging.getLogger("thinwire")

GROUP_BYTES = 2**24  # agents run together in groups that fit the CPU's cache
CHUNK_BYTES = 2**27  # a whole shard runs in chunks whose activations take about this much,
CHUNK_ROWS = 1024  # and of at most this many rows


class ModuleObjective(SampledObjective):
    _is_dense, _loops = True, False
    _drawn: tuple[Any, Batch, int] | None = None

    def restart(self, batch_size: BatchSize) -> None:
        super().restart(batch_size)
        self._step, self._statistics_before = 0, self.statistics

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        rows, x = self.draw(t, batch_size), x.expand(len(self.local), -1)
        result, statistics = torch.empty(x.shape, dtype=x.dtype, device=x.device), self._statistics_at(t).clone()
        with torch.enable_grad():
            if rows is None or not self._together(x, t, rows, result, statistics):
                for i, key in enumerate(self.keys(t, random.DROPOUT).tolist()):
                    with random.seeded(key, self.device):
                        self._one_agent(i, x[i], None if rows is None else rows[i], result[i], statistics[i])
        if t > 0:
            self.statistics = statistics
        return self._add_nonconvex(result, x)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        if rule.order == 1:
            return self.gradient(x, t)
        if self.buffers.sizes:
            self.gradient(x, t)  # for the running statistics, which the moved points leave alone
        samples, rows, x = self.samples, self.draw(t, None), x.expand(len(self.local), -1)
        wanted = random.to_device(np.tile(np.arange(self.size), (len(x), 1)) if only is None else only, self.device)
        self.samples += (self.samples - samples) * rule.nodes * wanted.shape[1]
        result, statistics = torch.zeros_like(x), self._statistics_at(t)

        def term(key: int, batch: Batch, share: float, buffers: Tensor, point: Tensor) -> Tensor:
            with random.seeded(key, self.device):
                return share * self._loss(self._tensors(self.parameters.views(point), buffers), batch)

        for i, key in enumerate(self.keys(t, random.DROPOUT).tolist()):
            with random.seeded(key, self.device):
                chunks = list(self._chunks(self.task.train, i, None if rows is None else rows[i]))
            terms = [partial(term, key, batch, self.weights[i] * share, statistics[i]) for batch, share in chunks]
            at_once = self._group_size(min(self.sizes[i], self._chunk_rows) if rows is None else rows.shape[1])
            result[i].scatter_(0, wanted[i], rule.of_sum([*terms, self.penalty], x[i], wanted[i], max(1, at_once)))
        return result

    def scores(self, x: Tensor, statistics: Tensor, *, test: bool = False, gradient: bool = False) -> Scores:
        shards = (self.task.test if test else None) or self.task.train
        count = max(len(shards.sizes), len(x) if x.dim() == 2 else 1)
        points, statistics = x.expand(count, -1), statistics.expand(count, -1)
        scores, total = Scores(), torch.zeros_like(points[0]) if gradient else None
        measures: dict[str, Any] = {
            "loss": self.task.loss,
            "accuracy": partial(accuracy, loss=self.task.loss),
            **self.task.metrics,
        }
        _ = self._chunk_rows  # measured in training mode
        with self._call.evaluating(), torch.set_grad_enabled(gradient):
            for i, key in enumerate(random.make_keys(self.seed, self.local.start, count, 0, random.PROBE).tolist()):
                shard, leaves = i % len(shards.sizes), self._leaves(points[i])
                with random.seeded(key, self.device):  # a Dataset may augment at random
                    for (inputs, targets), share in self._chunks(shards, shard, None):
                        output = self._call(self._tensors(leaves, statistics[i]), inputs)
                        values = {name: measure(output, targets) for name, measure in measures.items()}
                        if total is not None:
                            self._add_gradient(values["loss"], leaves, self.weights[i] * share, total)
                        for name, value in values.items():
                            if value is not None:
                                mean = torch.as_tensor(value, dtype=torch.float64).item()
                                scores.sums.setdefault(name, np.zeros(count))[i] += mean * share * shards.sizes[shard]
        if total is not None:
            scores.gradient = total + count * self._add_nonconvex(self.task.l2 * x, x)
        return scores

    def batch_bytes(self, batch_size: int) -> float:
        return 2.0 * self._row_bytes * batch_size + 16 * self.statistics.numel()

    def _together(self, x: Tensor, t: int, rows: np.ndarray, result: Tensor, statistics: Tensor) -> bool:
        """Try to run the agents at once. The choice rests on sizes and not on a clock, so that runs repeat."""
        size = self._group_size(rows.shape[1])
        if self._is_dense and size:
            try:
                self._dense(x, t, rows, result)
                return True
            except Exception:  # a true fault in the model comes back in the loop
                self._is_dense = False
        if self._loops or len(x) == 1:
            return False
        reason = "one agent's batch already fills the cache"
        if size > 1:
            try:
                for agents in even_parts(len(x), size):
                    self._group(agents, x[agents], rows[agents], result[agents], statistics[agents])
                return True
            except Exception as error:
                statistics.copy_(self._statistics_before)
                reason = "it draws random numbers" if "randomness" in str(error) else str(error).partition(". ")[0]
        log.warning("this model runs in a loop over the agents rather than batched: %s", reason[:120])
        self._loops = True
        return False

    def _dense(self, x: Tensor, t: int, rows: np.ndarray, result: Tensor) -> None:
        # A step's second gradient reuses its batch, unless the model has changed that in place.
        if self._drawn is None or self._drawn[0] != (t, rows.shape) or self._drawn[1][0]._version != self._drawn[2]:
            batch = self._stacked(slice(0, len(x)), rows)
            self._drawn = (t, rows.shape), batch, batch[0]._version
        inputs, targets = self._drawn[1]
        merged = inputs.flatten(0, 1)
        with DenseLayers(self.parameters, x, rows.size) as layers:
            outputs = self.module(merged)
        losses = agent_losses(self.task.loss, outputs, targets, len(x))
        layers.write_gradient(losses, self._weights, self.task.l2, result)

    def _group(self, agents: slice, x: Tensor, rows: np.ndarray, result: Tensor, statistics: Tensor) -> None:
        def loss(tensors: dict[str, Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
            return self._loss(tensors, batch), [tensors[name] for name in self.buffers.tensors]

        leaves, batch = self._leaves(x), self._stacked(agents, rows)
        with BatchedLayers(), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop, and more slowly
            losses, buffers = torch.vmap(loss)(self._tensors(leaves, statistics), batch)
        weights = self._weights[agents].to(losses.dtype)
        slopes = torch.autograd.grad(losses @ weights, list(leaves.values()), materialize_grads=True)
        for slope, leaf, part in zip(slopes, leaves.values(), self.parameters.views(result).values(), strict=True):
            torch.add(slope, leaf.detach(), alpha=self.task.l2, out=part)
        if buffers:
            statistics.copy_(self.buffers.flatten(torch.float64, buffers, (len(x),)))

    def _stacked(self, agents: slice, rows: np.ndarray) -> Batch:
        return self._call.convert(self.task.train.take_stacked(range(agents.start, agents.stop), rows))

    def _one_agent(self, i: int, x: Tensor, rows: np.ndarray | None, result: Tensor, statistics: Tensor) -> None:
        leaves, before = self._leaves(x), statistics.clone()
        torch.mul(x, self.task.l2, out=result)
        for batch, share in self._chunks(self.task.train, i, rows):
            tensors = self._tensors(leaves, before)
            self._add_gradient(self._loss(tensors, batch), leaves, self.weights[i] * share, result)
            if self.buffers.sizes:  # one update a step, however many chunks
                moved = self.buffers.flatten(torch.float64, [tensors[name] for name in self.buffers.tensors]) - before
                statistics += share * moved
        for name, value in self.buffers.views(statistics).items():
            if not self.buffers.tensors[name].is_floating_point():
                value.round_()

    def _statistics_at(self, t: int) -> Tensor:
        """The buffers as step `t` found them. Each gradient of the step starts from these, and the last one counts."""
        if t != self._step:
            self._step, self._statistics_before = t, self.statistics
        return self._statistics_before

    def _chunks(self, shards: Shards, i: int, rows: np.ndarray | None) -> Iterator[tuple[Batch, float]]:
        """A drawn batch whole, or a whole shard in even chunks, each with its share of the rows."""
        size = int(shards.sizes[i])
        if rows is not None or size == 1:
            # BatchNorm refuses a lone row, and two copies have the same mean loss.
            yield self._call.convert(shards.take(i, np.zeros(2, int) if rows is None else rows)), 1.0
        elif size:
            for chunk in even_parts(size, self._chunk_rows):
                yield self._call.convert(shards.take(i, chunk)), (chunk.stop - chunk.start) / size

    def _leaves(self, x: Tensor) -> dict[str, Tensor]:
        return {name: view.requires_grad_() for name, view in self.parameters.views(x.detach()).items()}

    def _tensors(self, parameters: dict[str, Tensor], statistics: Tensor) -> dict[str, Tensor]:
        return self.parameters.cast(parameters) | self.buffers.cast(self.buffers.views(statistics), copy=True)

    def _loss(self, tensors: dict[str, Tensor], batch: Batch) -> Tensor:
        return self.task.loss(self._call(tensors, batch[0]), batch[1])

    def _add_gradient(self, loss: Any, leaves: dict[str, Tensor], factor: float, total: Tensor) -> None:
        if loss.requires_grad:
            slopes = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            for slope, part in zip(slopes, self.parameters.views(total).values(), strict=True):
                if slope is not None:
                    part.add_(slope, alpha=factor)

    def _add_nonconvex(self, gradient: Tensor, x: Tensor) -> Tensor:
        if self.task.nonconvex:
            gradient.addcdiv_(x, x.square().add_(1).square_(), value=2 * self.task.nonconvex)
        return gradient

    def _group_size(self, batch_size: int) -> int:
        budget = GROUP_BYTES if self.device.type == "cpu" else 2**30
        return int(budget // (self._row_bytes * batch_size + 2 * self.size * self.dtype.itemsize))

    @cached_property
    def _weights(self) -> Tensor:
        return torch.tensor(self.weights, dtype=self.dtype).to(self.device)

    @cached_property
    def _chunk_rows(self) -> int:
        return int(np.clip(CHUNK_BYTES // self._row_bytes, 4, CHUNK_ROWS))

    @cached_property
    def _call(self) -> Caller:
        return Caller(self.module, self.dtype, self.device)

    @cached_property
    def _row_bytes(self) -> int:
        """The activations that one row keeps for the backward pass. This is also the model's first trial."""

        def kept(rows: int) -> int:
            sizes: list[int] = []
            # Nothing is differentiated here, so the hook can keep a tensor's size in its place.
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda saved: sizes.append(saved.nbytes), lambda kept: kept
            )
            batch = self._call.convert(self.task.train.take(0, np.arange(rows) % self.sizes[0]))
            map_tensors(lambda value: sizes.append(getattr(value, "nbytes", 0)), batch)
            with hooks, torch.enable_grad():
                loss = self._loss(self._tensors(self.parameters.tensors, self.statistics[0]), batch)
            if not isinstance(loss, Tensor) or loss.dim():
                raise InputError("the loss must return one number as a tensor: the mean over the batch")
            return sum(sizes)

        try:
            with random.seeded(0, self.device):
                return max(1, (kept(4) - kept(2)) // 2)
        except ThinwireError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"the model or its loss failed on agent {self.local.start}'s data. {cause}") from error


def even_parts(total: int, most: int) -> Iterator[slice]:
    count = -(-total // most)
    return (slice(start, stop) for start, stop in pairwise(total * part // count for part in range(count + 1)))
