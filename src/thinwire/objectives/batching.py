"""Forms of common layers for when `vmap` runs many models at once: right where its own are wrong, and faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

LONGEST_SEQUENCE = 64


class NotBatchableError(RuntimeError):
    pass


class SafeLayers(TorchFunctionMode):
    """Covers what a probe could miss, as it shows on some rows only."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _AUTOGRAD:
            raise NotBatchableError("it looks at autograd, or goes around it")
        return _SAFER.get(function, function)(*args, **(kwargs or {}))


class BatchedLayers(SafeLayers):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_function__(_FASTER.get(function, function), types, args, kwargs)


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`vmap` stacks the agents' tables into one, where `padding_idx` is a row of the first only."""
    _refuse_options(options)
    output = F.embedding(input, weight)
    if padding_idx is None:
        return output
    return torch.where((input == padding_idx % len(weight))[..., None], output.detach(), output)


def _embedding_bag(*args: Any, **options: Any) -> Tensor:
    _refuse_options(options)
    return F.embedding_bag(*args, **options)


def _refuse_options(options: dict[str, Any]) -> None:
    for key in ("max_norm", "scale_grad_by_freq"):
        if options.get(key):
            raise NotBatchableError(f"an embedding has {key}")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With the weight on the left its gradient comes out row by row, and needs no transposing copy."""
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
    if input.dim() != 4 or not input.is_cpu:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if input.shape[1:] == weight.shape[1:] and padding in (0, (0, 0)) and dilation in (1, (1, 1)):
        return _linear(input.flatten(1), weight.flatten(1), bias)[..., None, None]

    def convolve(images: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        return F.conv2d(images, weights, biases, stride, padding, dilation, groups * len(weights) // len(weight))

    return _AsChannels.apply(convolve, input, weight, bias)


def _max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() != 4 or not input.is_cpu or kwargs.get("return_indices"):
        return F.max_pool2d(input, *args, **kwargs)
    return _AsChannels.apply(lambda images: F.max_pool2d(images, *args, **kwargs), input)


def _attention(layer: Callable[..., Any], axis: int, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`vmap` lacks a rule for the fused kernel. The plain form holds all scores, so it suits short sequences."""
    if max(query.shape[axis], key.shape[axis]) > LONGEST_SEQUENCE:
        raise NotBatchableError(f"it attends over more than {LONGEST_SEQUENCE} positions")
    with sdpa_kernel(SDPBackend.MATH):
        return layer(query, key, *args, **kwargs)


class _AsChannels(torch.autograd.Function):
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
    def vmap(info: Any, axes: Any, layer: Callable[..., Tensor], *tensors: Tensor | None) -> tuple[Tensor, int]:
        def agents_first(tensor: Tensor, axis: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

        images, *weights = (
            t if t is None else agents_first(t, axis) for t, axis in zip(tensors, axes[1:], strict=True)
        )
        assert images is not None
        merged = images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
        output = layer(merged, *(weight if weight is None else weight.flatten(0, 1) for weight in weights))
        return output.unflatten(1, (info.batch_size, -1)), 1


_AUTOGRAD = {Tensor.register_hook, Tensor.requires_grad.__get__, Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]
_SAFER: dict[Any, Callable[..., Tensor]] = {F.embedding: _embedding, F.embedding_bag: _embedding_bag}
_FASTER: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.conv2d: _conv2d,
    F.max_pool2d: _max_pool2d,
    F.multi_head_attention_forward: partial(_attention, F.multi_head_attention_forward, 0),
    F.scaled_dot_product_attention: partial(_attention, F.scaled_dot_product_attention, -2),
}
