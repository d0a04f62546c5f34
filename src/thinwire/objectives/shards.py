"""The local agents' data, and batches of it.

A *shard* is one agent's rows. `Shards` holds those of all local agents, in one of three ways:

| Class | Holds | Is for |
|---|---|---|
| `Pool` | all rows in one array | plain or sparse arrays of one kind. It is the quickest to draw from |
| `Separate` | each agent's own tensors or `Dataset` | everything else that PyTorch can stack |
| `Collated` | each agent's items | a problem with its own `collate` |
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array, issparse, vstack
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import default_collate

from thinwire.data import Rows
from thinwire.errors import InputError
from thinwire.kernels.combine import rescaled
from thinwire.parameters import require_usable

Batch = tuple[Any, Any]
"""Inputs and targets: tensors, or tuples or dicts of them."""

NUMERIC_KINDS = "biuf"
"""NumPy's codes for booleans, integers, unsigned integers and floats."""


# Batches


def map_tensors(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves of nested tuples, lists and dicts."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: map_tensors(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        mapped = [map_tensors(function, *parts) for parts in zip(*trees, strict=True)]
        return getattr(first, "_make", tuple)(mapped)  # a named tuple stays one
    return function(*trees)


def copy_of(batch: Batch) -> Batch:
    """Return a copy of a batch, for a model that may change its input in place."""
    return map_tensors(lambda value: value.clone() if isinstance(value, Tensor) else value, batch)


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def row_shapes(batch: Batch) -> list[tuple[int, ...]]:
    """Return the shapes of one row's tensors."""
    return [tuple(tensor.shape[1:]) for tensor in tensors_in(batch)]


def concatenate(batches: Sequence[Any]) -> Any:
    """Join the rows of several batches. What is no tensor, such as a cache of attention, becomes None."""
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else None, *batches)


# Shards


class Shards(ABC):
    """The shards of the local agents. In every method, `agent` is an agent's place among them, from 0."""

    sizes: np.ndarray
    """The number of rows in each shard."""
    first_agent: int | None = 0
    """The number of the first shard's agent, or None for the one test set of all."""
    kind = "data"
    """What messages call these shards."""
    has_even_rows = True
    """Whether a row's shape is the same in any batch, so that batches can be stacked and joined."""

    def of(self, first_agent: int | None, kind: str) -> Self:
        """Set whose shards these are, for messages, and return them."""
        self.first_agent = first_agent
        self.kind = kind
        return self

    def name(self, agent: int, row: int | None = None) -> str:
        """Name a shard or one of its rows for a message, as in "row 3 of agent 7's test data"."""
        owner = "the" if self.first_agent is None else f"agent {self.first_agent + agent}'s"
        shard = f"{owner} {self.kind}"
        return shard if row is None else f"row {row} of {shard}"

    @abstractmethod
    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        """Return rows of one agent as a batch."""

    def take_stacked(self, agents: range, rows: np.ndarray) -> Batch:
        """Return `rows[i]` of the i-th of these agents, with the agent as the first axis.

        It refuses a `Dataset` that draws random numbers, as only the loop over the agents gives each its own seed.
        """
        batches = []
        with torch.random.fork_rng([]):
            random_state = torch.get_rng_state()
            for agent, own_rows in zip(agents, rows, strict=True):
                batches.append(self.take(agent, own_rows))
                if not torch.equal(random_state, torch.get_rng_state()):
                    raise RuntimeError("a Dataset's randomness must be seeded agent by agent")
        return map_tensors(lambda *parts: torch.stack(parts), *batches)


class Pool(Shards):
    """All agents' rows in one array, which may be sparse. Agent i has the rows from `bounds[i]` to `bounds[i + 1]`.

    Args:
        pixel_scale: a factor and an offset for pixels, which stay bytes until they are drawn.
    """

    def __init__(self, rows: Rows, dtype: torch.dtype, pixel_scale: tuple[float, float] | None = None) -> None:
        self.inputs = rows.inputs
        self.targets = rows.targets
        self.sizes = rows.sizes
        self.bounds = np.concatenate([[0], np.cumsum(self.sizes)])
        self.pixel_scale = pixel_scale
        self._dtype = dtype

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        first = self.bounds[agent]
        if isinstance(rows, slice):
            return self._take_pooled(slice(first + rows.start, first + rows.stop))
        return self._take_pooled(first + rows)

    def take_stacked(self, agents: range, rows: np.ndarray) -> Batch:
        firsts = self.bounds[agents.start : agents.stop, None]
        inputs, targets = self._take_pooled((firsts + rows).ravel())
        return inputs.unflatten(0, rows.shape), targets.unflatten(0, rows.shape)

    def checksum(self, agent: int) -> int:
        """Return a CRC of one agent's inputs and targets."""
        first, last = self.bounds[agent : agent + 2]
        if isinstance(self.inputs, np.ndarray):
            parts = [self.inputs[first:last]]
        else:
            entries = slice(self.inputs.indptr[first], self.inputs.indptr[last])
            parts = [self.inputs.data[entries], self.inputs.indices[entries].astype(np.int64)]
        parts.append(self.targets[first:last])
        return zlib.crc32(b"".join(part.tobytes() for part in parts))

    def _take_pooled(self, rows: np.ndarray | slice) -> Batch:
        picked = self.inputs[rows]
        inputs = torch.from_numpy(picked if isinstance(picked, np.ndarray) else picked.toarray())
        if self.pixel_scale:
            inputs = rescaled(inputs, *self.pixel_scale, self._dtype)
        elif isinstance(rows, slice):
            inputs = inputs.clone()  # a slice is a view, and a model may change its input in place
        return inputs, torch.from_numpy(self.targets[rows].copy())


class Separate(Shards):
    """Each agent's own `(inputs, targets)`, or its `Dataset`, which is read a batch at a time."""

    def __init__(self, shards: Sequence[Any], first_agent: int | None, kind: str = "data") -> None:
        self.of(first_agent, kind)
        self.shards = [_as_tensors(shard, self.name(i)) if is_pair(shard) else shard for i, shard in enumerate(shards)]
        self.sizes = np.array([_count_rows(shard, self.name(i)) for i, shard in enumerate(self.shards)], np.int64)
        self._first_read: dict[int, tuple[int, list[tuple[int, ...]]]] = {}
        """The first row that was read of each agent's `Dataset`, and its shapes, which all others must have."""

    def take(self, agent: int, rows: np.ndarray | slice) -> Batch:
        shard = self.shards[agent]
        index = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        if is_pair(shard):
            return map_tensors(lambda tensor: tensor[torch.from_numpy(index)], shard)
        numbers = index.tolist()
        items = [self._read_item(agent, row) for row in numbers]
        try:
            return self._stack(agent, numbers[0], items)
        except (RuntimeError, TypeError, ValueError, KeyError) as error:
            for row, item in zip(numbers, items, strict=True):  # one by one, so that the error names the odd row
                self._stack(agent, row, [item])
            raise InputError(f"the rows of {self.name(agent)} cannot be stacked: {error}") from error

    def _read_item(self, agent: int, row: int) -> Any:
        try:
            item = self.shards[agent][row]
        except Exception as error:
            raise InputError(f"reading {self.name(agent, row)} failed. {type(error).__name__}: {error}") from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"{self.name(agent, row)} is no pair. Each item of a Dataset must be (input, target)")
        return tree_map_only(np.ndarray, _plain_array, tuple(item))

    def _stack(self, agent: int, row: int, items: list[Any]) -> Batch:
        """Stack a `Dataset`'s items into a batch. `row` is the number of the first, for messages."""
        try:
            inputs, targets = default_collate(items)
        except TypeError as error:
            raise InputError(f"{self.name(agent, row)} holds something that is no number or array: {error}") from error
        shapes = row_shapes((inputs, targets))
        first_row, expected = self._first_read.setdefault(agent, (row, shapes))
        if shapes != expected:
            raise InputError(
                f"{self.name(agent, row)} has an input and a target of the shapes {shapes}, but row {first_row} has "
                f"{expected}. Pad or cut all rows to one size, or give the Problem a collate="
            )
        return inputs, targets


class Collated(Shards):
    """Each agent's items, which the user's own `collate` puts together, as a `DataLoader`'s `collate_fn` does."""

    has_even_rows = False

    def __init__(
        self, shards: Sequence[Any], collate: Callable[[list[Any]], Any], first_agent: int | None, kind: str
    ) -> None:
        self.of(first_agent, kind)
        for i, shard in enumerate(shards):
            looks_like_pair = isinstance(shard, tuple) and len(shard) == 2
            if looks_like_pair or not _is_indexable(shard):
                raise InputError(f"with collate=, {self.name(i)} must be a Dataset or a list of items")
        self._shards = shards
        self._collate = collate
        self.sizes = np.array([len(shard) for shard in shards], np.int64)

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


# From what a user gives to shards


def make_shards(shards: Sequence[Any], first_agent: int | None, dtype: torch.dtype, kind: str = "data") -> Shards:
    """Check the local agents' data, and return it as a `Pool` if it can be one, and else as `Separate`."""
    separate = Separate(shards, first_agent, kind)
    if any(map(_is_sparse_pair, separate.shards)):
        rows = _pool_sparse(separate)
    elif _are_arrays_of_one_kind(separate.shards):
        inputs = np.concatenate([inputs.numpy() for inputs, _ in separate.shards])
        targets = np.concatenate([targets.numpy() for _, targets in separate.shards])
        rows = Rows(inputs, targets, separate.sizes)
    else:
        return separate
    return Pool(rows, dtype).of(first_agent, kind)


def is_pair(shard: Any) -> bool:
    """Whether one agent's data is `(inputs, targets)` rather than a `Dataset`. Both may be tuples of arrays."""
    if is_flat_pair(shard):
        return True
    if not isinstance(shard, tuple) or len(shard) != 2:
        return False
    first_axes = {getattr(leaf, "shape", ())[:1] for leaf in tree_leaves(shard)}
    return len(first_axes) == 1 and () not in first_axes


def is_flat_pair(shard: Any) -> bool:
    """Whether this is `(inputs, targets)`, and could not be two agents' shards."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        return False
    return any(isinstance(part, Tensor | np.ndarray | Mapping) or _is_frame(part) for part in shard)


def are_sets(given: Any, agents: int) -> bool:
    """Whether data for a `collate` has a set of items for each agent, rather than being one set."""
    if not isinstance(given, list | tuple):
        return False
    if any(isinstance(part, tuple | Mapping | Tensor | np.ndarray | str) for part in given):  # these are items
        return False
    # A list may be a set or an item, so only their number can tell.
    return len(given) == agents or not any(isinstance(part, list) for part in given)


def _is_frame(value: Any) -> bool:
    """Whether this is a data frame or a series, of any library."""
    return hasattr(value, "to_numpy")


def _is_indexable(shard: Any) -> bool:
    return hasattr(shard, "__len__") and hasattr(shard, "__getitem__")


def _is_sparse_pair(shard: Any) -> bool:
    return is_pair(shard) and issparse(shard[0])


def _pool_sparse(separate: Separate) -> Rows:
    pairs = separate.shards
    for i, pair in enumerate(pairs):
        if not _is_sparse_pair(pair) or pair[0].shape[1] != pairs[0][0].shape[1]:
            raise InputError(f"{separate.name(i)} must be sparse and as wide as the others, as they are sparse")
    inputs = csr_array(vstack([inputs for inputs, _ in pairs]))
    targets = np.concatenate([targets for _, targets in pairs])
    return Rows(inputs, targets, separate.sizes)


def _are_arrays_of_one_kind(shards: list[Any]) -> bool:
    if not all(is_pair(shard) and all(map(_fits_numpy, shard)) for shard in shards):
        return False
    kinds = {(inputs.shape[1:], inputs.is_floating_point(), targets.shape[1:]) for inputs, targets in shards}
    return len(kinds) == 1


def _fits_numpy(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype != torch.bfloat16


def _as_tensors(pair: Any, name: str) -> Any:
    return map_tensors(lambda value: _as_tensor(value, name), pair)


def _as_tensor(value: Any, name: str) -> Any:
    """Return an array or a data frame of the shard `name` as a tensor. A sparse matrix stays as it is."""
    if _is_frame(value):
        value = _frame_to_array(value, name)
    if issparse(value):
        return value
    if isinstance(value, Tensor):
        require_usable([value], name)
        return value.detach()
    found = type(value).__name__
    if isinstance(value, np.ndarray):
        if value.dtype.kind in NUMERIC_KINDS:
            return torch.from_numpy(_plain_array(value))
        if value.dtype == object and value.ndim == 1:
            _require_even_rows(value, name)
        found = f"an array of {value.dtype}"
    raise InputError(f"in {name}, inputs and targets must be tensors or numeric arrays, not {found}")


def _require_even_rows(rows: np.ndarray, name: str) -> None:
    for number, row in enumerate(rows):
        if np.shape(row) != np.shape(rows[0]):
            raise InputError(f"row {number} of {name} has another shape than row 0. Pad or cut all rows to one size")


def _frame_to_array(frame: Any, name: str) -> np.ndarray:
    """Return the numbers of a data frame or a series.

    It goes column by column, as a frame with columns of several types, or with gaps, would come out as objects.
    """
    if not hasattr(frame, "columns"):
        return _column_to_array(frame, frame.name, name)
    return np.column_stack([_column_to_array(frame[key], key, name) for key in frame.columns])


def _column_to_array(column: Any, key: Any, name: str) -> np.ndarray:
    values = np.asarray(column.to_numpy())
    if values.dtype.kind not in NUMERIC_KINDS:
        raise InputError(f"the column {key!r} of {name} holds more than numbers. Encode it, or drop it")
    return values


def _plain_array(array: np.ndarray) -> np.ndarray:
    """Copy an array if PyTorch would refuse it: if it runs backwards, is read-only or has another byte order."""
    return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])


def _count_rows(shard: Any, name: str) -> int:
    if not is_pair(shard):
        is_array = isinstance(shard, Tensor | np.ndarray) or _is_frame(shard)
        if is_array or not _is_indexable(shard):
            raise InputError(f"{name} must be (inputs, targets) or a Dataset with a length, not {type(shard).__name__}")
        return len(shard)
    no_rows = -1  # the length of a single number
    lengths: set[int] = set()
    map_tensors(lambda values: lengths.add(values.shape[0] if values.ndim else no_rows), shard)
    if len(lengths) > 1 or no_rows in lengths:
        raise InputError(f"in {name}, inputs and targets differ in their number of rows: {sorted(lengths)}")
    return lengths.pop()
