"""Copies of a user's module that behave as the module does, which `copy.deepcopy` alone does not give."""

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
    memo = {} if memo is None else memo
    for part in module.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if is_lazy(value):
                memo[id(value)] = UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:  # such as the weight that pruning derives
                memo[id(value)] = value.detach().clone()
    try:
        with torch.no_grad():  # or a scripted module's parameters would be functions of the originals
            twin = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model holds something that cannot be copied. Remove it first: {error}") from error
    for theirs, ours in zip(module.parameters(), twin.parameters(), strict=True):
        ours.requires_grad = theirs.requires_grad
        for hook in (theirs._backward_hooks or {}).values():
            ours.register_hook(_rebound(hook, memo))
        for hook in (theirs._post_accumulate_grad_hooks or {}).values():
            ours.register_post_accumulate_grad_hook(_rebound(hook, memo))
    for part in twin.modules():
        for functions in (vars(part), *_hook_tables(part)):
            functions.update({key: _rebound(f, memo) for key, f in functions.items() if isinstance(f, FunctionType)})
    return twin


def copy_measure(measure: Any, memo: Memo) -> Any:
    """A loss or a metric, for the module that was copied with `memo`."""
    return copy.deepcopy(measure, memo) if isinstance(measure, nn.Module) else _rebound(measure, memo)


def has_hooks(module: nn.Module) -> bool:
    on_parameters = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters())
    return on_parameters or any(table for part in module.modules() for table in _hook_tables(part))


@torch.no_grad()
def ready_for_use(module: nn.Module) -> nn.Module:
    """In eval mode, with the weights that are derived from others brought up to date."""
    for part in module.eval().modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                hook(part, ())
    return module


def _hook_tables(part: nn.Module) -> tuple[dict[Any, Any], ...]:
    return part._forward_pre_hooks, part._forward_hooks, part._backward_pre_hooks, part._backward_hooks


def _rebound(value: Any, memo: Memo) -> Any:
    """A function that refers to parts of the module, made to refer to their copies."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, memo[id(value.__self__)]) if id(value.__self__) in memo else value
    if isinstance(value, partial):
        keywords = {key: _rebound(argument, memo) for key, argument in value.keywords.items()}
        return partial(_rebound(value.func, memo), *(_rebound(argument, memo) for argument in value.args), **keywords)
    if isinstance(value, FunctionType):
        memo[id(value)] = value  # it may refer to itself
        memo[id(value)] = _rebound_function(value, memo)
    return memo.get(id(value), value)


def _rebound_function(function: FunctionType, memo: Memo) -> FunctionType:
    scope, closure = function.__globals__, function.__closure__ or ()
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    names = {name: memo[id(value)] for name, value in named.items() if memo.get(id(value), value) is not value}
    cells = tuple(_rebound_cell(cell, memo) for cell in closure)
    if not names and all(map(operator.is_, cells, closure)):
        return function
    twin = FunctionType(function.__code__, scope | names if names else scope, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _rebound_cell(cell: CellType, memo: Memo) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # not assigned yet
        return cell
    return cell if (twin := _rebound(value, memo)) is value else CellType(twin)
