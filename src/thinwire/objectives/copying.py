"""Copies of a user's module that behave as the module does, which `copy.deepcopy` alone does not give."""

import copy
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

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
    with torch.no_grad():  # or a scripted module's parameters would be functions of the originals
        twin = copy.deepcopy(module, memo)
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


def _rebound(function: Any, memo: Memo) -> Any:
    """A function that closes over parts of the module, made to close over their copies."""
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = tuple(_rebound_cell(cell, memo) for cell in function.__closure__)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _rebound_cell(cell: CellType, memo: Memo) -> CellType:
    with suppress(KeyError, ValueError):  # not a part of the module, or not assigned yet
        return CellType(memo[id(cell.cell_contents)])
    return cell
