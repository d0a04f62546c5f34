"""What a few rows show of a model before it trains: the memory that it needs, and what it keeps or mixes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards

log = logging.getLogger("thinwire")


class Cost(NamedTuple):
    """Bytes for each row, and for each pair of rows, as a contrastive loss has them."""

    row: int
    pair: int

    @classmethod
    def through(cls, two: int, four: int, six: int) -> "Cost":
        pair = max(0, (six - 2 * four + two) // 8)
        return cls(max(1, (four - two) // 2 - 6 * pair), pair)

    def of(self, rows: int) -> int:
        return int(rows) * (self.row + int(rows) * self.pair)

    def rows_in(self, size: float) -> int:
        return int(2 * size / (self.row + (self.row**2 + 4 * self.pair * size) ** 0.5))


@dataclass(frozen=True)
class Traits:
    whole: Cost
    """What a pass keeps for `backward`."""
    outputs: Cost
    """The part of that which is outputs, targets and the loss."""
    separable: bool
    """Whether, in eval mode, a batch's outputs and gradient follow from those of its parts."""
    separable_in_training: bool


def try_out(replica: Replica, shards: Shards, originals: Sequence[Tensor]) -> Traits:
    """`originals` are the parameters of the module that the replica was copied from."""

    def batch(rows: int) -> Batch:
        return replica.convert(shards.take(0, np.arange(rows) % min(2, shards.sizes[0])))

    with seeded(0, replica.device), torch.enable_grad():
        with _finding_unsaved_state(replica):
            whole, outputs = zip(*(_kept(replica, batch(rows), originals) for rows in (2, 4, 6)), strict=True)
        first, second = (replica.gradient_on(batch(4), replica.start, replica.start_statistics) for _ in range(2))
        if not all(agree(*pair, replica.parameters.precision) for pair in zip(first, second, strict=True)):
            log.warning(
                "the model gives another result each time: it keeps something outside its parameters and buffers, or "
                "draws from NumPy or random. Agents share such state, and a resumed run loses it"
            )
        keeps_statistics = bool(replica.buffers.sizes) and bool(
            (replica.statistics() != replica.start_statistics).any()
        )
        separable = _is_separable(replica, replica.convert(shards.take(0, np.arange(5) % min(3, shards.sizes[0]))))
    normalises = any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in replica.module.modules())
    replica.install(replica.start, replica.start_statistics)
    in_training = separable and not (normalises or keeps_statistics)
    return Traits(Cost.through(*whole), Cost.through(*outputs), separable, in_training)


def agree(found: Tensor, expected: Tensor, precision: torch.dtype, floor: float = 0.0) -> bool:
    """To half the digits of the `precision` that they were computed in. An error below `floor` is none."""
    if found.shape != expected.shape or not found.is_floating_point():
        return torch.equal(found, expected)
    finite, tolerance = expected.isfinite(), torch.finfo(precision).eps ** 0.5
    error, size = (torch.where(finite, values, 0).double().norm() for values in (found - expected, expected))
    return torch.equal(found.isfinite(), finite) and bool(error <= tolerance * (size + floor))


def _kept(replica: Replica, batch: Batch, originals: Sequence[Tensor]) -> tuple[int, int]:
    sizes = [_size(batch[0])]
    # Nothing is differentiated here, so the hook can keep a tensor's size in its place.
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(_size(saved)), lambda kept: kept):
        output = replica(batch[0])
        in_model = sum(sizes)
        loss = replica.loss(output, batch[1])
    if not isinstance(loss, Tensor) or loss.dim():
        raise InputError("the loss must return one number as a tensor: the mean over the batch")
    if not _leaves(loss).isdisjoint(originals):
        raise InputError(
            "the loss, or a hook, reads the parameters of your own model, but thinwire trains a copy of it. Make the "
            "term a part of the model's output, or use l2="
        )
    whole = sum(sizes) + _size((output, batch[1]))
    return whole, whole - in_model


def _size(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)


def _leaves(loss: Tensor) -> set[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}  # type: ignore[attr-defined]


@contextmanager
def _finding_unsaved_state(replica: Replica) -> Iterator[None]:
    """Most buffers with `persistent=False` are constants or caches. Those that the calls inside change are state."""
    module = replica.module
    unsaved = {
        name: (buffer, buffer._version, buffer.clone())
        for name, buffer in module.named_buffers()
        if name not in replica.buffers.tensors and buffer.layout == torch.strided and not buffer.is_complex()
    }
    yield
    now, moved = dict(module.named_buffers()), []
    for name, (buffer, version, values) in unsaved.items():
        is_touched = now.get(name) is not buffer or buffer._version != version or not torch.equal(buffer, values)
        if is_touched and name in now and now[name].shape == values.shape:
            owner, _, key = name.rpartition(".")
            module.get_submodule(owner)._buffers[key] = values
            moved.append(name)
    replica.install(replica.start, replica.start_statistics)
    replica.keep_per_agent(moved)


def _is_separable(replica: Replica, batch: Batch) -> bool:
    def outputs_and_gradient(*parts: slice) -> list[Any]:
        replica.install(replica.start, replica.start_statistics)
        each = [replica(tree_map(itemgetter(rows), tree_map(Tensor.clone, batch[0]))) for rows in parts]
        outputs = [output for output in tree_leaves(joined(each)) if output is not None]
        total = torch.stack([output.sin().sum() for output in outputs]).sum()
        replica.add_gradient(total, 1.0, gradient := torch.zeros_like(replica.start))
        return [*map(Tensor.detach, outputs), gradient]

    with replica.evaluating(), suppress(Exception):  # such as outputs that are no tensors, or have no axis of rows
        pairs = zip(outputs_and_gradient(slice(2), slice(2, 5)), outputs_and_gradient(slice(5)), strict=True)
        return all(agree(*pair, replica.parameters.precision) for pair in pairs)
    return False


def joined(batches: Sequence[Any]) -> Any:
    """The rows of several batches, end to end."""
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *batches)
