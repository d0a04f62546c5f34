"""Putting a model, its loss and its metrics on a run's device, in the run's type."""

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
    if any(map(is_lazy, (*task.module.parameters(), *task.module.buffers()))):
        _materialise(task, seed)
    types = {parameter.dtype for parameter in task.module.parameters()}
    is_double = task.dtype == torch.float64
    is_half = bool(types & {torch.float16, torch.bfloat16})  # such weights stay so, under a float32 state
    if is_double or torch.float64 in types:
        _cast(task.module, is_double)
    task.module.to(device)
    for measure in (task.loss, *task.metrics.values()):
        if isinstance(measure, nn.Module):
            (measure if is_half and not is_double else _cast(measure, is_double)).to(device)
    own = set(task.loss.parameters()) - set(task.module.parameters()) if isinstance(task.loss, nn.Module) else set()
    if any(parameter.requires_grad for parameter in own):
        log.warning("the loss has parameters of its own, which are not trained. To train them, put them in the model")


def _cast(module: nn.Module, is_double: bool) -> nn.Module:
    return module.double() if is_double else module.float()  # `to` would make complex buffers real


@torch.no_grad()
def _materialise(task: Task, seed: int) -> None:
    """Lazy layers take their sizes from a first call, and their weights from the seed."""
    call = Caller(task.module.cpu(), task.dtype, torch.device("cpu"))
    try:
        with seeded(seed, call.device), call.evaluating():
            call(call.convert(task.train.take(0, np.zeros(2, int)))[0])
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the lazy model failed on {task.train.name(0, 0)}. {cause}") from error
