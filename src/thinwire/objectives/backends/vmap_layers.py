"""Replacements for common layers under `torch.vmap`, where its own rules are wrong or slow.

Each class here is a `TorchFunctionMode`: inside its `with` block it sees every PyTorch call, and may swap it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from thinwire.objectives.backends.base import UnsupportedModelError

LONGEST_SEQUENCE = 64


class SafeLayers(TorchFunctionMode):
    """Corrects or refuses the calls that go wrong on some rows only, which a probe could miss."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOGRAD_ACCESS:
            raise UnsupportedModelError("it looks at autograd, or goes around it")
        return _SAFER.get(function, function)(*args, **(kwargs or {}))


class BatchedLayers(SafeLayers):
    """Also swaps layers for forms that are quicker when many agents run at once."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_function__(_FASTER.get(function, function), types, args, kwargs)


# Safer layers


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Look up an embedding, and keep the gradient from its padding row.

    `vmap` stacks the agents' tables into one, in which `padding_idx` would be a row of the first table only.
    """
    _refuse_embedding_options(options)
    output = F.embedding(input, weight)
    if padding_idx is None:
        return output
    is_padding = input == padding_idx % len(weight)
    return torch.where(is_padding[..., None], output.detach(), output)


def _embedding_bag(*args: Any, **options: Any) -> Tensor:
    _refuse_embedding_options(options)
    return F.embedding_bag(*args, **options)


def _refuse_embedding_options(options: dict[str, Any]) -> None:
    for key in ("max_norm", "scale_grad_by_freq"):
        if options.get(key):
            raise UnsupportedModelError(f"an embedding has {key}")


# Faster layers


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply with the weight on the left. Its gradient then comes out row by row, and needs no transposing copy."""
    if input.dim() != 2 or weight.dim() != 2:
        return F.linear(input, weight, bias)
    output = (weight @ input.T).T.contiguous()
    return output if bias is None else output + bias


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """On the CPU, run all agents' convolutions as one grouped convolution."""
    if input.dim() != 4 or not input.is_cpu:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    window_is_image = input.shape[1:] == weight.shape[1:] and padding in (0, (0, 0)) and dilation in (1, (1, 1))
    if window_is_image:
        return _linear(input.flatten(1), weight.flatten(1), bias)[..., None, None]

    def convolve(images: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        agents = len(weights) // len(weight)
        return F.conv2d(images, weights, biases, stride, padding, dilation, groups * agents)

    return _AgentsAsChannels.apply(convolve, input, weight, bias)


def _max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() != 4 or not input.is_cpu or kwargs.get("return_indices"):
        return F.max_pool2d(input, *args, **kwargs)
    return _AgentsAsChannels.apply(lambda images: F.max_pool2d(images, *args, **kwargs), input)


def _attention(layer: Callable[..., Any], axis: int, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run attention in its plain form, as `vmap` has no rule for the fused kernel.

    The plain form holds all scores, so it suits only short sequences. `axis` is that of the positions.
    """
    if max(query.shape[axis], key.shape[axis]) > LONGEST_SEQUENCE:
        raise UnsupportedModelError(f"it attends over more than {LONGEST_SEQUENCE} positions")
    with sdpa_kernel(SDPBackend.MATH):
        return layer(query, key, *args, **kwargs)


class _AgentsAsChannels(torch.autograd.Function):
    """Runs an image layer with the agents side by side in the channels, and the channels last in memory.

    `vmap`'s own rules put the channels first, where the CPU's grouped convolution and pooling are several times slower.
    Autograd sits outside `vmap` and records the plain calls made here, so no `backward` is needed.
    """

    @staticmethod
    def forward(layer: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
        return layer(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, axes: Any, layer: Callable[..., Tensor], images: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor, int]:
        """Return the output, and the axis on which it has the agents. `axes` has that axis for each argument."""
        agents = info.batch_size
        _, image_axis, *weight_axes = axes

        def agents_first(tensor: Tensor, axis: int | None) -> Tensor:
            return tensor.expand(agents, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

        # From [agent, row, channel, y, x] to [row, y, x, agent and channel], and then back to a layer's order of axes.
        channels_last = agents_first(images, image_axis).permute(1, 3, 4, 0, 2).flatten(3).contiguous()
        merged_images = channels_last.permute(0, 3, 1, 2)
        merged_weights = [
            None if weight is None else agents_first(weight, axis).flatten(0, 1)
            for weight, axis in zip(weights, weight_axes, strict=True)
        ]
        output = layer(merged_images, *merged_weights)
        return output.unflatten(1, (agents, -1)), 1


_AUTOGRAD_ACCESS = {
    Tensor.register_hook,
    Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
    Tensor.data.__get__,  # type: ignore[attr-defined]
    Tensor.data.__set__,  # type: ignore[attr-defined]
}
_SAFER: dict[Any, Callable[..., Tensor]] = {F.embedding: _embedding, F.embedding_bag: _embedding_bag}
_FASTER: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.conv2d: _conv2d,
    F.max_pool2d: _max_pool2d,
    F.multi_head_attention_forward: partial(_attention, F.multi_head_attention_forward, 0),
    F.scaled_dot_product_attention: partial(_attention, F.scaled_dot_product_attention, -2),
}
