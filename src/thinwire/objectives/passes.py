"""A model's outputs on a whole shard, within the memory that there is."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from thinwire.kernels.random import seeded
from thinwire.memory import memory_limit
from thinwire.objectives.agreement import joined
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards
from thinwire.objectives.trial import Traits

log = logging.getLogger("thinwire")

CHUNK_BYTES = 2**27  # a large shard runs in chunks whose activations take about this much
MEMORY_SHARE = 1 / 8  # what a pass may keep; its peak is a few times that


class Passes:
    """A loss need not be a mean over rows (a class-weighted one is not), so it is given all of a shard at once."""

    def __init__(self, replica: Replica, traits: Traits) -> None:
        self._replica, self._traits, self._has_warned = replica, traits, False
        self.chunk_rows = max(4, traits.whole.rows_in(CHUNK_BYTES))
        device = replica.device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_limit()
        self._room = MEMORY_SHARE * memory

    def outputs(self, shards: Shards, i: int) -> Iterator[tuple[Any, Any, float]]:
        """Outputs, their targets, and their share of the shard's rows, which is 1 unless memory is short."""
        size, traits = int(shards.sizes[i]), self._traits
        is_separable = traits.separable_in_training if self._replica.module.training else traits.separable
        if size > self.chunk_rows and is_separable and traits.outputs.of(size) <= self._room:
            yield *self._chunk_by_chunk(shards, i), 1.0
        else:
            for (inputs, targets), share in self.batches(shards, i):
                yield self._replica(inputs), targets, share

    def batches(self, shards: Shards, i: int) -> Iterator[tuple[Batch, float]]:
        """The shard as one batch. If that cannot fit, as random parts, each of which stands for the whole."""
        size, convert = int(shards.sizes[i]), self._replica.convert
        if size == 1:  # BatchNorm refuses a lone row, and two copies have the same mean loss
            yield convert(shards.take(i, np.zeros(2, int))), 1.0
        elif size > self.chunk_rows and self._traits.whole.of(size) > self._room:
            self._warn(size)
            order = np.random.default_rng(0).permutation(size)
            for part in even_parts(size, self.chunk_rows):
                yield convert(shards.take(i, np.sort(order[part]))), (part.stop - part.start) / size
        elif size:
            yield convert(shards.take(i, slice(0, size))), 1.0

    def _chunk_by_chunk(self, shards: Shards, i: int) -> Batch:
        """Only the outputs are kept, and `backward` runs each chunk again."""
        replica = self._replica

        def run(rows: slice, key: int) -> Batch:
            with seeded(key, replica.device):
                inputs, targets = replica.convert(shards.take(i, rows))
                return tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else None, (replica(inputs), targets))

        chunks = list(even_parts(int(shards.sizes[i]), self.chunk_rows))
        pairs = zip(chunks, torch.randint(2**62, (len(chunks),)).tolist(), strict=True)
        with set_checkpoint_early_stop(False):  # which TorchScript takes for an error
            return joined([checkpoint(run, *pair, use_reentrant=False, preserve_rng_state=False) for pair in pairs])

    def _warn(self, size: int) -> None:
        if not self._has_warned:
            log.warning(
                "%s rows do not fit in memory at once, so a whole shard's loss, gradient and metrics are means over "
                "random parts of up to %s rows. That is approximate for BatchNorm, and for a loss that is no plain "
                "mean over rows, such as one with class weights or ignored labels",
                *(f"{size:,}", f"{self.chunk_rows:,}"),
            )
        self._has_warned = True


def even_parts(total: int, most: int) -> Iterator[slice]:
    count = -(-total // most)
    return (slice(start, stop) for start, stop in pairwise(total * part // count for part in range(count + 1)))
