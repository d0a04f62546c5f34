"""The local agents' data, and batches of it."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array, issparse, vstack
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from thinwire.data import Rows
from thinwire.errors import InputError
from thinwire.parameters import require_usable

Batch = tuple[Any, Any]
"""Inputs and targets: tensors, or tuples or dicts of them."""


def map_tensors(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves of nested tuples, lists and dicts."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: map_tensors(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        mapped = [map_tensors(function, *parts) for parts in zip(*trees, strict=True)]
        return getattr(first, "_make", tuple)(mapped)  # a named tuple stays one
    return function(*trees)


def shapes_of(batch: Batch) -> list[tuple[int, ...]]:
    """The shapes of one row's tensors."""
    return [tuple(leaf.shape[1:]) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


class Shards(ABC):
    sizes: np.ndarray
    first_agent: int | None = 0
    """The number of the first shard's agent, or None for the one test set of all."""
    kind = "data"
    has_even_rows = True
    """Whether a row's shape is the same in any batch, so that batches can be stacked and joined."""

    def name(self, agent: int, row: int | None = None) -> str:
        owner = "the" if self.first_agent is None else f"agent {self.first_agent + agent}'s"
        return f"row {row} of " * (row is not None) + f"{owner} {self.kind}"

    def of(self, first_agent: int | None, kind: str) -> Self:
        """Say whose these are, for messages."""
        self.first_agent, self.kind = first_agent, kind
        return self

    @abstractmethod
    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        """Rows of one agent, which is given by its place in the local block."""

    def take_stacked(self, agents: range, rows: np.ndarray) -> Batch:
        """`rows[i]` of each agent, with the agent as the first axis."""
        with torch.random.fork_rng([]):
            before, batches = torch.get_rng_state(), []
            for agent, own in zip(agents, rows, strict=True):
                batches.append(self.take(agent, own))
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
        return inputs, torch.from_numpy(self.targets[rows].copy())


class Separate(Shards):
    """Each agent's own `(inputs, targets)`, or its `Dataset`, which is read a batch at a time."""

    def __init__(self, shards: Sequence[Any], first_agent: int | None, kind: str = "data") -> None:
        self.of(first_agent, kind)
        self.shards = [_as_tensors(shard, self.name(i)) if is_pair(shard) else shard for i, shard in enumerate(shards)]
        self.sizes = np.array([_length(shard, self.name(i)) for i, shard in enumerate(self.shards)], np.int64)
        self._first_seen: dict[int, tuple[int, Any]] = {}

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        shard, index = self.shards[agent], np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if is_pair(shard):
            return map_tensors(lambda tensor: tensor[torch.from_numpy(index)], shard)
        items = [(row, self._item(agent, row)) for row in index.tolist()]
        try:
            return self._stack(agent, items)
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            for item in items:  # one by one, they name the odd one out
                self._stack(agent, [item])
            raise InputError(f"the rows of {self.name(agent)} cannot be stacked: {error}") from error

    def _item(self, agent: int, row: int) -> Any:
        try:
            item = self.shards[agent][row]
        except Exception as error:
            raise InputError(f"reading {self.name(agent, row)} failed. {type(error).__name__}: {error}") from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{self.name(agent, row)} is no pair. Each item of a Dataset must be (input, target)")
        return tree_map_only(np.ndarray, _plain_array, tuple(item))

    def _stack(self, agent: int, items: list[tuple[int, Any]]) -> Batch:
        row = items[0][0]
        try:
            inputs, targets = default_collate([item for _, item in items])
        except TypeError as error:
            raise InputError(f"{self.name(agent, row)} holds something that is no number or array: {error}") from error
        shapes = shapes_of((inputs, targets))
        first_row, expected = self._first_seen.setdefault(agent, (row, shapes))
        if shapes != expected:
            raise InputError(
                f"{self.name(agent, row)} has an input and a target of the shapes {shapes}, but row {first_row} has "
                f"{expected}. Pad or cut all rows to one size, or give the Problem a collate="
            )
        return inputs, targets


def make_shards(shards: Sequence[Any], first_agent: int | None, dtype: torch.dtype, kind: str = "data") -> Shards:
    """One pool where the shards are plain arrays of one kind, as that is quicker to draw from."""
    separate = Separate(shards, first_agent, kind)
    pairs = separate.shards
    if any(is_pair(pair) and issparse(pair[0]) for pair in pairs):
        for i, pair in enumerate(pairs):
            if not (is_pair(pair) and issparse(pair[0]) and pair[0].shape[1] == pairs[0][0].shape[1]):
                raise InputError(f"{separate.name(i)} must be sparse and as wide as the others, as they are sparse")
        rows = Rows(csr_array(vstack([x for x, _ in pairs])), np.concatenate([y for _, y in pairs]), separate.sizes)
        return Pool(rows, dtype).of(first_agent, kind)
    if all(is_pair(pair) and all(map(_is_plain, pair)) for pair in pairs):
        kinds = {(inputs.shape[1:], inputs.is_floating_point(), targets.shape[1:]) for inputs, targets in pairs}
        if len(kinds) == 1:
            pooled = [np.concatenate([part.numpy() for part in parts]) for parts in zip(*pairs, strict=True)]
            return Pool(Rows(pooled[0], pooled[1], separate.sizes), dtype).of(first_agent, kind)
    return separate


def is_pair(shard: Any) -> bool:
    """Whether one agent's data is `(inputs, targets)` rather than a `Dataset`. Both may be tuples of arrays."""
    if not isinstance(shard, tuple) or len(shard) != 2 or is_flat_pair(shard):
        return is_flat_pair(shard)
    lengths = {getattr(leaf, "shape", ())[:1] for leaf in tree_leaves(shard)}
    return len(lengths) == 1 and () not in lengths


def is_flat_pair(shard: Any) -> bool:
    """Whether this is `(inputs, targets)`, and could not be two agents' shards."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        return False
    return any(isinstance(part, Tensor | np.ndarray | Mapping) or hasattr(part, "to_numpy") for part in shard)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype != torch.bfloat16


def _as_tensors(pair: Any, name: str) -> Any:
    def convert(value: Any) -> Any:
        if hasattr(value, "to_numpy"):
            value = _from_frame(value, name)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return torch.from_numpy(_plain_array(value))
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
            for row in (row for row in range(len(value)) if np.shape(value[row]) != np.shape(value[0])):
                raise InputError(f"row {row} of {name} has another shape than row 0. Pad or cut all rows to one size")
        if issparse(value):
            return value
        if not isinstance(value, Tensor):
            found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
            raise InputError(f"in {name}, inputs and targets must be tensors or numeric arrays, not {found}")
        require_usable([value], name)
        return value.detach()

    return map_tensors(convert, pair)


def _from_frame(frame: Any, name: str) -> np.ndarray:
    """A data frame's or a series' numbers. Columns of several types, or with gaps, come out as objects."""
    columns = [(key, frame[key]) for key in frame.columns] if hasattr(frame, "columns") else [(frame.name, frame)]
    arrays = [(key, np.asarray(column.to_numpy())) for key, column in columns]
    for key, values in arrays:
        if values.dtype.kind not in "biuf":
            raise InputError(f"the column {key!r} of {name} holds more than numbers. Encode it, or drop it")
    return np.column_stack([values for _, values in arrays]) if hasattr(frame, "columns") else arrays[0][1]


def _plain_array(array: np.ndarray) -> np.ndarray:
    """PyTorch takes no view that runs backwards, is read-only or has another byte order."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"])


def _length(shard: Any, name: str) -> int:
    if not is_pair(shard):
        is_array = isinstance(shard, Tensor | np.ndarray) or hasattr(shard, "to_numpy")
        if is_array or not (hasattr(shard, "__len__") and hasattr(shard, "__getitem__")):
            raise InputError(f"{name} must be (inputs, targets) or a Dataset with a length, not {type(shard).__name__}")
        return len(shard)
    lengths: set[int] = set()
    map_tensors(lambda values: lengths.add(values.shape[0] if values.ndim else -1), shard)
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(f"in {name}, inputs and targets differ in their number of rows: {sorted(lengths)}")
    return lengths.pop()
