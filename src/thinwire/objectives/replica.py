"""The plain path, which all others are held to: a real module with one agent's weights installed, and `backward`."""

import inspect
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from thinwire.errors import InputError
from thinwire.kernels.random import seeded
from thinwire.objectives.copying import copy_module, ready_for_use
from thinwire.objectives.models import Loss
from thinwire.objectives.shards import Batch, map_tensors
from thinwire.parameters import Layout, is_plain, saved_buffers, trained_parameters

log = logging.getLogger("thinwire")


class Caller:
    """Calls a module on batches as the shards hold them."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.module, self.dtype, self.device = module, dtype, device
        self._input_dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), dtype)
        self._signature = _signature(module)

    def __call__(self, inputs: Any, tensors: dict[str, Tensor] | None = None) -> Any:
        """A tuple or a dict is spread over `forward`'s arguments where it fits them, and else passed whole.

        `tensors` stand in for the module's own during the call, but not in the backward pass or for its hooks.
        """
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        if isinstance(inputs, Tensor) or not self._fits(args, kwargs):
            args, kwargs = (inputs,), {}
        return self.module(*args, **kwargs) if tensors is None else functional_call(self.module, tensors, args, kwargs)

    def convert(self, batch: Batch) -> Batch:
        """A batch on the device, with its floats in the types of the module and of the run, and labels as int64."""
        inputs, targets = batch
        return (
            map_tensors(lambda value: self._convert(value, self._input_dtype, None), inputs),
            map_tensors(lambda value: self._convert(value, self.dtype, torch.int64), targets),
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self.module.modules()}
        self.module.eval()
        # cuDNN differentiates a recurrent layer in training mode only.
        avoids_cudnn = self.device.type == "cuda" and any(isinstance(part, nn.RNNBase) for part in modes)
        try:
            with torch.backends.cudnn.flags(enabled=False) if avoids_cudnn else nullcontext():
                yield
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _convert(self, value: Any, real: torch.dtype, whole: torch.dtype | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            value = value if value.dtype == self._input_dtype else value.to(real)
        elif whole and not (value.is_complex() or value.dtype == torch.bool):
            value = value.to(whole)
        if value.is_cpu and self.device.type == "cuda":
            return value.pin_memory().to(self.device, non_blocking=True)
        return value.to(self.device)

    def _fits(self, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True


class Replica(Caller):
    """The process's one copy of the module, which its agents take turns to use."""

    def __init__(self, module: nn.Module, loss: Loss, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(module, dtype, device)
        if not module.training:  # otherwise its parts keep their modes, so that a BatchNorm in eval mode stays frozen
            module.train()
        self.loss, self.parameters, self.buffers = loss, trained_parameters(module), saved_buffers(module)
        self.start = self.parameters.flatten(dtype)
        self.keep_per_agent([])

    def keep_per_agent(self, unsaved: Iterable[str]) -> None:
        """Count these buffers as an agent's own too, after those of the `state_dict`."""
        self.buffers = Layout(self.buffers.tensors | {name: self.module.get_buffer(name) for name in unsaved})
        self.start_statistics = self.buffers.flatten(torch.float64).to(self.device)
        owners = dict(self.module.named_modules())
        self._slots = [(owners[name.rpartition(".")[0]], name.rpartition(".")[2]) for name in self.buffers.tensors]
        self._constants = {
            n: (b, b._version) for n, b in self.module.named_buffers() if n not in self.buffers.tensors and is_plain(b)
        }

    def warn_of_shared_buffers(self) -> None:
        """Of those that were taken for constants, and have changed since. One of another shape is a cache."""
        for name, buffer in self.module.named_buffers() if self._constants else ():
            if name not in self._constants or not is_plain(buffer):
                continue
            was, version = self._constants[name]
            if (was is not buffer or version != buffer._version) and was.shape == buffer.shape:
                log.warning("agents share the buffer %r, which has begun to change. Give it persistent=True", name)
                del self._constants[name]

    def install(self, x: Tensor, statistics: Tensor) -> None:
        self._require_shapes(self.buffers.tensors.values())
        self.parameters.load(x)
        self.buffers.load(statistics)
        for (owner, name), buffer in zip(self._slots, self.buffers.tensors.values(), strict=True):
            owner._buffers[name] = buffer  # `forward` may have assigned another tensor
        for parameter in self.parameters.tensors.values():
            parameter.grad = None
        torch.clear_autocast_cache()

    def statistics(self) -> Tensor:
        """The buffers as the last call left them."""
        buffers: list[Any] = [owner._buffers[name] for owner, name in self._slots]
        self._require_shapes(buffers)
        return self.buffers.flatten(torch.float64, buffers).to(self.device)

    def add_gradient(self, loss: Tensor, factor: float, total: Tensor) -> None:
        if loss.requires_grad:
            loss.backward()
        for name, part in self.parameters.views(total).items():
            if (parameter := self.parameters.tensors[name]).grad is not None:
                part.add_(parameter.grad, alpha=factor)
                parameter.grad = None

    def gradient_on(self, batch: Batch, x: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and its gradient, with the same random draws at every call."""
        self.install(x, statistics)
        inputs, targets = map_tensors(lambda value: value.clone() if isinstance(value, Tensor) else value, batch)
        with seeded(0, self.device), torch.enable_grad():
            loss = self.loss(self(inputs), targets)
            self.add_gradient(loss, 1.0, gradient := torch.zeros_like(x))
        return loss.detach(), gradient

    def stand_ins(self, parameters: dict[str, Tensor], statistics: Tensor) -> dict[str, Tensor]:
        return self.parameters.cast(parameters) | self.buffers.cast(self.buffers.views(statistics), copy=True)

    def model_at(self, x: Tensor, statistics: Tensor) -> nn.Module:
        """A new module, for the user to keep."""
        self.install(x, statistics)
        return ready_for_use(copy_module(self.module))

    def _require_shapes(self, buffers: Iterable[Tensor | None]) -> None:
        for name, shape, buffer in zip(self.buffers.tensors, self.buffers.shapes, buffers, strict=True):
            if buffer is None or buffer.shape != shape:
                raise InputError(
                    f"the buffer {name!r} changes its shape. Call the model once first, or if it is a cache, give it "
                    "persistent=False"
                )


def _signature(module: nn.Module) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    arguments = module._c._get_method("forward").schema.arguments[1:]
    return inspect.Signature(
        [inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty) for a in arguments]
    )
