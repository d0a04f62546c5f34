"""The objective of a user's own training loop: one agent, whose gradients come from a closure."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.objectives.flat import Layout
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.objective import BatchSize, Objective
from thinwire.objectives.smoothness import GivenSmoothness, Smoothness


class ClosureObjective(Objective):
    def __init__(self, parameters: Layout, buffers: Callable[[], Layout], smoothness: Any) -> None:
        self.parameters, self._buffers, self._smoothness = parameters, buffers, smoothness
        tensors = parameters.tensors.values()
        self.shapes, self.device = parameters.shapes, next(iter(tensors)).device
        self.dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
        self.begin(None, 0.0)

    def begin(self, closure: Callable[[], Any] | None, weight_decay: Tensor | float) -> None:
        """Take a step's closure. Without one, gradients are zero."""
        self._closure, self._weight_decay, self.loss = closure, weight_decay, None
        self._generators = [(generator, generator.get_state()) for generator in random.global_generators(self.device)]
        self._statistics, self._called = self._buffers().flatten(torch.float64), False

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        if self._closure is None:
            return x.new_zeros(1, self.size)
        if self._called:  # every call of a step sees the same dropout masks, and the same running statistics
            for generator, state in self._generators:
                generator.set_state(state)
            self.restore_buffers()
        self._called, tensors = True, self.parameters.tensors.values()
        self.parameters.load(x.view(-1))
        for parameter in tensors:
            parameter.grad = None
        with torch.enable_grad():
            self.loss = self._closure()
        if all(parameter.grad is None for parameter in tensors):
            raise InputError("the closure left no gradient. It must compute the loss and call loss.backward()")
        slopes = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in tensors]
        return self.parameters.flatten(self.dtype, slopes)[None] + self._weight_decay * x

    def restore_buffers(self) -> None:
        self._buffers().load(self._statistics)

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        gradient = self.gradient(x, t)
        if rule.order == 1 or self._closure is None:
            return gradient
        loss, statistics, result = self.loss, self._buffers().flatten(torch.float64), torch.zeros_like(gradient)
        for j in range(self.size) if only is None else only[0]:
            for node, weight in zip(*rule.quadrature, strict=True):
                moved = x.view(-1).clone()
                moved[j] += node * rule.mu * gradient[0, j]
                result[0, j] += weight * self.gradient(moved, t)[0, j]
        self.loss = loss
        self._buffers().load(statistics)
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
