"""The objective of a user's own training loop: one agent, whose gradients come from a closure."""

import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
    """Gets a gradient by loading the point into the user's own model, calling the closure, and reading `.grad`.

    A method may ask for several gradients in a step, but to the user's loop it must look like one call. So `begin`
    notes the random generators, the buffers and the gradients, and every further call starts from those again.

    Args:
        parameters: those of the model's parameters that the method trains.
        smoothness: the user's smoothness matrix, as a number, a diagonal or a matrix, or None.
    """

    def __init__(self, model: nn.Module, parameters: Layout, smoothness: Any) -> None:
        self._model = model
        self.parameters = parameters
        self._smoothness = smoothness
        self._trained = list(parameters.tensors.values())
        self.shapes = parameters.shapes
        self.device = self._trained[0].device
        is_double = any(parameter.dtype == torch.float64 for parameter in self._trained)
        self.dtype = torch.float64 if is_double else torch.float32
        self._left_over: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        """The gradient that the last closure left in each parameter, and its version."""
        self._has_warned_of_batches = False
        self.begin(None)

    def begin(self, closure: Closure | None, sign: Tensor | float = 1.0, weight_decay: Tensor | float = 0.0) -> None:
        """Start a step with this closure. Without one, gradients are zero.

        Args:
            sign: -1 where the loss is maximised. Like `weight_decay`, it may have a value for each coordinate.
        """
        self._closure = closure
        self._sign = sign
        self._weight_decay = weight_decay
        self.returned: Any = None
        """What the closure returned for the last gradient that the method asked for."""
        self._returned_at: tuple[Tensor | None, int] = (None, 0)
        """The point of that gradient, and its version."""
        self._last_t: int | None = None
        """The `t` of this step's last call, or None before the first."""

        generators = random.global_generators(self.device)
        self._generator_states = [(generator, generator.get_state()) for generator in generators]
        self._buffers = self._copy_buffers()
        self._accumulated = {p: p.grad for p in self._trained if p.grad is not None and not self._is_left_over(p)}
        """The gradients that the user's loop computed before the step."""
        self._accumulated_at = self.parameters.flatten(self.dtype) if self._accumulated else None
        others = [p for p in self._model.parameters() if p.requires_grad and p not in self.parameters]
        self._other_gradients = {p: _clone(p.grad) for p in others}
        """The gradients of the parameters that another optimizer trains. They must get one call's, not two."""

    def load(self, x: Tensor) -> None:
        """Give the model these weights, except in parameters that have been frozen since the start."""
        for parameter, value in zip(self._trained, self.parameters.views(x).values(), strict=True):
            if parameter.requires_grad:
                parameter.copy_(value)
        torch.clear_autocast_cache()  # which holds the old weights in their low precision

    def undo(self) -> None:
        """Put back the buffers and the gradients that `begin` found."""
        self._restore_buffers_and_others()
        for parameter, gradient in self._accumulated.items():
            parameter.grad = gradient

    def gradient(self, x: Tensor, t: int, batch_size: BatchSize | None = None) -> Tensor:
        if self._closure is None:
            return x.new_zeros(1, self.size)
        if self._last_t is not None:
            self._rewind(t)
        self._last_t = t
        self.load(x.view(-1))
        self._call(self._closure)
        self._returned_at = (x, x._version)
        self.edits = self.parameters.change_from(x.view(-1))
        if all(p.grad is None for p in self._trained):
            raise InputError("the closure left no gradient. It must compute the loss and call loss.backward()")
        self._left_over = {p: (weakref.ref(p.grad), p.grad._version) for p in self._trained if p.grad is not None}
        layers = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._trained]
        return self._sign * self.parameters.flatten(self.dtype, layers)[None] + self._weight_decay * x

    def loss(self, x: Tensor, t: int) -> Tensor:
        if self._closure is None:
            return x.new_zeros(1)
        last_point, version = self._returned_at
        if last_point is not x or version != x._version:
            self.gradient(x, t)
        if self.returned is None:
            raise InputError("this method needs the loss, so the closure must return it")
        if isinstance(self._sign, Tensor) or self._sign < 0:
            raise InputError("this method needs a loss that is minimised. Remove maximize, and change the loss's sign")
        return (self._weight_decay / 2 * x.square()).sum().view(1) + self.returned

    def fractional_gradient(self, x: Tensor, t: int, rule: Caputo, only: np.ndarray | None = None) -> Tensor:
        gradient = self.gradient(x, t)
        if rule.order == 1 or self._closure is None:
            return gradient

        # What the call at `x` left must outlast the calls at the moved points.
        returned = self.returned
        returned_at = self._returned_at
        edits = self.edits
        buffers = self._copy_buffers()

        wanted = list(range(self.size)) if only is None else only[0].tolist()
        result = torch.zeros_like(gradient)
        result[0, wanted] = rule.of_gradient(lambda point: self.gradient(point, t)[0], x.view(-1), gradient[0], wanted)

        self.returned = returned
        self._returned_at = returned_at
        self.edits = edits
        self._load_buffers(buffers)
        return result

    def smoothness(self, x: Tensor, layerwise: bool) -> Smoothness:
        if self._smoothness is None:
            raise InputError(
                "its step size needs a smoothness matrix, which a closure cannot give. Pass smoothness= to the "
                'Optimizer, or give the method D=, or lr= with preconditioner="identity"'
            )
        d = self.size
        values = torch.as_tensor(self._smoothness, dtype=torch.float64).cpu()
        if values.shape not in ((), (d,), (d, d)) or not values.isfinite().all():
            raise InputError(f"smoothness must be a finite number, {d} diagonal entries, or a {d} x {d} matrix")
        if values.dim() == 0:
            values = values.expand(d)
        return GivenSmoothness(values[None].numpy(), self.parameters.sizes if layerwise else [d])

    def _call(self, closure: Closure) -> None:
        """Call the closure. Gradients from before the step count, as in PyTorch, unless the closure clears them.

        They belong to the weights that `begin` found, so at any other weights the closure has to clear them.
        """
        for parameter in self._trained:
            parameter.grad = _clone(self._accumulated.get(parameter))
        stale = [p for p in self._accumulated if p.requires_grad] if self._have_weights_moved() else []
        was_kept: dict[Tensor, bool] = {}

        def look_once(parameter: Tensor, _new_gradient: Tensor | None = None) -> None:
            was_kept.setdefault(parameter, parameter.grad is not None and bool(parameter.grad.to_dense().any()))

        with ExitStack() as hooks, torch.enable_grad():
            for parameter in stale:  # the hook runs just before `backward` adds to what is there
                hooks.enter_context(parameter.register_hook(partial(look_once, parameter)))
            self.returned = closure()
        for parameter in stale:  # for those that `backward` did not reach
            look_once(parameter)
        if any(was_kept.values()):
            raise InputError(
                "gradients were accumulated before step(closure), but this method needs them at other weights too. "
                "Go through all of the step's batches inside the closure, or use choco-sgd, dsgd or thinwire.Gossip"
            )

    def _have_weights_moved(self) -> bool:
        """Whether gradients were accumulated at other weights than the model has now."""
        if self._accumulated_at is None:
            return False
        return not torch.equal(self._accumulated_at, self.parameters.flatten(self.dtype))

    def _rewind(self, t: int) -> None:
        """Prepare a further call in a step, which must see the first call's dropout masks and running statistics."""
        if t != self._last_t and not self._has_warned_of_batches:
            self._has_warned_of_batches = True
            log.warning("this method asks for several batches in a step, and gets the closure's one for each")
        for generator, state in self._generator_states:
            generator.set_state(state)
        self._restore_buffers_and_others()

    def _restore_buffers_and_others(self) -> None:
        self._load_buffers(self._buffers)
        for parameter, gradient in self._other_gradients.items():
            parameter.grad = _clone(gradient)

    def _is_left_over(self, parameter: Tensor) -> bool:
        """Whether this parameter's gradient is still the one that the last closure left, unchanged."""
        if parameter not in self._left_over:
            return False
        reference, version = self._left_over[parameter]
        gradient = reference()
        return gradient is not None and parameter.grad is gradient and gradient._version == version

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self._model.named_buffers() if is_plain(buffer)}

    def _load_buffers(self, values: dict[str, Tensor]) -> None:
        for name, buffer in list(self._model.named_buffers()):
            if name in values and is_plain(buffer) and buffer.shape == values[name].shape:  # a cache may have grown
                buffer.copy_(values[name])


def _clone(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone()
