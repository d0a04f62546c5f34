"""The local agents' data, and batches of it."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, issparse, vstack
from torch import Tensor
from torch.utils.data import default_collate

from thinwire.data import Rows
from thinwire.errors import InputError

Batch = tuple[Any, Any]
"""Inputs and targets: tensors, or tuples or dicts of them."""


def map_tensors(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves of nested tuples, lists and dicts."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: map_tensors(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        return tuple(map_tensors(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


class Shards(ABC):
    sizes: np.ndarray

    @abstractmethod
    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        """Rows of one agent, which is given by its place in the local block."""

    def take_stacked(self, agents: range, rows: np.ndarray) -> Batch:
        """`rows[i]` of each agent, with the agent as the first axis."""
        with torch.random.fork_rng([]):
            before = torch.get_rng_state()
            batches = list(map(self.take, agents, rows))
            if not torch.equal(before, torch.get_rng_state()):
                raise RuntimeError("a Dataset's randomness must be seeded agent by agent")
        return map_tensors(lambda *parts: torch.stack(parts), *batches)


class Pool(Shards):
    """All agents' rows in one array, which may be sparse, or pixels that stay bytes until they are drawn."""

    def __init__(self, rows: Rows, dtype: torch.dtype, pixel_scale: tuple[float, float] | None = None) -> None:
        self.inputs, self.targets, self.sizes = rows.inputs, rows.targets, rows.sizes
        self.bounds = np.concatenate([[0], np.cumsum(self.sizes)])
        self.pixel_scale, self._dtype = pixel_scale, dtype

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        first = self.bounds[agent]
        return self._take(slice(first + rows.start, first + rows.stop) if isinstance(rows, slice) else first + rows)

    def take_stacked(self, agents: range, rows: np.ndarray) -> Batch:
        inputs, targets = self._take((self.bounds[agents.start : agents.stop, None] + rows).ravel())
        return inputs.unflatten(0, rows.shape), targets.unflatten(0, rows.shape)

    def checksum(self, agent: int) -> int:
        first, last = self.bounds[agent : agent + 2]
        if isinstance(self.inputs, np.ndarray):
            parts = [self.inputs[first:last]]
        else:
            entries = slice(*self.inputs.indptr[[first, last]])
            parts = [self.inputs.data[entries], self.inputs.indices[entries].astype(np.int64)]
        return zlib.crc32(b"".join(part.tobytes() for part in (*parts, self.targets[first:last])))

    def _take(self, rows: np.ndarray | slice) -> Batch:
        picked = self.inputs[rows]
        inputs = torch.from_numpy(picked if isinstance(picked, np.ndarray) else picked.toarray())
        if self.pixel_scale:
            inputs = inputs.to(self._dtype).mul_(self.pixel_scale[0]).add_(self.pixel_scale[1])
        elif isinstance(rows, slice):
            inputs = inputs.clone()  # a model may change its input in place
        return inputs, torch.from_numpy(self.targets[rows])


class Separate(Shards):
    """Each agent's own `(inputs, targets)`, or its `Dataset`, which is read a batch at a time."""

    def __init__(self, shards: Sequence[Any], first_agent: int) -> None:
        self.shards = [map_tensors(_as_tensor, shard) if is_pair(shard) else shard for shard in shards]
        self.sizes = np.array([_length(shard, first_agent + i) for i, shard in enumerate(self.shards)], np.int64)

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        shard, index = self.shards[agent], np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if is_pair(shard):
            return map_tensors(lambda tensor: tensor[torch.from_numpy(index)], shard)
        batch = default_collate([shard[row] for row in index.tolist()])
        if not is_pair(batch):
            raise InputError("each item of a Dataset must be a pair (input, target)")
        return batch[0], batch[1]


def make_shards(shards: Sequence[Any], first_agent: int, dtype: torch.dtype) -> Shards:
    """One pool where the shards are plain arrays of one kind, as that is quicker to draw from."""
    if all(is_pair(shard) and issparse(shard[0]) for shard in shards):
        sizes = np.array([_length(shard, first_agent + i) for i, shard in enumerate(shards)])
        inputs, targets = zip(*shards, strict=True)
        return Pool(Rows(csr_array(vstack(inputs)), np.concatenate(targets), sizes), dtype)
    separate = Separate(shards, first_agent)
    pairs = separate.shards
    if all(is_pair(pair) and all(map(_is_plain, pair)) for pair in pairs):
        kinds = {(inputs.shape[1:], inputs.dtype, targets.shape[1:], targets.dtype) for inputs, targets in pairs}
        if len(kinds) == 1:
            pooled = [torch.cat(parts).numpy() for parts in zip(*pairs, strict=True)]
            return Pool(Rows(pooled[0], pooled[1], separate.sizes), dtype)
    return separate


def is_pair(shard: Any) -> bool:
    """Whether this is `(inputs, targets)` rather than a `Dataset` or a list of shards."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        return False
    return any(isinstance(part, Tensor | np.ndarray | Mapping) for part in shard)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype != torch.bfloat16


def _as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray) or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"):
        raise InputError(f"inputs and targets must be tensors or numeric arrays, not {type(value).__name__}")
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value)


def _length(shard: Any, agent: int) -> int:
    if not is_pair(shard):
        if isinstance(shard, Tensor | np.ndarray) or not (hasattr(shard, "__len__") and hasattr(shard, "__getitem__")):
            kind = type(shard).__name__
            raise InputError(f"agent {agent}'s data must be (inputs, targets) or a Dataset with a length, not {kind}")
        return len(shard)
    lengths: set[int] = set()
    map_tensors(lambda values: lengths.add(values.shape[0] if values.ndim else -1), shard)
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(f"agent {agent}'s inputs and targets differ in their number of rows: {sorted(lengths)}")
    return lengths.pop()
