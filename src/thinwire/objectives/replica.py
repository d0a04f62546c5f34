"""The replica: a real copy of the module, with one agent's weights installed, differentiated by `backward`.

It behaves as the module would in the user's own loop, so every quicker way to a gradient is checked against it.
"""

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
from thinwire.objectives.models import Loss
from thinwire.objectives.module_copies import copy_module, ready_for_use
from thinwire.objectives.shards import Batch, copy_of, map_tensors
from thinwire.parameters import Layout, is_plain, saved_buffers, trained_parameters

log = logging.getLogger("thinwire")


class Caller:
    """Calls a module on batches as the shards hold them. `dtype` is the run's type, which the module may not have."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        self.dtype = dtype
        self.device = device
        self._module_dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), dtype)
        self._signature = _forward_signature(module)

    def __call__(self, inputs: Any, tensors: dict[str, Tensor] | None = None) -> Any:
        """Return the module's output.

        Args:
            inputs: a tuple or a dict is spread over `forward`'s arguments where it fits them, and else passed whole.
            tensors: stand in for the module's own during the call, but not in the backward pass or for its hooks.
        """
        args, kwargs = self._arguments(inputs)
        if tensors is None:
            return self.module(*args, **kwargs)
        return functional_call(self.module, tensors, args, kwargs)

    def convert(self, batch: Batch) -> Batch:
        """Return a batch on the device, with its floats in the module's or the run's type, and labels as int64."""
        inputs, targets = batch
        return map_tensors(self._convert_input, inputs), map_tensors(self._convert_target, targets)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the module in eval mode, and afterwards give each of its parts the mode that it had."""
        was_training = {part: part.training for part in self.module.modules()}
        self.module.eval()
        # cuDNN differentiates a recurrent layer in training mode only.
        avoids_cudnn = self.device.type == "cuda" and any(isinstance(part, nn.RNNBase) for part in was_training)
        try:
            with torch.backends.cudnn.flags(enabled=False) if avoids_cudnn else nullcontext():
                yield
        finally:
            for part, mode in was_training.items():
                part.training = mode

    def _arguments(self, inputs: Any) -> tuple[Any, dict[str, Any]]:
        if isinstance(inputs, dict):
            if self._fits((), inputs):
                return (), inputs
        elif not isinstance(inputs, Tensor) and self._fits(inputs, {}):
            return inputs, {}
        return (inputs,), {}

    def _fits(self, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _convert_input(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and value.dtype != self._module_dtype:
            value = value.to(self._module_dtype)
        return self._to_device(value)

    def _convert_target(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            if value.dtype != self._module_dtype:
                value = value.to(self.dtype)
        elif not (value.is_complex() or value.dtype == torch.bool):
            value = value.to(torch.int64)
        return self._to_device(value)

    def _to_device(self, value: Tensor) -> Tensor:
        if value.is_cpu and self.device.type == "cuda":
            return value.pin_memory().to(self.device, non_blocking=True)
        return value.to(self.device)


class Replica(Caller):
    """The process's one copy of the module, which its agents take turns to use.

    An agent's turn begins with `install`, which loads its point `x` and its `statistics`. Those are its buffers, such
    as BatchNorm's running statistics, as one float64 vector.
    """

    def __init__(self, module: nn.Module, loss: Loss, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(module, dtype, device)
        if not module.training:  # otherwise its parts keep their modes, so that a BatchNorm in eval mode stays frozen
            module.train()
        self.loss = loss
        self.parameters = trained_parameters(module)
        self.buffers = saved_buffers(module)
        self.start = self.parameters.flatten(dtype)
        self.keep_per_agent([])

    def keep_per_agent(self, unsaved: Iterable[str]) -> None:
        """Count these buffers as an agent's own too, after those of the `state_dict`. All others are constants."""
        self.buffers = Layout(self.buffers.tensors | {name: self.module.get_buffer(name) for name in unsaved})
        self.start_statistics = self.buffers.flatten(torch.float64).to(self.device)
        parts = dict(self.module.named_modules())
        self._buffer_slots: list[tuple[nn.Module, str]] = []
        """Each buffer's owner, and its name there."""
        for path in self.buffers.tensors:
            owner, _, name = path.rpartition(".")
            self._buffer_slots.append((parts[owner], name))
        self._constants = {name: (buffer, buffer._version) for name, buffer in self.shared_buffers().items()}

    def shared_buffers(self) -> dict[str, Tensor]:
        """Return the buffers that could hold state, but that the agents do not keep for themselves."""
        buffers = self.module.named_buffers()
        return {name: buffer for name, buffer in buffers if name not in self.buffers.tensors and is_plain(buffer)}

    def warn_of_shared_buffers(self) -> None:
        """Warn once of each buffer that was taken for a constant and has changed. One of a new shape is a cache."""
        if not self._constants:
            return
        for name, buffer in self.shared_buffers().items():
            if name not in self._constants:
                continue
            original, version = self._constants[name]
            has_changed = original is not buffer or version != buffer._version
            if has_changed and original.shape == buffer.shape:
                log.warning("agents share the buffer %r, which has begun to change. Give it persistent=True", name)
                del self._constants[name]

    def install(self, x: Tensor, statistics: Tensor) -> None:
        """Load one agent's weights and buffers into the module, and clear its gradients."""
        self._require_shapes(self.buffers.tensors.values())
        self.parameters.load(x)
        self.buffers.load(statistics)
        for (owner, name), buffer in zip(self._buffer_slots, self.buffers.tensors.values(), strict=True):
            owner._buffers[name] = buffer  # `forward` may have assigned another tensor
        for parameter in self.parameters.tensors.values():
            parameter.grad = None
        torch.clear_autocast_cache()

    def reset(self) -> None:
        """Install the starting model."""
        self.install(self.start, self.start_statistics)

    def statistics(self) -> Tensor:
        """Return the buffers as the last call left them."""
        buffers: list[Any] = [owner._buffers[name] for owner, name in self._buffer_slots]
        self._require_shapes(buffers)
        return self.buffers.flatten(torch.float64, buffers).to(self.device)

    def add_gradient(self, loss: Tensor, factor: float, total: Tensor) -> None:
        """Run `backward`, and add `factor` times the gradient to the flat vector `total`."""
        if loss.requires_grad:
            loss.backward()
        for name, layer_total in self.parameters.views(total).items():
            parameter = self.parameters.tensors[name]
            if parameter.grad is not None:
                layer_total.add_(parameter.grad, alpha=factor)
                parameter.grad = None

    def gradient_on(self, batch: Batch, x: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss on a batch and its gradient, with the same random draws at every call."""
        self.install(x, statistics)
        inputs, targets = copy_of(batch)
        gradient = torch.zeros_like(x)
        with seeded(0, self.device), torch.enable_grad():
            loss = self.loss(self(inputs), targets)
            self.add_gradient(loss, 1.0, gradient)
        return loss.detach(), gradient

    def stand_ins(self, parameters: dict[str, Tensor], statistics: Tensor) -> dict[str, Tensor]:
        """Return the `tensors` for a call of the module as a pure function. The buffers among them are copies."""
        return self.parameters.cast(parameters) | self.buffers.cast(self.buffers.views(statistics), copy=True)

    def model_at(self, x: Tensor, statistics: Tensor) -> nn.Module:
        """Return a new module with these weights and buffers, for the user to keep."""
        self.install(x, statistics)
        return ready_for_use(copy_module(self.module))

    def _require_shapes(self, buffers: Iterable[Tensor | None]) -> None:
        for name, shape, buffer in zip(self.buffers.tensors, self.buffers.shapes, buffers, strict=True):
            if buffer is None or buffer.shape != shape:
                raise InputError(
                    f"the buffer {name!r} changes its shape. Call the model once first, or if it is a cache, give it "
                    "persistent=False"
                )


def _forward_signature(module: nn.Module) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    # A scripted `forward` is no Python function, so its arguments come from TorchScript's schema.
    _, *arguments = module._c._get_method("forward").schema.arguments
    parameters = []
    for argument in arguments:
        default = None if argument.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(argument.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)
