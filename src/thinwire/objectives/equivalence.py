"""Checks that two ways to run a model give the same result."""

from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from thinwire.kernels.random import seeded
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, concatenate, tensors_in
from thinwire.parameters import Layout


def agree(found: Tensor, expected: Tensor, precision: torch.dtype, floor: float = 0.0) -> bool:
    """Whether two tensors are equal to half the digits of the `precision` that they were computed in.

    The error is relative to the norm of `expected` plus `floor`. They must be finite at the same places.
    """
    if found.shape != expected.shape or not found.is_floating_point():
        return torch.equal(found, expected)
    is_finite = expected.isfinite()
    error = torch.where(is_finite, found - expected, 0).double().norm()
    size = torch.where(is_finite, expected, 0).double().norm()
    tolerance = torch.finfo(precision).eps ** 0.5
    return torch.equal(found.isfinite(), is_finite) and bool(error <= tolerance * (size + floor))


def gradients_agree(found: Tensor, expected: Tensor, parameters: Layout) -> bool:
    """Whether two gradients agree layer by layer, so that a small layer counts too."""
    floor = 0.01 * expected.norm()  # one layer's gradient may be all round-off
    found_layers = parameters.views(found)
    expected_layers = parameters.views(expected)
    return all(agree(found_layers[name], expected_layers[name], parameters.precision, floor) for name in found_layers)


def splits_alike(replica: Replica, batch: Batch, cut: int) -> bool:
    """Whether the outputs, the loss and its gradient stay the same if the rows run in two parts, split at `cut`."""
    with suppress(Exception):  # such as for outputs that have no axis of rows
        split = _results_in_parts(replica, batch, [slice(cut), slice(cut, None)])
        whole = _results_in_parts(replica, batch, [slice(None)])
        if not all_agree(split, whole, replica.parameters.precision):
            return False
        rolled = tree_map_only(Tensor, lambda rows: rows.roll(cut, 0), batch)
        return keeps_rows_apart(replica, batch, rolled, common=0)
    return False


@torch.no_grad()
def keeps_rows_apart(replica: Replica, batch: Batch, other: Batch, common: int) -> bool:
    """Whether a row's output ignores the other rows, and the loss reads nothing of a pass but its outputs.

    The two batches have their first `common` rows in common. Unlike `splits_alike`, this check can pass under dropout,
    as both batches get the same masks.
    """
    inputs, targets = batch
    other_inputs, _ = other
    with suppress(Exception):
        replica.reset()
        output = _output(replica, inputs)
        loss = _loss(replica, output, targets)
        replica.reset()
        other_output = _output(replica, other_inputs)

        ours = [tensor[:common] for tensor in tensors_in(output)]
        theirs = [tensor[:common] for tensor in tensors_in(other_output)]
        if not all_agree(ours, theirs, replica.parameters.precision):
            return False
        loss_after_other_pass = _loss(replica, output, targets)
        return agree(loss_after_other_pass, loss, torch.float64)
    return False


@torch.no_grad()
def first_rows_ignore_others(replica: Replica, batch: Batch, other: Batch, common: int) -> bool:
    """Whether the first `common` rows, which two batches share, get the same outputs in both.

    Outputs that have no axis of rows are passed over.
    """
    rows = len(tensors_in(batch)[0])
    firsts = []
    for inputs, _ in (batch, other):
        replica.reset()
        outputs = tensors_in(_output(replica, inputs))
        firsts.append([output[:common] for output in outputs if output.shape[:1] == (rows,)])
    return all_agree(firsts[0], firsts[1], replica.parameters.precision)


def all_agree(found: Any, expected: Any, precision: torch.dtype) -> bool:
    """Whether the tensors in two nests of tuples, lists and dicts agree, pair by pair."""
    pairs = zip(tensors_in(found), tensors_in(expected), strict=True)
    return all(agree(ours.detach(), theirs.detach(), precision) for ours, theirs in pairs)


def _results_in_parts(replica: Replica, batch: Batch, parts: list[slice]) -> tuple[Any, Tensor, Tensor]:
    """Run the starting model on each part of the rows. Return the joined outputs, their loss and its gradient."""
    replica.reset()
    pieces = []
    for rows in parts:
        inputs, targets = tree_map_only(Tensor, itemgetter(rows), batch)
        pieces.append((_output(replica, inputs), targets))
    output, targets = concatenate(pieces)
    loss = _loss(replica, output, targets)
    gradient = torch.zeros_like(replica.start)
    replica.add_gradient(loss, 1.0, gradient)
    return output, loss, gradient


def _output(replica: Replica, inputs: Any) -> Any:
    with seeded(0, replica.device):
        return replica(tree_map_only(Tensor, Tensor.clone, inputs))


def _loss(replica: Replica, output: Any, targets: Any) -> Tensor:
    with seeded(0, replica.device):
        return replica.loss(output, targets)
