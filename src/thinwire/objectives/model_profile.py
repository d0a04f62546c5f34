"""Running a model on a few rows before it trains, to learn what memory it needs and whether it mixes rows.

The same calls find buffers that change although they are not saved, and faults in the loss.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from thinwire.errors import InputError, ThinwireError
from thinwire.kernels.random import seeded
from thinwire.objectives import equivalence
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards, tensors_in

log = logging.getLogger("thinwire")


class MemoryCost(NamedTuple):
    """Bytes as a function of a batch's `n` rows: `per_row * n + per_pair * n²`. A contrastive loss has the second."""

    per_row: int
    per_pair: int

    @classmethod
    def fit(cls, rows: int, once: int, twice: int, thrice: int) -> "MemoryCost":
        """Fit the cost to the bytes that were measured for `rows` rows, and for two and three times as many."""
        per_pair = max(0, (thrice - 2 * twice + once) // (2 * rows**2))
        per_row = max(1, (twice - once) // rows - 3 * rows * per_pair)
        return cls(per_row, per_pair)

    def bytes_for(self, rows: int) -> int:
        rows = int(rows)  # NumPy's integers could overflow
        return rows * (self.per_row + rows * self.per_pair)

    def rows_within(self, size: float) -> int:
        """Return the most rows that fit in `size` bytes, which is a root of the quadratic."""
        return int(2 * size / (self.per_row + (self.per_row**2 + 4 * self.per_pair * size) ** 0.5))


@dataclass(frozen=True)
class ModelProfile:
    whole_pass: MemoryCost
    """What a forward pass keeps for `backward`."""
    outputs: MemoryCost
    """The part of that which is the outputs, the targets and the loss."""
    separable: bool
    """Whether, in eval mode, a batch's outputs and gradient follow from those of its parts."""
    separable_in_training: bool


class _PassBytes(NamedTuple):
    whole_pass: int
    outputs: int


def profile_model(replica: Replica, shards: Shards, originals: Sequence[Tensor]) -> ModelProfile:
    """Profile the starting model on rows of the first shard.

    Args:
        originals: the parameters of the user's module, which the loss must not reach.
    """
    with seeded(0, replica.device), torch.enable_grad():
        try:
            return _profile_with(2, replica, shards, originals)
        except ThinwireError:
            raise
        except Exception:  # a loss may need more rows than that. A true fault is raised again
            return _profile_with(16, replica, shards, originals)


def _profile_with(count: int, replica: Replica, shards: Shards, originals: Sequence[Tensor]) -> ModelProfile:
    """Profile the model on batches of one to three times `count` rows."""
    spread = np.linspace(0, shards.sizes[0] - 1, 2 * count).astype(int)
    rows = spread[0::2]
    others = spread[1::2]

    def batch(*parts: np.ndarray) -> Batch:
        return replica.convert(shards.take(0, np.concatenate(parts)))

    with _finding_unsaved_state(replica):
        once = _measure_pass(replica, batch(rows), originals)
        twice = _measure_pass(replica, batch(rows, rows), originals)
        thrice = _measure_pass(replica, batch(rows, rows, rows), originals)

    mixed = batch(rows, others)
    doubled = batch(rows, rows)
    _warn_of_hidden_state(replica, mixed)
    moves_buffers = bool(replica.buffers.sizes) and bool((replica.statistics() != replica.start_statistics).any())
    with replica.evaluating():
        separable = shards.has_even_rows and equivalence.splits_alike(replica, batch(rows, others, others[::-1]), count)
    in_training = separable and not moves_buffers and equivalence.keeps_rows_apart(replica, mixed, doubled, count)
    replica.reset()
    return ModelProfile(
        whole_pass=MemoryCost.fit(count, once.whole_pass, twice.whole_pass, thrice.whole_pass),
        outputs=MemoryCost.fit(count, once.outputs, twice.outputs, thrice.outputs),
        separable=separable,
        separable_in_training=in_training,
    )


# Memory


def _measure_pass(replica: Replica, batch: Batch, originals: Sequence[Tensor]) -> _PassBytes:
    """Count the bytes that autograd saves in a forward pass, and refuse a loss that cannot be trained on."""
    inputs, targets = batch
    saved_bytes = [_bytes_of(inputs)]

    def count_saved(tensor: Tensor) -> Tensor:
        saved_bytes.append(_bytes_of(tensor))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor):
        output = replica(inputs)
        saved_by_model = sum(saved_bytes)
        loss = replica.loss(output, targets)
    _require_usable_loss(loss, originals)
    total = sum(saved_bytes) + _bytes_of((output, targets))

    # Frozen layers save nothing, and yet their results need room.
    with _ResultCounter() as results, torch.no_grad(), suppress(Exception):
        replica(inputs)
    return _PassBytes(whole_pass=max(total, results.bytes), outputs=total - saved_by_model)


class _ResultCounter(TorchFunctionMode):
    """Inside its `with` block, adds up the bytes of the new tensors that PyTorch's functions return."""

    bytes = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_in_place = bool(args) and result is args[0]
        if isinstance(result, Tensor) and not result._is_view() and not is_in_place:
            self.bytes += _bytes_of(result)
        return result


def _bytes_of(values: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values) if tensor.layout == torch.strided)


# Faults of the loss


def _require_usable_loss(loss: Any, originals: Sequence[Tensor]) -> None:
    if not isinstance(loss, Tensor) or loss.dim():
        raise InputError("the loss must return one number as a tensor: the mean over the batch")
    if not _graph_leaves(loss).isdisjoint(originals):
        raise InputError(
            "the loss, a hook or `forward` reaches your own model's parameters, but thinwire trains a copy. Make the "
            "term a part of the model's output, or use l2="
        )


def _graph_leaves(loss: Tensor) -> set[Tensor]:
    """Return the tensors that `loss.backward()` would give a gradient."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}  # type: ignore[attr-defined]


# State outside the `state_dict`


def _warn_of_hidden_state(replica: Replica, batch: Batch) -> None:
    first = replica.gradient_on(batch, replica.start, replica.start_statistics)
    second = replica.gradient_on(batch, replica.start, replica.start_statistics)
    if not equivalence.all_agree(first, second, replica.parameters.precision):
        log.warning(
            "the model gives another result each time: it keeps something outside its parameters and buffers, or "
            "draws from NumPy or random. Agents share such state, and a resumed run loses it"
        )


@contextmanager
def _finding_unsaved_state(replica: Replica) -> Iterator[None]:
    """Give each agent its own copy of the unsaved buffers that change inside the block, and undo those changes.

    Most buffers with `persistent=False` are constants, or caches, which change their shape. The rest are state.
    """
    module = replica.module
    before = {name: (buffer, buffer._version, buffer.clone()) for name, buffer in replica.shared_buffers().items()}
    yield
    after = dict(module.named_buffers())
    changed = []
    for path, (buffer, version, values) in before.items():
        if path not in after or after[path].shape != values.shape:
            continue
        if after[path] is not buffer or buffer._version != version or not torch.equal(buffer, values):
            owner, _, name = path.rpartition(".")
            module.get_submodule(owner)._buffers[name] = values
            changed.append(path)
    replica.reset()
    replica.keep_per_agent(changed)
