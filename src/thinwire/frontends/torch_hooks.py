"""Hooks into PyTorch's optimizers and its `GradScaler`. Each hook comes off again when what needs it is gone."""

import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.frontends.wrappers import innermost, parameters_of

HOOKED_STEP = Optimizer.profile_hook_step(print).__code__
"""The code that PyTorch wraps around an optimizer's `step`, and that runs its hooks."""

CHECKPOINT_MODULE = "torch.distributed.checkpoint.state_dict"

# Attributes that we put on a user's optimizer.
OUR_HOOKS = "_thinwire_hooks"
SCALER_REFUSAL = "_thinwire_refuses_scalers"


class StepHooks:
    """Calls `before()` and `after()` once a step, and `on_gradients()` whenever new ones are ready to be used.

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
        self._optimizer = optimizer
        self._before = before
        self._on_gradients = on_gradients
        self._after = after
        self._steps = 0
        self._is_stepping = False
        self._has_nested = False
        self._is_made_up = False
        if older := vars(optimizer).get(OUR_HOOKS):
            older.remove()
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._enter)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._leave)),
        ]
        vars(optimizer)[OUR_HOOKS] = self
        _scaler_steps.keep_on_for(optimizer)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        del vars(self._optimizer)[OUR_HOOKS]

    def at_least_once(self, step: Callable[[], Any]) -> Any:
        """Call what may or may not step the optimizer, and count it as a step either way."""
        steps_before = self._steps
        result = step()
        if self._steps == steps_before:
            with torch.no_grad():
                self._before()
                self._after()
        return result

    @torch.no_grad()
    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._is_made_up = _is_made_up_step(optimizer)
        if self._is_made_up:
            return None
        # If a step is still open, this one is nested in it, or else that one ended with an error.
        self._has_nested = self._is_stepping and self._is_nested()
        if self._has_nested:
            return None
        self._is_stepping = True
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
        if self._is_made_up or (self._has_nested and self._is_nested()):
            return
        self._is_stepping = False
        self._after()

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            loss = closure()
            with torch.no_grad():
                self._on_gradients()
            return loss

        return call

    def _unscale(self) -> None:
        """Do a fused optimizer's unscaling for it, so that `on_gradients` sees the true gradients."""
        scale = getattr(self._optimizer, "grad_scale", None)
        if scale is None:
            return
        vars(self._optimizer)["grad_scale"] = None
        factor = float(scale)
        for parameter in parameters_of(self._optimizer):
            if parameter.grad is not None:
                parameter.grad /= factor

    def _is_nested(self) -> bool:
        """Whether a subclass has called its parent's `step`, for which PyTorch runs the hooks again."""
        steps = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is HOOKED_STEP]
        return sum(frame.f_locals["self"] is self._optimizer for frame in steps) > 1


def _is_made_up_step(optimizer: Optimizer) -> bool:
    """Whether this is the step with which `torch.distributed.checkpoint` makes an optimizer create its state.

    It takes one with a rate of zero whenever it saves or loads an optimizer that has none, and that is no training.
    """
    rate = optimizer.param_groups[0].get("lr", 0)
    if optimizer.state or rate != 0:  # so the stack is hardly ever looked at
        return False
    return any(frame.f_globals.get("__name__") == CHECKPOINT_MODULE for frame, _ in traceback.walk_stack(None))


def require_hookable(optimizer: Any) -> None:
    """Refuse an optimizer whose steps would run no hooks. PyTorch prepares for them in `Optimizer.__init__`."""
    if not isinstance(optimizer, Optimizer) or "_optimizer_step_pre_hooks" not in vars(optimizer):
        raise InputError(
            f"Gossip cannot see the steps of {type(optimizer).__name__}, which neither calls Optimizer.__init__ nor "
            "holds one optimizer for all of its parameters. If it wraps several, give each of them its own Gossip"
        )


def refuse_scalers(optimizer: Optimizer, message: str) -> None:
    """Let `GradScaler.step` raise an `InputError` for this optimizer, before it can skip a step."""
    vars(optimizer)[SCALER_REFUSAL] = message
    _scaler_steps.keep_on_for(optimizer)


@contextmanager
def scalers_in_use() -> Iterator[list[GradScaler]]:
    """Yield a list that gains each enabled scaler that scales a loss in this block. No optimizer is told of those."""
    scalers = []

    def note(scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            scalers.append(scaler)
        return scale(scaler, outputs)

    patch = ScalerPatch("scale", note)
    patch.put_on()
    try:
        yield scalers
    finally:
        patch.take_off()


class ScalerPatch:
    """Wraps one of `GradScaler`'s methods for as long as anyone needs that. PyTorch offers no hooks there.

    `around` is called with the method itself, and then with its arguments.
    """

    def __init__(self, name: str, around: Callable[..., Any]) -> None:
        self._name = name
        self._around = around
        self._users = 0
        self._wrapper: Any = None

    def keep_on_for(self, optimizer: Optimizer) -> None:
        """Put the patch on until this optimizer has been collected."""
        self.put_on()
        weakref.finalize(optimizer, self.take_off)

    def put_on(self) -> None:
        self._users += 1
        if self._wrapper:
            return
        method = getattr(GradScaler, self._name)

        @wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._around(method, *args, **kwargs)

        self._wrapper = wrapper
        setattr(GradScaler, self._name, wrapper)

    def take_off(self) -> None:
        self._users -= 1
        is_outermost = getattr(GradScaler, self._name) is self._wrapper  # else another library has wrapped it since
        if not self._users and is_outermost:
            setattr(GradScaler, self._name, self._wrapper.__wrapped__)
            self._wrapper = None


def _step_with_scaler(step: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `GradScaler.step`, which tells nobody that it has skipped a step. Other optimizers see no change."""
    marks = vars(innermost(optimizer))
    if SCALER_REFUSAL in marks and scaler.is_enabled():
        raise InputError(marks[SCALER_REFUSAL])
    if hooks := marks.get(OUR_HOOKS):
        return hooks.at_least_once(lambda: step(scaler, optimizer, *args, **kwargs))
    return step(scaler, optimizer, *args, **kwargs)


_scaler_steps = ScalerPatch("step", _step_with_scaler)
