"""Finding the agent and the row that a model cannot take.

Nothing is refused for its looks: a model may well expect NaN, or another length at each agent. Rows are searched only
once the model has failed on them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from thinwire.errors import InputError, ThinwireError
from thinwire.objectives.answers import WatchedLoss
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Shards, shapes_of

ROWS_AT_ONCE = 64


@contextmanager
def naming_bad_rows(replica: Replica, shards: Shards) -> Iterator[None]:
    try:
        yield
    except ThinwireError:
        raise
    except Exception as error:
        told = bad_row(replica, shards) or f"the model, its loss or a metric failed. {type(error).__name__}: {error}"
        raise InputError(told) from error


def bad_row(replica: Replica, shards: Shards, agents: list[int] | None = None) -> str | None:
    """What is wrong with the first row on which the starting model fails, among some local agents or all."""
    with replica.evaluating():
        for i in range(len(shards.sizes)) if agents is None else agents:
            for first in range(0, shards.sizes[i], ROWS_AT_ONCE):
                rows = np.arange(first, min(first + ROWS_AT_ONCE, shards.sizes[i]))
                if _fault(replica, shards, i, rows):
                    faults = (_fault(replica, shards, i, row) for row in rows[:, None])
                    if fault := next(filter(None, faults), None):
                        return fault
    return None


def _fault(replica: Replica, shards: Shards, i: int, rows: np.ndarray) -> str | None:
    where = shards.name(i, rows[0])
    inputs, targets = replica.convert(shards.take(i, rows.repeat(2) if len(rows) == 1 else rows))
    not_finite = [name for name, values in (("inputs", inputs), ("targets", targets)) if not _is_finite(values)]
    replica.install(replica.start, replica.start_statistics)
    gradient = torch.zeros_like(replica.start)
    try:
        with torch.enable_grad():
            output = replica(inputs)
            with WatchedLoss():
                loss = replica.loss(output, targets)
            replica.add_gradient(loss, 1.0, gradient)
    except Exception as error:
        if not not_finite:
            shapes = f"whose input and target have the shapes {shapes_of((inputs, targets))}"
            return f"the model or its loss failed on {where}, {shapes}. {type(error).__name__}: {error}"
    else:
        # A loss of 0 / 0 on finite data only says that it ignores these rows.
        if _is_finite(gradient) and (loss.isfinite() or (loss.isnan() and not not_finite and _is_finite(output))):
            return None
    if not_finite:
        return f"{where} has NaN or an infinite value in its {not_finite[0]}. Fill it in, or drop the row"
    return f"the loss or its gradient is not finite on {where}, before any step. Check that row, the model and the loss"


def _is_finite(values: Any) -> bool:
    return all(leaf.isfinite().all() for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
