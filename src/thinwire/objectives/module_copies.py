"""Copies of a user's module that behave as the module does.

`copy.deepcopy` alone does not give that. It fails on lazy and derived tensors, and drops the hooks on parameters. It
also leaves functions as they are, so a hook or a loss that refers to the module would go on reading the original.
Here such functions are *rebound*: rebuilt to refer to the copy.
"""

import copy
import operator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thinwire.errors import InputError

Memo = dict[int, Any]
"""`copy.deepcopy`'s table, from an object's `id` to its copy."""


def copy_module(module: nn.Module, memo: Memo | None = None) -> nn.Module:
    """Return a deep copy whose hooks and functions refer to the copy. Pass `memo` on to `copy_loss_or_metric`."""
    if memo is None:
        memo = {}
    _copy_special_tensors(module, memo)
    try:
        with torch.no_grad():  # or a scripted module's parameters would be functions of the originals
            copied = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model holds something that cannot be copied. Remove it first: {error}") from error

    for original, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
        for hook in (original._backward_hooks or {}).values():
            parameter.register_hook(_rebind(hook, memo))
        for hook in (original._post_accumulate_grad_hooks or {}).values():
            parameter.register_post_accumulate_grad_hook(_rebind(hook, memo))
    for part in copied.modules():
        for table in (vars(part), *_hook_tables(part)):
            functions = {key: value for key, value in table.items() if isinstance(value, FunctionType)}
            table.update({key: _rebind(function, memo) for key, function in functions.items()})
    return copied


def copy_loss_or_metric(measure: Any, memo: Memo) -> Any:
    """Return a loss or a metric that refers to the module that was copied with `memo`, and not to the original."""
    if isinstance(measure, nn.Module):
        return copy.deepcopy(measure, memo)
    return _rebind(measure, memo)


def has_hooks(module: nn.Module) -> bool:
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in module.parameters()):
        return True
    return any(any(_hook_tables(part)) for part in module.modules())


@torch.no_grad()
def ready_for_use(module: nn.Module) -> nn.Module:
    """Put a module in eval mode, update the weights that it derives from others, and return it."""
    module.eval()
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                hook(part, ())
    return module


def _copy_special_tensors(module: nn.Module, memo: Memo) -> None:
    """Enter in `memo` a copy of each tensor that `deepcopy` would refuse."""
    for part in module.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if is_lazy(value):
                memo[id(value)] = UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:  # such as the weight that pruning derives
                memo[id(value)] = value.detach().clone()


def _hook_tables(part: nn.Module) -> tuple[dict[Any, Any], ...]:
    return part._forward_pre_hooks, part._forward_hooks, part._backward_pre_hooks, part._backward_hooks


def _rebind(value: Any, memo: Memo) -> Any:
    """Return the copy of `value`, or a function like it that refers to the copies, or else `value` itself."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if isinstance(value, partial):
        keywords = {key: _rebind(argument, memo) for key, argument in value.keywords.items()}
        function = _rebind(value.func, memo)
        arguments = [_rebind(argument, memo) for argument in value.args]
        return partial(function, *arguments, **keywords)
    if isinstance(value, FunctionType):
        memo[id(value)] = value  # ends the recursion if the function refers to itself
        memo[id(value)] = _rebind_function(value, memo)
        return memo[id(value)]
    return value


def _rebind_function(function: FunctionType, memo: Memo) -> FunctionType:
    """Rebind the globals that a function names, and the variables that it closes over."""
    scope = function.__globals__
    used_globals = {name: scope[name] for name in function.__code__.co_names if name in scope}
    new_globals = {}
    for name, value in used_globals.items():
        if memo.get(id(value), value) is not value:
            new_globals[name] = memo[id(value)]
    old_cells = function.__closure__ or ()
    cells = tuple(_rebind_cell(cell, memo) for cell in old_cells)
    if not new_globals and all(map(operator.is_, cells, old_cells)):
        return function

    if new_globals:
        scope = scope | new_globals
    rebound = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _rebind_cell(cell: CellType, memo: Memo) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return cell
    rebound = _rebind(value, memo)
    return cell if rebound is value else CellType(rebound)
