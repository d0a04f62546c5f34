"""Calls around each step of a user's optimizer, however that is driven."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__


class StepHooks:
    """`before()` and `after()` come once a step. `on_gradients()` comes whenever new ones are ready to be used.

    A step that `GradScaler` skips has no gradients, but counts, or sites would not meet for their rounds.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        before: Callable[[], None],
        on_gradients: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._optimizer, self._before, self._on_gradients, self._after = optimizer, before, on_gradients, after
        self._hidden: dict[Tensor, Tensor] = {}
        # With this, GradScaler always calls `step`, and leaves the unscaling and the skipping to it.
        vars(optimizer)["_step_supports_amp_scaling"] = True
        optimizer.register_step_pre_hook(torch.compiler.disable(self._enter))
        optimizer.register_step_post_hook(torch.compiler.disable(self._leave))

    @torch.no_grad()
    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_nested():
            return None
        self._before()
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        if self._unscale():
            self._on_gradients()
        return None

    @torch.no_grad()
    def _leave(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_nested():
            return
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden = {}
        self._after()

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            loss = closure()
            with torch.no_grad():
                self._on_gradients()
            return loss

        return call

    def _unscale(self) -> bool:
        """Do what a GradScaler asks, if there is one. Returns whether the gradients are to be used."""
        asked = vars(self._optimizer)
        if asked.get("found_inf") is None:
            return True
        scale, has_overflowed = asked["grad_scale"], bool(asked["found_inf"])
        asked.update(grad_scale=None, found_inf=None)
        gradients = {p: p.grad for group in self._optimizer.param_groups for p in group["params"] if p.grad is not None}
        if has_overflowed:  # an optimizer passes over parameters that have no gradient
            self._hidden = gradients
            for parameter in gradients:
                parameter.grad = None
        elif scale is not None:
            factor = float(scale.double().reciprocal().float())
            for gradient in gradients.values():
                gradient.mul_(factor)
        return not has_overflowed

    def _is_nested(self) -> bool:
        """PyTorch runs the hooks again when a subclass calls its parent's `step`."""
        steps = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _HOOKED_STEP]
        return sum(frame.f_locals["self"] is self._optimizer for frame in steps) > 1
