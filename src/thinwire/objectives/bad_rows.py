"""Finding the agent and the row that a model cannot take, so that an error can name them.

No row is refused for its looks, as a model may well expect NaN, or another length at each agent. Rows are searched only
once the model has failed on them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from thinwire.errors import InputError, ThinwireError
from thinwire.objectives.predictions import WatchedLoss
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Shards, row_shapes, tensors_in

ROWS_AT_ONCE = 64


@contextmanager
def naming_bad_rows(replica: Replica, shards: Shards) -> Iterator[None]:
    """Turn an error inside the block into an `InputError`, which names the row at fault if there is one."""
    try:
        yield
    except ThinwireError:
        raise
    except Exception as error:
        general = f"the model, its loss or a metric failed. {type(error).__name__}: {error}"
        raise InputError(describe_bad_row(replica, shards) or general) from error


def describe_bad_row(replica: Replica, shards: Shards, agents: Sequence[int] | None = None) -> str | None:
    """Say what is wrong with the first row on which the starting model fails, among these local agents or all."""
    if agents is None:
        agents = range(len(shards.sizes))
    with replica.evaluating():
        for i in agents:
            if fault := _search_shard(replica, shards, i):
                return fault
    return None


def _search_shard(replica: Replica, shards: Shards, i: int) -> str | None:
    """Try the rows in blocks, and those of a block that fails one by one."""
    size = shards.sizes[i]
    for first in range(0, size, ROWS_AT_ONCE):
        block = np.arange(first, min(first + ROWS_AT_ONCE, size))
        if _fault_in(replica, shards, i, block) is None:
            continue
        for row in block:
            if fault := _fault_in(replica, shards, i, np.array([row])):
                return fault
    return None


def _fault_in(replica: Replica, shards: Shards, i: int, rows: np.ndarray) -> str | None:
    """Run the starting model on these rows, and if it fails, return a message that blames the first."""
    where = shards.name(i, rows[0])
    if len(rows) == 1:
        rows = rows.repeat(2)  # BatchNorm refuses a lone row
    inputs, targets = replica.convert(shards.take(i, rows))
    data_fault = _not_finite_data(where, inputs, targets)
    replica.reset()
    gradient = torch.zeros_like(replica.start)
    try:
        with torch.enable_grad():
            output = replica(inputs)
            with WatchedLoss():  # which checks the labels' range
                loss = replica.loss(output, targets)
            replica.add_gradient(loss, 1.0, gradient)
    except Exception as error:
        if data_fault:
            return data_fault
        shapes = f"whose input and target have the shapes {row_shapes((inputs, targets))}"
        return f"the model or its loss failed on {where}, {shapes}. {type(error).__name__}: {error}"

    # A loss of 0 / 0 on finite data only says that it ignores these rows.
    are_rows_ignored = loss.isnan() and not data_fault and _is_finite(output)
    if _is_finite(gradient) and (loss.isfinite() or are_rows_ignored):
        return None
    if data_fault:
        return data_fault
    return f"the loss or its gradient is not finite on {where}, before any step. Check that row, the model and the loss"


def _not_finite_data(where: str, inputs: Any, targets: Any) -> str | None:
    for name, values in (("inputs", inputs), ("targets", targets)):
        if not _is_finite(values):
            return f"{where} has NaN or an infinite value in its {name}. Fill it in, or drop the row"
    return None


def _is_finite(values: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(values))
