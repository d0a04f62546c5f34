"""Refuses a model or a loss that cannot be private.

A query runs each row by itself. That gives the user's gradient only if rows do not affect each other, and it protects a
row only if the model keeps no trace of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from thinwire.errors import InputError, ThinwireError
from thinwire.kernels.random import seeded
from thinwire.objectives import equivalence
from thinwire.objectives.backends.probe import points_near_start
from thinwire.objectives.problem import Functions, Task
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, Shards
from thinwire.parameters import frozen_parameters
from thinwire.transport.tensors import checksum

TRIED_ROWS = 8
CANNOT_BE_PRIVATE = "this model cannot be private"


def require_private_parts(task: Task) -> None:
    """Refuse what the types of a task's parts show, before the model has seen a row."""
    if isinstance(task.loss, Functions):
        raise InputError("privacy protects rows of data, and a problem of plain functions has none. Remove it")
    if any(map(is_lazy, (*task.module.parameters(), *task.module.buffers()))):
        raise InputError(f"{CANNOT_BE_PRIVATE}: its lazy layers would be set up on real rows. Call it on made-up ones")
    for name, part in task.module.named_modules():
        layer = f"its {type(part).__name__} {name!r}"
        is_frozen = task.module.training and not part.training  # a module that is all in eval mode is made to train
        if isinstance(part, _BatchNorm) and not (is_frozen and part.track_running_stats):
            raise InputError(
                f"{CANNOT_BE_PRIVATE}: {layer} mixes the rows of a batch. Use GroupNorm or LayerNorm, or freeze that "
                "layer with its eval()"
            )
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm:
            raise InputError(f"{CANNOT_BE_PRIVATE}: {layer} changes the weights that rows look up. Remove its max_norm")
    if isinstance(task.loss, nn.CrossEntropyLoss | nn.NLLLoss) and task.loss.weight is not None:
        raise InputError(
            "under privacy each row is a batch of its own, in which the loss's weight= cancels out. Use "
            "F.cross_entropy with the Problem's class_weight"
        )


def require_private_behaviour(replica: Replica, shards: Shards) -> None:
    """Try the model on a few rows, and refuse it if they leave a trace in it or affect each other."""
    places = np.linspace(0, shards.sizes[0] - 1, TRIED_ROWS).astype(int)
    try:
        with seeded(0, replica.device):
            x = _point_to_try(replica)
            batch = replica.convert(shards.take(0, places))
            _require_no_trace(replica, x, batch, replica.convert(shards.take(0, places[:1])))
            if shards.has_even_rows:
                _require_rows_apart(replica, batch)
                rows = [_rows_of(batch, [place]) for place in range(TRIED_ROWS)]
            else:
                rows = [replica.convert(shards.take(0, np.array([place]))) for place in places]
            _require_mean_over_rows(replica, x, batch, rows)
    except ThinwireError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"under privacy the model and its loss must take a batch of one row. {cause}") from error
    finally:
        replica.reset()


class FrozenTensors:
    """Watches a module's frozen parameters. Sites send those that have changed, and no noise would hide the change.

    Args:
        mark_of: tells a tensor's states apart. PyTorch's count of edits is free, but misses those through `.data`.
    """

    def __init__(self, module: nn.Module, mark_of: Callable[[Tensor], int] = attrgetter("_version")) -> None:
        self._tensors = frozen_parameters(module)
        self._mark_of = mark_of
        self._marks = {name: mark_of(tensor) for name, tensor in self._tensors.items()}

    def require_unchanged(self) -> None:
        for name, tensor in self._tensors.items():
            if self._mark_of(tensor) != self._marks[name]:
                raise InputError(f"{CANNOT_BE_PRIVATE}: its forward pass changes the frozen parameter {name!r}")


@contextmanager
def without_dropout(*modules: nn.Module) -> Iterator[None]:
    """Switch off the dropout layers of these modules, and leave their other parts in training mode."""
    layers = [part for module in modules for part in module.modules() if isinstance(part, _DropoutNd) and part.training]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def _point_to_try(replica: Replica) -> Tensor:
    """Return a point near the start. Single zeros stay, as an embedding's row for padding does in training."""
    (x,) = points_near_start(replica, 1)
    starts = replica.parameters.views(replica.start)
    for name, layer in replica.parameters.views(x).items():
        if starts[name].any():
            layer[starts[name] == 0] = 0
    return x


def _require_no_trace(replica: Replica, x: Tensor, batch: Batch, row: Batch) -> None:
    """Refuse a model that a batch changes, in training or in an evaluation."""
    frozen = FrozenTensors(replica.module, mark_of=checksum)
    _, before = replica.gradient_on(row, x, replica.start_statistics)
    with replica.evaluating():
        replica.gradient_on(batch, x, replica.start_statistics)
        _require_same_tensors(replica, x)
    replica.gradient_on(batch, x, replica.start_statistics)
    _require_same_tensors(replica, x)
    frozen.require_unchanged()
    _, after = replica.gradient_on(row, x, replica.start_statistics)
    if not equivalence.agree(after, before, replica.parameters.precision):
        raise InputError(
            f"{CANNOT_BE_PRIVATE}: it gives another result each time, so it may remember rows outside its parameters. "
            "Keep no state in it, and draw random numbers from PyTorch only"
        )


def _require_same_tensors(replica: Replica, x: Tensor) -> None:
    now = replica.buffers.views(replica.statistics())
    for name, start in replica.buffers.views(replica.start_statistics).items():
        if not torch.equal(now[name].nan_to_num(), start.nan_to_num()):
            raise InputError(
                f"{CANNOT_BE_PRIVATE}: its buffer {name!r} keeps statistics of the rows. Freeze that layer"
            )
    change = replica.parameters.change_from(x)
    if change is not None and change.any():
        raise InputError(f"{CANNOT_BE_PRIVATE}: its forward pass changes its own weights")


def _require_rows_apart(replica: Replica, batch: Batch) -> None:
    """Refuse a model in which, in training, a row's output depends on the other rows."""
    half = TRIED_ROWS // 2
    first_half_twice = _rows_of(batch, 2 * list(range(half)))
    if not equivalence.first_rows_ignore_others(replica, batch, first_half_twice, half):
        raise InputError(f"{CANNOT_BE_PRIVATE}: it mixes the rows of a batch. Let it treat each row by itself")


def _require_mean_over_rows(replica: Replica, x: Tensor, batch: Batch, rows: list[Batch]) -> None:
    with replica.evaluating():
        _, of_batch = replica.gradient_on(batch, x, replica.start_statistics)
        of_rows = [replica.gradient_on(row, x, replica.start_statistics)[1] for row in rows]
    typical_length = float(sum(gradient.double().norm() for gradient in of_rows)) / len(rows)
    mean = sum(of_rows, torch.zeros_like(x)) / len(rows)
    # Huge values can overflow, and such a row says nothing about the model.
    if mean.isfinite().all() and not equivalence.agree(of_batch, mean, replica.parameters.precision, typical_length):
        raise InputError(
            "under privacy a batch's loss must be the mean of its rows' own losses, and this one is not. Let neither "
            "the model nor the loss compare rows, and average over tokens within each row first"
        )


def _rows_of(batch: Batch, places: list[int]) -> Batch:
    return tree_map_only(Tensor, lambda tensor: tensor[places], batch)
