"""Putting a task's model, loss and metrics on a run's device, in the run's type."""

import logging

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.objectives.problem import Task
from thinwire.objectives.replica import Caller

log = logging.getLogger("thinwire")


def place(task: Task, device: torch.device, seed: int) -> None:
    """Move and cast the task's modules in place. Lazy layers get their weights from `seed` first."""
    if any(map(is_lazy, (*task.module.parameters(), *task.module.buffers()))):
        _initialise_lazy_layers(task, seed)
    types = {parameter.dtype for parameter in task.module.parameters()}
    is_double = task.dtype == torch.float64
    if is_double or torch.float64 in types:
        _cast(task.module, is_double)
    task.module.to(device)

    # Weights in half precision stay so under a float32 state, and then the loss and the metrics keep their types too.
    stays_half = not is_double and bool(types & {torch.float16, torch.bfloat16})
    for function in (task.loss, *task.metrics.values()):
        if isinstance(function, nn.Module):
            if not stays_half:
                _cast(function, is_double)
            function.to(device)
    _warn_of_loss_parameters(task)


def _cast(module: nn.Module, is_double: bool) -> None:
    # `module.to(dtype)` would make complex buffers real.
    if is_double:
        module.double()
    else:
        module.float()


@torch.no_grad()
def _initialise_lazy_layers(task: Task, seed: int) -> None:
    """Call the model once, as lazy layers take their sizes from a first call."""
    caller = Caller(task.module.cpu(), task.dtype, torch.device("cpu"))
    try:
        with seeded(seed, caller.device), caller.evaluating():
            inputs, _ = caller.convert(task.train.take(0, np.zeros(2, int)))
            caller(inputs)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the lazy model failed on {task.train.name(0, 0)}. {cause}") from error


def _warn_of_loss_parameters(task: Task) -> None:
    if not isinstance(task.loss, nn.Module):
        return
    own_parameters = set(task.loss.parameters()) - set(task.module.parameters())
    if any(parameter.requires_grad for parameter in own_parameters):
        log.warning("the loss has parameters of its own, which are not trained. To train them, put them in the model")
