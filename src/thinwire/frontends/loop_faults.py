"""What a training loop may use that would spoil a method's steps, with no sign of it in the gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parallel import DistributedDataParallel

from thinwire.errors import InputError

SCALED = (
    "GradScaler does not work with a closure: it can neither unscale the gradient nor skip the step at every site. "
    "Use autocast with bfloat16, which needs no scaler"
)


def refuse_ddp(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
        ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not ours.isdisjoint(module.parameters()):
            raise InputError(
                "the model is wrapped in DistributedDataParallel, which sends whole gradients to all ranks at every "
                "step. Remove the wrapper: the method does the communication"
            )


def watched(closure: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
    """The closure, refused if it calls the model through DDP or leaves its gradient scaled."""

    def call() -> Any:
        hook = nn.modules.module.register_module_forward_pre_hook(lambda module, _: refuse_ddp(module, optimizer))
        with hook, _scalers_in_use() as scalers:
            loss = closure()
        if any(scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.UNSCALED for scaler in scalers):
            raise InputError(SCALED)
        return loss

    return call


@contextmanager
def _scalers_in_use() -> Iterator[list[GradScaler]]:
    """An optimizer is never told of a scaler that only multiplies the loss, so this listens in."""
    scalers, scale = [], GradScaler.scale

    def noting(scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            scalers.append(scaler)
        return scale(scaler, outputs)

    with patch.object(GradScaler, "scale", noting):
        yield scalers
