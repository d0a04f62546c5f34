"""Whether two ways to run a model give the same."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from thinwire.kernels.random import seeded
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch


def agree(found: Tensor, expected: Tensor, precision: torch.dtype, floor: float = 0.0) -> bool:
    """To half the digits of the `precision` that they were computed in. An error below `floor` is none."""
    if found.shape != expected.shape or not found.is_floating_point():
        return torch.equal(found, expected)
    finite, tolerance = expected.isfinite(), torch.finfo(precision).eps ** 0.5
    error, size = (torch.where(finite, values, 0).double().norm() for values in (found - expected, expected))
    return torch.equal(found.isfinite(), finite) and bool(error <= tolerance * (size + floor))


def splits_alike(replica: Replica, batch: Batch, cut: int) -> bool:
    """Whether the outputs, the loss and its gradient are the same if the rows run in two parts."""

    def results(*parts: slice) -> list[Tensor]:
        pieces = [tree_map_only(Tensor, itemgetter(rows), batch) for rows in parts]
        output, targets = joined([(_outputs(replica, piece, afresh=piece is pieces[0]), piece[1]) for piece in pieces])
        loss = _loss(replica, output, targets)
        replica.add_gradient(loss, 1.0, gradient := torch.zeros_like(replica.start))
        return [*_tensors((output, loss)), gradient]

    with suppress(Exception):  # such as outputs that have no axis of rows
        pairs = zip(results(slice(cut), slice(cut, None)), results(slice(None)), strict=True)
        same = all(agree(*pair, replica.parameters.precision) for pair in pairs)
        return same and keeps_rows_apart(
            replica, batch, tree_map_only(Tensor, lambda rows: rows.roll(cut, 0), batch), 0
        )
    return False


@torch.no_grad()
def keeps_rows_apart(replica: Replica, batch: Batch, other: Batch, common: int) -> bool:
    """Whether the outputs for the first rows, which two batches have in `common`, ignore the rest, and the loss reads
    nothing of a pass but its outputs. Unlike a split, this holds under dropout, as both get the same masks.
    """
    with suppress(Exception):
        output = _outputs(replica, batch)
        before, others = _loss(replica, output, batch[1]), _outputs(replica, other)
        pairs = zip(_tensors(output), _tensors(others), strict=True)
        same = all(agree(ours[:common], theirs[:common], replica.parameters.precision) for ours, theirs in pairs)
        return same and agree(_loss(replica, output, batch[1]), before, torch.float64)
    return False


def joined(batches: Sequence[Any]) -> Any:
    """The rows of several batches, end to end. What is no tensor, such as a cache of attention, is left out."""
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else None, *batches)


def _outputs(replica: Replica, batch: Batch, afresh: bool = True) -> Any:
    if afresh:
        replica.install(replica.start, replica.start_statistics)
    with seeded(0, replica.device):
        return replica(tree_map_only(Tensor, Tensor.clone, batch[0]))


def _loss(replica: Replica, output: Any, targets: Any) -> Tensor:
    with seeded(0, replica.device):
        return replica.loss(output, targets)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf.detach() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
