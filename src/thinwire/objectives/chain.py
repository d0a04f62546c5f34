"""Small networks that are a chain of common layers under cross-entropy, in one compiled loop.

The module's own `forward` and its loss run for every batch, but on stand-ins without values, to learn which layers
they call. Each must take the output of the one before, and anything that is not known here raises `NotChainError`.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from thinwire import kernels
from thinwire.kernels import chain
from thinwire.kernels.lanes import LANES
from thinwire.kernels.layers import MAX_POOL, MEAN_POOL, PADDING, RELU, SIGMOID, TANH, WEIGHTS, Layer
from thinwire.objectives.dense import ASKING, RESHAPING
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch
from thinwire.parameters import Layout

# Beyond these counts of products in one agent's forward pass, PyTorch's kernels are quicker.
MOST_WITH_CONVOLUTIONS, MOST_WITHOUT = 64e6, 6e6
EXPONENTIAL = 512  # what one costs, in products


class NotChainError(Exception):
    pass


class Chain:
    """The layers that a module and its loss call for one batch, whose first axis is the agent."""

    def __init__(self, replica: Replica, batch: Batch) -> None:
        self.batch, (inputs, labels) = batch, batch
        _require(kernels.is_compiled(inputs) and inputs.dtype == replica.dtype)
        _require(labels.dtype == torch.int64 and labels.shape == inputs.shape[:2])
        trace = Trace(replica.parameters, inputs.shape[1:], replica.dtype)
        with trace:
            loss = replica.loss(replica.module(trace.output), trace.labels)
        self._labels = np.ascontiguousarray(labels.numpy())
        self._inputs = np.ascontiguousarray(inputs.numpy()).reshape(*labels.shape, -1)
        _require(loss is trace.output and trace.classes > 0 and chain.are_labels(self._labels, trace.classes))
        self._layers = _records(tuple(trace.layers), labels.shape[1])

    def write_gradient(self, x: Tensor, weights: Tensor, l2: float, result: Tensor) -> Tensor:
        """Fill each agent's row of `result` with its gradient, times its weight, plus `l2 x`. Returns the losses."""
        points = np.ascontiguousarray(x.numpy(), self._inputs.dtype)
        losses = np.empty(len(points), points.dtype)
        chain.gradients(self._layers, points, self._inputs, self._labels, weights.numpy(), l2, result.numpy(), losses)
        return torch.from_numpy(losses)


class Trace(TorchFunctionMode):
    def __init__(self, parameters: Layout, shape: torch.Size, dtype: torch.dtype) -> None:
        self._parameters, self._dtype, self._rows = parameters, dtype, shape[0]
        self.output, self.labels = _stand_in(*shape), _stand_in(shape[0])
        self.layers: list[Layer] = []
        self.classes = 0
        self._is_normalised = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in ASKING:
            return function(*args, **kwargs)
        _require(len(args) > 0 and args[0] is self.output and torch.is_grad_enabled())
        if function in RESHAPING:
            self.output = function(*args, **kwargs)
            _require(self.output.shape[0] == self._rows and self.output.dtype == args[0].dtype)
            _require(self.output.shape == args[0].shape or not self._is_normalised)
        else:
            _require(function in _RULES)
            self.output = _RULES[function](self, *args, **kwargs)
        return self.output

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        _require(weight.dim() == 2 and input.shape[1:] == weight.shape[1:])
        self._add(self._with_weights(Layer(WEIGHTS, weight.shape[1]), weight, bias))
        return _stand_in(self._rows, weight.shape[0])

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        _require(input.dim() == weight.dim() == 4 and input.shape[1] == weight.shape[1])
        _require(groups == 1 and _pair(dilation) == (1, 1))
        (channels, height, width), window = input.shape[1:], weight.shape[2:]
        if isinstance(padding, str):
            higher, wider = ((side - 1) * (padding == "same") for side in window)
        else:
            higher, wider = (2 * side for side in _pair(padding))
        if higher or wider:
            self._add(Layer(PADDING, channels, height, width, channels, height + higher, width + wider))
        layer = Layer(WEIGHTS, channels, height + higher, width + wider)
        return self._slide(self._with_weights(layer, weight, bias), window, stride)

    def pool(
        self, input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, kind: int, **options: Any
    ) -> Tensor:
        defaults = _POOL_DEFAULTS[kind]
        given = dict(zip(defaults, rest, strict=False)) | options
        _require(input.dim() == 4 and all(_pair(value) == _pair(defaults[key]) for key, value in given.items()))
        channels, height, width = input.shape[1:]
        return self._slide(Layer(kind, channels, height, width, channels), kernel_size, stride or kernel_size)

    def activate(self, input: Tensor, inplace: bool = False, *, kind: int) -> Tensor:
        features = math.prod(input.shape[1:])
        self._add(Layer(kind, features, out_channels=features))
        return input if inplace else _stand_in(*input.shape)

    def dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        _require(not (training and p))
        return input

    def log_softmax(self, input: Tensor, dim: int | None, _stacklevel: int = 0, dtype: Any = None) -> Tensor:
        _require(input.dim() == 2 and dim in (1, -1) and dtype is None)
        self._is_normalised = True
        return _stand_in(*input.shape)

    def nll_loss(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        _require(self._is_normalised)
        return self.cross_entropy(input, target, **options)

    def cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        _require(input.dim() == 2 and target is self.labels and options.get("weight") is None)
        _require(options.items() <= _LOSS_DEFAULTS.items())
        self.classes, self._is_normalised = input.shape[1], True
        return _stand_in()

    def _add(self, layer: Layer) -> None:
        _require(not self._is_normalised)
        self.layers.append(layer)

    def _slide(self, layer: Layer, window: Any, stride: Any) -> Tensor:
        (high, wide), (down, across) = _pair(window), _pair(stride)
        _require(0 < high <= layer.height and 0 < wide <= layer.width and min(down, across) > 0)
        height, width = (layer.height - high) // down + 1, (layer.width - wide) // across + 1
        self._add(Layer(*layer[:5], height, width, high, wide, down, across, layer.weight, layer.bias))
        return _stand_in(self._rows, layer.out_channels, height, width)

    def _with_weights(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> Layer:
        _require(all(p is None or (p in self._parameters and p.dtype == self._dtype) for p in (weight, bias)))
        _require(weight.numel() > 0 and (bias is None or bias.shape == weight.shape[:1]))
        start = self._parameters.start_of
        return layer._replace(
            out_channels=weight.shape[0], weight=start(weight), bias=-1 if bias is None else start(bias)
        )


def _require(condition: bool) -> None:
    if not condition:
        raise NotChainError("it is no small chain of common layers")


def _stand_in(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


@lru_cache(64)
def _records(layers: tuple[Layer, ...], rows: int) -> np.ndarray:
    places = [layer.out_height * layer.out_width for layer in layers if layer.kind == WEIGHTS]
    limit = MOST_WITH_CONVOLUTIONS if max(places, default=0) > 1 else MOST_WITHOUT
    _require(len(places) > 0 and sum(map(_products, layers)) * max(rows, LANES) <= limit)
    return np.array(list(layers), chain.LAYER)


def _products(layer: Layer) -> int:
    """For one row. Over a few places, a convolution's gradient costs as much as over LANES."""
    if layer.kind != WEIGHTS:
        return EXPONENTIAL * layer.channels * (layer.kind in (SIGMOID, TANH))
    places = layer.out_height * layer.out_width
    weights = layer.out_channels * layer.channels * layer.window_y * layer.window_x
    return weights * (1 if places == 1 else max(places, LANES))


_POOL_DEFAULTS: dict[int, dict[str, Any]] = {
    MAX_POOL: {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
    MEAN_POOL: {"padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}
_LOSS_DEFAULTS = dict.fromkeys(("weight", "size_average", "reduce")) | {
    "ignore_index": chain.IGNORED,
    "reduction": "mean",
    "label_smoothing": 0.0,
}
_RULES: dict[Any, Callable[..., Tensor]] = {
    F.linear: Trace.linear,
    F.conv2d: Trace.conv2d,
    F.max_pool2d: partial(Trace.pool, kind=MAX_POOL),
    F.avg_pool2d: partial(Trace.pool, kind=MEAN_POOL),
    F.dropout: Trace.dropout,
    F.log_softmax: Trace.log_softmax,
    F.nll_loss: Trace.nll_loss,
    F.cross_entropy: Trace.cross_entropy,
    **{
        getattr(owner, name): partial(Trace.activate, kind=kind)
        for owner in (F, torch, Tensor)
        for name, kind in (("relu", RELU), ("sigmoid", SIGMOID), ("tanh", TANH))
    },
}
