"""The objective of a user's own training loop: one agent, whose gradients come from a closure."""

import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import BatchSize, Objective
from thinwire.objectives.smoothness import GivenSmoothness, Smoothness
from thinwire.parameters import Layout, is_plain

log = logging.getLogger("thinwire")

Closure = Callable[[], Any]


class ClosureObjective(Objective):
    def __init__(self, model: nn.Module, parameters: Layout, smoothness: Any) -> None:
        self._model, self.parameters, self._smoothness = model, parameters, smoothness
        self._tensors = list(parameters.tensors.values())
        self.shapes, self.device = parameters.shapes, self._tensors[0].device
        self.dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in self._tensors) else torch.float32
        self._left: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        """The gradients that the last closure left, with their versions."""
        self._has_repeated = False
        self.begin(None)

    def begin(self, closure: Closure | None, sign: Tensor | float = 1.0, weight_decay: Tensor | float = 0.0) -> None:
        """Take a step's closure. Without one, gradients are zero."""
        self._closure, self._sign, self._weight_decay = closure, sign, weight_decay
        self.returned: Any = None
        """What the closure returned for the last gradient that the method asked for."""
        self._returned_at: tuple[Tensor | None, int] = None, 0
        self._generators = [(generator, generator.get_state()) for generator in random.global_generators(self.device)]
        self._buffers = self._copy_buffers()
        self._batch: int | None = None
        self._accumulated = {p: p.grad for p in self._tensors if p.grad is not None and not self._is_left_over(p)}
        others = (p for p in self._model.parameters() if p.requires_grad and p not in self.parameters)
        self._others = {p: p.grad if p.grad is None else p.grad.clone() for p in others}
        """Parameters that another optimizer trains, with their gradients. They must get one call's, not two."""
        self._found_at = self.parameters.flatten(self.dtype) if self._accumulated else None

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        if self._closure is None:
            return x.new_zeros(1, self.size)
        if self._batch not in (None, t) and not self._has_repeated:
            self._has_repeated = True
            log.warning("this method asks for several batches in a step, and gets the closure's one for each")
        if self._batch is not None:  # every call of a step sees the same dropout masks, and the same running statistics
            for generator, state in self._generators:
                generator.set_state(state)
            self._rewind()
        self._batch = t
        self.load(x.view(-1))
        self._call(self._closure)
        self._returned_at = x, x._version
        self.edits = self.parameters.change_from(x.view(-1))
        if all(parameter.grad is None for parameter in self._tensors):
            raise InputError("the closure left no gradient. It must compute the loss and call loss.backward()")
        self._left = {p: (weakref.ref(p.grad), p.grad._version) for p in self._tensors if p.grad is not None}
        slopes = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._tensors]
        return self._sign * self.parameters.flatten(self.dtype, slopes)[None] + self._weight_decay * x

    def loss(self, x: Tensor, t: int) -> Tensor:
        if self._closure is None:
            return x.new_zeros(1)
        if self._returned_at[0] is not x or self._returned_at[1] != x._version:
            self.gradient(x, t)
        if self.returned is None:
            raise InputError("this method needs the loss, so the closure must return it")
        if isinstance(self._sign, Tensor) or self._sign < 0:
            raise InputError("this method needs a loss that is minimised. Remove maximize, and change the loss's sign")
        return (self._weight_decay / 2 * x.square()).sum().view(1) + self.returned

    def load(self, x: Tensor) -> None:
        """Give the model these weights, except where it has been frozen since."""
        for parameter, value in zip(self._tensors, self.parameters.views(x).values(), strict=True):
            if parameter.requires_grad:
                parameter.copy_(value)
        torch.clear_autocast_cache()  # which holds the old weights in their low precision

    def undo(self) -> None:
        """Put back the buffers and the gradients that `begin` found."""
        self._rewind()
        for parameter, gradient in self._accumulated.items():
            parameter.grad = gradient

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        gradient = self.gradient(x, t)
        if rule.order == 1 or self._closure is None:
            return gradient
        kept = self.returned, self._returned_at, self.edits
        buffers, result = self._copy_buffers(), torch.zeros_like(gradient)
        wanted = list(range(self.size)) if only is None else only[0].tolist()
        result[0, wanted] = rule.of_gradient(lambda point: self.gradient(point, t)[0], x.view(-1), gradient[0], wanted)
        self.returned, self._returned_at, self.edits = kept
        self._load_buffers(buffers)
        return result

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self._smoothness is None:
            raise InputError(
                "its step size needs a smoothness matrix, which a closure cannot give. Pass smoothness= to the "
                'Optimizer, or give the method D=, or lr= with preconditioner="identity"'
            )
        values, d = torch.as_tensor(self._smoothness, dtype=torch.float64).cpu(), self.size
        if values.shape not in ((), (d,), (d, d)) or not values.isfinite().all():
            raise InputError(f"smoothness must be a finite number, {d} diagonal entries, or a {d} x {d} matrix")
        values = values if values.dim() else values.expand(d)
        return GivenSmoothness(values[None].numpy(), self.parameters.sizes if layerwise else [d])

    def _call(self, closure: Closure) -> None:
        """Gradients from before the step count, as in PyTorch, unless the closure clears them."""
        for parameter in self._tensors:
            parameter.grad = self._accumulated[parameter].clone() if parameter in self._accumulated else None
        have_moved = self._found_at is not None and not torch.equal(self._found_at, self.parameters.flatten(self.dtype))
        watched = [parameter for parameter in self._accumulated if have_moved and parameter.requires_grad]
        survived: dict[Tensor, bool] = {}

        def look(parameter: Tensor) -> None:
            survived.setdefault(parameter, parameter.grad is not None and bool(parameter.grad.to_dense().any()))

        with ExitStack() as hooks, torch.enable_grad():
            for parameter in watched:  # called just before `backward` adds to what is there
                hooks.enter_context(parameter.register_hook(lambda _, parameter=parameter: look(parameter)))
            self.returned = closure()
        for parameter in watched:
            look(parameter)
        if any(survived.values()):
            raise InputError(
                "gradients were accumulated before step(closure), but this method needs them at other weights too. "
                "Go through all of the step's batches inside the closure, or use choco-sgd, dsgd or thinwire.Gossip"
            )

    def _rewind(self) -> None:
        self._load_buffers(self._buffers)
        for parameter, gradient in self._others.items():
            parameter.grad = gradient if gradient is None else gradient.clone()

    def _is_left_over(self, parameter: Tensor) -> bool:
        reference, version = self._left.get(parameter, (lambda: None, 0))
        gradient = reference()
        return gradient is not None and parameter.grad is gradient and gradient._version == version

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self._model.named_buffers() if is_plain(buffer)}

    def _load_buffers(self, values: dict[str, Tensor]) -> None:
        for name, buffer in list(self._model.named_buffers()):
            if name in values and is_plain(buffer) and buffer.shape == values[name].shape:  # a cache may have grown
                buffer.copy_(values[name])
