"""Optimizers that wrap others, as those of Opacus, Accelerate and Lightning do, and Lookahead and SAM.

Each wrapper has its own name for the optimizer inside it, so that one is known by the parameters that it trains.
"""

import traceback
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Return the parameters of all groups, in their order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimized_by(optimizer: Any) -> set[Tensor]:
    """Return the parameters in its groups that are not frozen."""
    return {parameter for parameter in parameters_of(optimizer) if parameter.requires_grad}


def has_groups(thing: Any) -> bool:
    """Whether this has parameter groups. Some wrappers do, and are no subclass of `Optimizer`."""
    return isinstance(getattr(thing, "param_groups", None), list)


def layers_of(optimizer: Any) -> list[Any]:
    """Return the optimizer, and all those inside it that train some of its parameters. The outer ones come first."""
    layers = [optimizer]
    for layer in layers:  # which grows on the way
        for inner in _held_by(layer):
            is_new = all(inner is not known for known in layers)
            if is_new and set(parameters_of(inner)) <= set(parameters_of(optimizer)):
                layers.append(inner)
    return layers


def innermost(optimizer: Any) -> Any:
    """Return the deepest layer that trains all of the parameters. Hooks on the layers around it may never run."""
    for layer in reversed(layers_of(optimizer)[1:]):
        if set(parameters_of(layer)) == set(parameters_of(optimizer)):
            return layer
    return optimizer


def wrappers_now_stepping(optimizer: Optimizer) -> list[Any]:
    """Return the wrappers whose methods have led to this call. An optimizer does not know what wraps it."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_varnames[:1] == ("self",)]
    callers = [frame.f_locals.get("self") for frame in frames]
    holders = [caller for caller in callers if _held_by(caller) and has_groups(caller)]
    return [holder for holder in holders if any(layer is optimizer for layer in layers_of(holder))]


def _held_by(holder: Any) -> list[Optimizer]:
    """Return the optimizers among an object's attributes, and in its lists."""
    held: list[Optimizer] = []
    for value in getattr(holder, "__dict__", {}).values():
        members = value if isinstance(value, list | tuple) else [value]
        held += [member for member in members if isinstance(member, Optimizer)]
    return held
