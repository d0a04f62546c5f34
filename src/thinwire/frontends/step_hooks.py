"""Calls around each step of a user's optimizer, however that is driven."""

import traceback
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.frontends.wrappers import innermost

_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__
_OURS = "_thinwire_hooks"
_REFUSAL = "_thinwire_refuses_scalers"


class StepHooks:
    """`before()` and `after()` come once a step. `on_gradients()` comes whenever new ones are ready to be used.

    A step that `GradScaler` skips has no gradients, but counts, or sites would not meet for their rounds. An optimizer
    has one set of these hooks: the newest.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        before: Callable[[], None],
        on_gradients: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._optimizer, self._before, self._on_gradients, self._after = optimizer, before, on_gradients, after
        self._steps = 0
        for handle in vars(optimizer)[_OURS]._handles if _OURS in vars(optimizer) else ():
            handle.remove()
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
        ]
        vars(optimizer)[_OURS] = self
        _listen_to_scalers()

    def at_least_once(self, step: Callable[[], Any]) -> Any:
        """Call what may or may not step the optimizer, and count it as a step either way."""
        steps, result = self._steps, step()
        if self._steps == steps:
            with torch.no_grad():
                self._before()
                self._after()
        return result

    @torch.no_grad()
    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_nested():
            return None
        self._steps += 1
        self._before()
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        # A scaler leaves it to a fused optimizer to skip the step, and to unscale.
        if not getattr(optimizer, "found_inf", False):
            self._unscale()
            self._on_gradients()
        return None

    @torch.no_grad()
    def _leave(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_nested():
            self._after()

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            loss = closure()
            with torch.no_grad():
                self._on_gradients()
            return loss

        return call

    def _unscale(self) -> None:
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            vars(self._optimizer)["grad_scale"], scale = None, float(scale)
            for parameter in (p for group in self._optimizer.param_groups for p in group["params"]):
                if parameter.grad is not None:
                    parameter.grad /= scale

    def _is_nested(self) -> bool:
        """PyTorch runs the hooks again when a subclass calls its parent's `step`."""
        steps = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _HOOKED_STEP]
        return sum(frame.f_locals["self"] is self._optimizer for frame in steps) > 1


def require_hookable(optimizer: Any) -> None:
    """Refuse an optimizer whose steps would run no hooks. PyTorch prepares for them in `Optimizer.__init__`."""
    if not isinstance(optimizer, Optimizer) or "_optimizer_step_pre_hooks" not in vars(optimizer):
        raise InputError(
            f"Gossip cannot see the steps of {type(optimizer).__name__}, which neither calls Optimizer.__init__ nor "
            "holds one optimizer for all of its parameters. If it wraps several, give each of them its own Gossip"
        )


def refuse_scalers(optimizer: Optimizer, message: str) -> None:
    """Let `GradScaler.step` raise an `InputError` for this optimizer, before it can skip a step."""
    vars(optimizer)[_REFUSAL] = message
    _listen_to_scalers()


@cache
def _listen_to_scalers() -> None:
    """A scaler tells nobody that it has skipped a step. For optimizers without our hooks this changes nothing."""
    step = GradScaler.step

    @wraps(step)
    def stepping(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        marks = vars(innermost(optimizer))
        if _REFUSAL in marks and scaler.is_enabled():
            raise InputError(marks[_REFUSAL])
        if hooks := marks.get(_OURS):
            return hooks.at_least_once(lambda: step(scaler, optimizer, *args, **kwargs))
        return step(scaler, optimizer, *args, **kwargs)

    GradScaler.step = stepping  # type: ignore[method-assign, assignment]
