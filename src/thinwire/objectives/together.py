"""Many agents' gradients at once, where a probe has shown that they are the plain path's."""

import logging
import warnings
from collections.abc import Callable
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from thinwire.kernels import random
from thinwire.objectives import agreement
from thinwire.objectives.batching import BatchedLayers, NotBatchableError
from thinwire.objectives.chain import Chain
from thinwire.objectives.copying import has_hooks
from thinwire.objectives.dense import DenseLayers, agent_losses
from thinwire.objectives.passes import even_parts
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards, map_tensors
from thinwire.objectives.trial import Traits

log = logging.getLogger("thinwire")

GROUP_BYTES = 2**24  # agents run together in groups that fit the CPU's cache
PROBED_AGENTS, PROBED_STEP = 3, -1

Path = Callable[[Batch, Tensor, Tensor, Tensor, Tensor], Tensor]
"""`path(batch, x, weights, result, statistics)` fills the last two, and returns the agents' losses."""


class Together:
    """The choice of path is made for each batch size. It rests on sizes and not on a clock, so that runs repeat."""

    def __init__(self, replica: Replica, traits: Traits, shards: Shards, weights: np.ndarray, l2: float) -> None:
        self._replica, self._traits, self._shards, self._l2 = replica, traits, shards, l2
        self._weights = torch.tensor(weights, dtype=replica.dtype).to(replica.device)
        self._paths: dict[int, Path | None] = {}
        self._said: set[str] = set()
        self._drawn: tuple[tuple[int, bytes], Batch, list[int]] | None = None
        self._chain: Chain | None = None

    def path(self, batch_size: int) -> Path | None:
        if batch_size not in self._paths:
            self._paths[batch_size] = self._choose(batch_size) if self._shards.has_even_rows else None
        return self._paths[batch_size]

    def run(self, t: int, rows: np.ndarray, x: Tensor, result: Tensor, statistics: Tensor) -> bool:
        """Fill `result` and move `statistics`, or return False and leave them to the loop."""
        if (path := self.path(rows.shape[1])) is None:
            return False
        try:
            if path != self.vmapped:
                path(self._kept_batch(t, rows), x, self._weights, result, statistics)
                return True
            for part in even_parts(len(x), self.group_size(rows.shape[1])):
                path(self._batch(part, rows[part]), x[part], self._weights[part], result[part], statistics[part])
        except Exception as error:  # a true fault in the model comes back in the loop
            self._paths[rows.shape[1]] = None
            self._say(_reason(error))
            return False
        return True

    def group_size(self, batch_size: int) -> int:
        budget = GROUP_BYTES if self._replica.device.type == "cpu" else 2**30
        return int(budget // (self._traits.whole.of(batch_size) + 2 * self._replica.start.nbytes))

    def chained(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        if self._chain is None or self._chain.batch is not batch:
            self._chain = Chain(self._replica, batch)
        return self._chain.write_gradient(x, weights, self._l2, result)

    def dense(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        merged = batch[0].flatten(0, 1)
        with DenseLayers(self._replica.parameters, x, len(merged)) as layers:
            outputs = self._replica.module(merged)
        losses = agent_losses(self._replica.loss, outputs, batch[1], len(x))
        layers.write_gradient(losses, weights, self._l2, result)
        return losses

    def vmapped(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        replica, buffers = self._replica, self._replica.buffers

        def loss(tensors: dict[str, Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
            return replica.loss(replica(batch[0], tensors), batch[1]), [tensors[name] for name in buffers.tensors]

        leaves = {name: view.requires_grad_() for name, view in replica.parameters.views(x.detach()).items()}
        with BatchedLayers():
            losses, moved = torch.vmap(loss)(replica.stand_ins(leaves, statistics), batch)
        slopes = torch.autograd.grad(losses @ weights.to(losses.dtype), list(leaves.values()), materialize_grads=True)
        for slope, leaf, part in zip(slopes, leaves.values(), replica.parameters.views(result).values(), strict=True):
            torch.add(slope, leaf.detach(), alpha=self._l2, out=part)
        if moved:
            statistics.copy_(buffers.flatten(torch.float64, moved, (len(x),)))
        return losses

    def fault_of(self, path: Path, batch_size: int, moves_statistics: bool = True) -> str | None:
        """Why `path` cannot stand for the plain one, if it cannot."""
        if any(has_hooks(part) for part in (self._replica.module, self._replica.loss) if isinstance(part, nn.Module)):
            return "it has hooks"  # one that clips, say, may do nothing on the probe
        try:
            with random.seeded(0, self._replica.device), torch.enable_grad(), warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop, and more slowly
                self._probe(path, batch_size, moves_statistics)
        except Exception as error:
            return _reason(error)
        finally:
            self._replica.install(self._replica.start, self._replica.start_statistics)
        return None

    def _choose(self, batch_size: int) -> Path | None:
        size = self.group_size(batch_size)
        for path in (self.chained, self.dense) if size else ():
            if self.fault_of(path, batch_size) is None:
                return path
        if len(self._weights) == 1:
            return None
        fault = self.fault_of(self.vmapped, batch_size) if size > 1 else f"a batch of {batch_size} fills the cache"
        if fault:
            self._say(fault)
        return None if fault else self.vmapped

    def _probe(self, path: Path, batch_size: int, moves_statistics: bool) -> None:
        replica, agents = self._replica, min(len(self._weights), PROBED_AGENTS)
        keys = random.make_keys(0, 0, agents, 0, random.PROBE)
        batch = self._kept_batch(PROBED_STEP, random.integers(keys, self._shards.sizes, batch_size))
        x, statistics = self._scattered(agents), replica.start_statistics.repeat(agents, 1)
        expected = []
        for i in range(agents):
            loss, gradient = replica.gradient_on(map_tensors(itemgetter(i), batch), x[i], statistics[i])
            expected.append((loss, gradient, replica.statistics() if moves_statistics else statistics[i]))
        # Whatever reads the module's own weights, and not the agent's, now spoils the result.
        replica.install(torch.full_like(replica.start, torch.nan), replica.start_statistics)
        result, version = torch.empty_like(x), x._version
        losses = path(batch, x, torch.ones_like(x[:, 0]), result, statistics).detach()
        if x._version != version:
            raise NotBatchableError("it changes its own weights")
        for i, (loss, gradient, moved) in enumerate(expected):
            if not self._agrees((losses[i], result[i], statistics[i]), (loss, gradient + self._l2 * x[i], moved)):
                raise NotBatchableError("batching would change its result")

    def _scattered(self, agents: int) -> Tensor:
        """Points near the start. No two are alike and no layer is zero, as either could hide a fault."""
        x = self._replica.start.repeat(agents, 1)
        for part in self._replica.parameters.views(x).values():
            part += 0.1 * part.square().mean().sqrt().clamp(min=0.01) * torch.randn_like(part)
        return x

    def _agrees(self, found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> bool:
        """Layer by layer, so that a small one counts. A layer's gradient may be all round-off, hence the floor."""
        layout, precision = self._replica.parameters, self._replica.parameters.precision
        layers = zip(layout.views(found[1]).values(), layout.views(expected[1]).values(), strict=True)
        pairs = [(found[0], expected[0], 0.0), (found[2], expected[2], 0.0)]
        pairs += [(*pair, 0.01 * expected[1].norm()) for pair in layers]
        return all(agreement.agree(ours, theirs, precision, floor) for ours, theirs, floor in pairs)

    def _batch(self, agents: slice, rows: np.ndarray) -> Batch:
        return self._replica.convert(self._shards.take_stacked(range(agents.start, agents.stop), rows))

    def _kept_batch(self, t: int, rows: np.ndarray) -> Batch:
        """A step's second gradient, or the next probe, reuses the batch, unless the model has changed that in place."""
        drawn, draw = self._drawn, (t, rows.tobytes())
        if drawn is None or drawn[0] != draw or _versions(drawn[1]) != drawn[2]:
            batch = self._batch(slice(0, len(rows)), rows)
            drawn = self._drawn = draw, batch, _versions(batch)
        return drawn[1]

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            log.warning("this model runs in a loop over the agents rather than batched: %s", reason)
        self._said.add(reason)


def _versions(batch: Batch) -> list[int]:
    return [leaf._version for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _reason(error: Exception) -> str:
    if "randomness" in str(error):
        return "it draws random numbers"
    return str(error).strip().partition("\n")[0].partition(". ")[0][:120] or type(error).__name__
