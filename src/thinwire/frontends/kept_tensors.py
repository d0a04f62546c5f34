"""The tensors that an optimizer keeps beside the weights, each paired with the weight that it belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.frontends.wrappers import parameters_of

SAMPLE = 256
"""About so many of a tensor's values stand for it where tensors are compared."""


class Pair(NamedTuple):
    weight: Tensor
    kept: Tensor
    """It has the weight's shape, and shares its memory with what the optimizer keeps."""


def kept_tensors(layers: list[Any]) -> dict[str, list[Pair]]:
    """Return all that has a value for each value of a weight, by a name such as `state.exp_avg` or `slow_weights`.

    Layers often share their state, so a tensor is listed only once. A view of a weight is not listed, and nor is a
    name that suits only the smaller part of its weights, as a counter suits a weight of one value.
    """
    found = defaultdict(list)
    balance = Counter[str]()
    listed = {weight.data_ptr() for weight in parameters_of(layers[0])}
    for layer in layers:
        for name, weight, kept in _candidates(layer):
            if not _fits(kept, weight):
                balance[name] -= weight.numel() if isinstance(kept, Tensor) else 0
            elif kept.data_ptr() not in listed:
                listed.add(kept.data_ptr())
                balance[name] += weight.numel()
                found[name].append(Pair(weight, kept.detach().view(weight.shape)))
    return {name: pairs for name, pairs in found.items() if balance[name] >= 0}


def sample(tensor: Tensor) -> Tensor:
    """Return a copy of some values from all over the tensor, on the CPU. Tensors of one shape give the same places."""
    stride = max(1, tensor.numel() // SAMPLE)
    if tensor.is_contiguous():
        return tensor.detach().view(-1)[::stride].to("cpu", copy=True)
    places = torch.arange(0, tensor.numel(), stride, device=tensor.device)
    return tensor.detach()[torch.unravel_index(places, tensor.shape)].cpu()


def _candidates(layer: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """Yield a name, a weight and what may be kept for it, from the layer's attributes, groups and weights."""
    weights = parameters_of(layer)
    for name, value in vars(layer).items():
        if name != "param_groups":
            yield from _matched(name, value, weights)
    for group in layer.param_groups:
        for key, value in group.items():
            if key != "params" and not isinstance(value, Tensor):  # a lone tensor is a setting, such as lr
                yield from _matched(f"param_groups.{key}", value, group["params"])
    for weight in weights:
        for name, value in vars(weight).items():
            yield f"parameter.{name}", weight, value


def _matched(name: str, value: Any, weights: list[Tensor]) -> Iterator[tuple[str, Tensor, Any]]:
    """Match a dict's entries with the weights by their keys, and anything else by its order."""
    by_id = {id(weight): weight for weight in weights} if isinstance(value, dict) else {}
    keys = {key: id(key) if isinstance(key, Tensor) else key for key in value} if by_id else {}
    owners = {key: by_id[number] for key, number in keys.items() if number in by_id}
    if not owners:
        for weight, kept in _in_order(_tensors_in(value), weights):
            yield name, weight, kept
    for key, weight in owners.items():
        if isinstance(value[key], dict):
            for part, kept in value[key].items():
                yield f"{name}.{part}", weight, kept
        else:
            yield name, weight, value[key]


def _in_order(tensors: list[Tensor], weights: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Give each tensor to the next weight of its size, or if it is flat, to the next few that fill it."""
    if not tensors:
        return
    ours = set(weights)
    tensors = [tensor for tensor in tensors if tensor not in ours]
    if sum(map(torch.numel, tensors)) != sum(map(torch.numel, weights)):
        weights = [weight for weight in weights if weight.requires_grad]
    waiting = list(weights)
    for tensor in tensors:
        if sizes := _sizes_that_fill(tensor, waiting):
            yield from zip(waiting, tensor.detach().split(sizes), strict=False)
            del waiting[: len(sizes)]
            continue
        place = next((i for i, weight in enumerate(waiting) if weight.numel() == tensor.numel()), None)
        if place is not None:
            yield waiting[place], tensor
            del waiting[: place + 1]


def _sizes_that_fill(flat: Tensor, weights: list[Tensor]) -> list[int]:
    """Return the sizes of the first few weights, if they add up to that of a flat tensor."""
    sizes = []
    room = flat.numel() if flat.dim() == 1 else 0
    for weight in weights:
        if room <= 0:
            break
        sizes.append(weight.numel())
        room -= weight.numel()
    return sizes if room == 0 else []


def _tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    """Return the tensors in nested lists and dicts. A module or an optimizer stands for its parameters."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, nn.Module):
        return list(value.parameters())
    if isinstance(value, Optimizer):
        return parameters_of(value)
    if depth and isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return [tensor for member in members for tensor in _tensors_in(member, depth - 1)]
    return []


def _fits(kept: Any, weight: Tensor) -> bool:
    """Whether this is a plain tensor of real numbers that can be viewed in the shape of the weight."""
    if type(kept) not in (Tensor, nn.Parameter) or kept.layout != torch.strided or not kept.is_floating_point():
        return False
    return kept.shape == weight.shape or (kept.shape == (weight.numel(),) and kept.is_contiguous())
