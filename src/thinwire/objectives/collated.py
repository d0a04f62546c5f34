"""Shards whose batches the user's own function puts together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from thinwire.errors import InputError
from thinwire.objectives.shards import Batch, Shards


class Collated(Shards):
    has_even_rows = False

    def __init__(
        self, shards: Sequence[Any], collate: Callable[[list[Any]], Any], first_agent: int | None, kind: str
    ) -> None:
        self.of(first_agent, kind)
        for i, shard in enumerate(shards):
            is_pair = isinstance(shard, tuple) and len(shard) == 2
            if is_pair or not (hasattr(shard, "__len__") and hasattr(shard, "__getitem__")):
                raise InputError(f"with collate=, {self.name(i)} must be a Dataset or a list of items")
        self._shards, self._collate, self.sizes = shards, collate, np.array(list(map(len, shards)), np.int64)

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        index = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
        try:
            batch = self._collate([self._shards[agent][row] for row in index])
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"reading or collating a batch of {self.name(agent)} failed. {cause}") from error
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(f"collate must return (inputs, targets), not {type(batch).__name__}")
        return batch[0], batch[1]


def are_sets(given: Any, agents: int) -> bool:
    """Whether this has a set of items for each agent, rather than being one."""
    if not isinstance(given, list | tuple) or any(isinstance(part, _ITEMS) for part in given):
        return False
    return len(given) == agents or not any(isinstance(part, list) for part in given)


_ITEMS = (tuple, Mapping, Tensor, np.ndarray, str)
