"""Running a model on a whole shard, within the memory that there is."""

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
from thinwire.objectives.model_profile import ModelProfile
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards, concatenate

log = logging.getLogger("thinwire")

CHUNK_BYTES = 2**27
"""A large shard runs in chunks whose activations take about this much."""
MEMORY_SHARE = 1 / 8
"""The share of the memory that a pass may keep. Its peak is a few times that."""


class ShardRunner:
    """Gives the outputs of the replica's installed model on all rows of a shard.

    A loss need not be a mean over rows (a class-weighted one is not), so it should get all outputs at once. A shard
    runs in the first of these ways that suits it:

    1. In chunks whose outputs are joined, if it is large and the model does not mix rows. That is exact.
    2. As one batch, if that fits in memory.
    3. In random parts, each with a loss of its own. That is approximate, and the run says so.
    """

    def __init__(self, replica: Replica, profile: ModelProfile) -> None:
        self._replica = replica
        self._profile = profile
        self._chunk_rows = max(4, profile.whole_pass.rows_within(CHUNK_BYTES))
        self._memory_budget = MEMORY_SHARE * _memory_of(replica.device)
        self._has_warned = False

    def outputs(self, shards: Shards, i: int) -> Iterator[tuple[Any, Any, float]]:
        """Yield outputs, their targets, and their share of shard i's rows, which is 1 unless memory is short."""
        size = int(shards.sizes[i])
        profile = self._profile
        is_separable = profile.separable_in_training if self._replica.module.training else profile.separable
        if size > self._chunk_rows and is_separable and profile.outputs.bytes_for(size) <= self._memory_budget:
            output, targets = self._run_in_chunks(shards, i)
            yield output, targets, 1.0
        else:
            for (inputs, targets), share in self.batches(shards, i):
                yield self._replica(inputs), targets, share

    def batches(self, shards: Shards, i: int) -> Iterator[tuple[Batch, float]]:
        """Yield shard i as one batch, or if that cannot fit, as random parts. Each comes with its share of the rows."""
        size = int(shards.sizes[i])
        convert = self._replica.convert
        if size == 1:  # BatchNorm refuses a lone row, and two copies have the same mean loss
            yield convert(shards.take(i, np.zeros(2, int))), 1.0
        elif size > self._chunk_rows and self._profile.whole_pass.bytes_for(size) > self._memory_budget:
            self._warn_of_parts(size)
            shuffled = np.random.default_rng(0).permutation(size)
            for part in even_parts(size, self._chunk_rows):
                rows = np.sort(shuffled[part])
                yield convert(shards.take(i, rows)), len(rows) / size
        elif size > 0:
            yield convert(shards.take(i, slice(0, size))), 1.0

    def _run_in_chunks(self, shards: Shards, i: int) -> tuple[Any, Any]:
        """Return all outputs and targets. Only those are kept, and `backward` runs each chunk again."""
        replica = self._replica

        def run(rows: slice, key: int) -> tuple[Any, Any]:
            with seeded(key, replica.device):  # so that the second run draws the same numbers
                inputs, targets = replica.convert(shards.take(i, rows))
                return tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else None, (replica(inputs), targets))

        chunks = list(even_parts(int(shards.sizes[i]), self._chunk_rows))
        keys = torch.randint(2**62, (len(chunks),)).tolist()
        with set_checkpoint_early_stop(False):  # TorchScript takes an early stop for an error
            results = [
                checkpoint(run, rows, key, use_reentrant=False, preserve_rng_state=False)
                for rows, key in zip(chunks, keys, strict=True)
            ]
        return concatenate(results)

    def _warn_of_parts(self, size: int) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        log.warning(
            "%s rows do not fit in memory at once, so a whole shard's loss, gradient and metrics are means over "
            "random parts of up to %s rows. That is approximate for BatchNorm, and for a loss that is no plain "
            "mean over rows, such as one with class weights or ignored labels",
            f"{size:,}",
            f"{self._chunk_rows:,}",
        )


def even_parts(total: int, most: int) -> Iterator[slice]:
    """Cut `range(total)` into the fewest slices of at most `most` items, whose lengths differ by one at most."""
    count = (total + most - 1) // most
    bounds = (total * part // count for part in range(count + 1))
    return (slice(start, stop) for start, stop in pairwise(bounds))


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()
