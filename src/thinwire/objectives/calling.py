"""Calling a user's module on a batch, with given weights."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from thinwire.objectives.shards import Batch, map_tensors


class Caller:
    def __init__(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.module, self._dtype, self._device = module, dtype, device
        self._input_dtype = next(p.dtype for p in module.parameters() if p.is_floating_point())
        self._signature = inspect.signature(module.forward)
        if not module.training:  # otherwise its parts keep their modes, so that a BatchNorm in eval mode stays frozen
            module.train()

    def __call__(self, tensors: dict[str, Tensor], inputs: Any) -> Any:
        """A tuple or a dict is spread over `forward`'s arguments where it fits them, and else passed whole."""
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        if isinstance(inputs, Tensor) or not self._fits(args, kwargs):
            args, kwargs = (inputs,), {}
        return functional_call(self.module, tensors, args, kwargs)

    def convert(self, batch: Batch) -> Batch:
        """A batch on the device, with its floats in the types of the module and of the run."""
        inputs, targets = batch
        return (
            map_tensors(lambda value: self._convert(value, self._input_dtype), inputs),
            map_tensors(lambda value: self._convert(value, self._dtype), targets),
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self.module.modules()}
        self.module.eval()
        for part in modes:
            if isinstance(part, nn.RNNBase) and self._device.type == "cuda":
                part.train(not part.dropout)  # cuDNN differentiates in training mode only
        try:
            yield
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _convert(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            value = value.to(dtype)
        if value.is_cpu and self._device.type == "cuda":
            value = value.pin_memory()
        return value.to(self._device, non_blocking=True)

    def _fits(self, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def accuracy(output: Any, targets: Any, loss: Any) -> Tensor | None:
    """The share of correct predictions, or None where the targets are not classes."""
    scores = getattr(output, "logits", output)
    if not isinstance(scores, Tensor) or not isinstance(targets, Tensor):
        return None
    is_binary = loss is F.binary_cross_entropy_with_logits or isinstance(loss, nn.BCEWithLogitsLoss)
    if targets.is_floating_point() and not is_binary:
        return None
    if scores.numel() == targets.numel():
        return ((scores.reshape(targets.shape) > 0) == (targets > 0.5)).double().mean()
    if scores.dim() == 2 and targets.dim() == 1:
        return (scores.argmax(1) == targets).double().mean()
    return None
