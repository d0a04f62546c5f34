"""The back end for small networks that are a chain of common layers under cross-entropy: one compiled loop.

The module's own `forward` and its loss run on placeholders without values, to learn which layers they call. That is
done for every batch, unless both are made only of PyTorch's own classes, which always call the same. Each layer must
take the output of the one before, and anything that is not known here raises `NotChainError`. `kernels/chain.py` then
does the arithmetic.

The list of layers is closed, as each needs a forward and a backward kernel of its own. Other back ends take the rest.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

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
from thinwire.objectives.backends.base import StackedBackend
from thinwire.objectives.backends.dense import RESHAPES, SHAPE_QUERIES
from thinwire.objectives.shards import Batch
from thinwire.parameters import Layout

# Beyond these counts of products in one agent's forward pass, PyTorch's kernels are quicker.
MOST_PRODUCTS_WITH_CONVOLUTIONS = 64e6
MOST_PRODUCTS_WITHOUT_CONVOLUTIONS = 6e6
PRODUCTS_PER_EXPONENTIAL = 512


class NotChainError(Exception):
    pass


class Trace(NamedTuple):
    """The layers that the module calls for a batch, in the form that the kernel takes."""

    batch: Batch
    layers: np.ndarray
    classes: int


class ChainBackend(StackedBackend):
    name = "chain"
    is_compiled = True
    _last_trace: Trace | None = None

    def on_batch(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        inputs, labels = batch
        _require(kernels.is_compiled(inputs) and inputs.dtype == self._replica.dtype)
        _require(labels.dtype == torch.int64 and labels.shape == inputs.shape[:2])
        trace = self._trace_for(batch)
        label_array = np.ascontiguousarray(labels.numpy())
        _require(chain.are_labels(label_array, trace.classes))
        rows = np.ascontiguousarray(inputs.numpy()).reshape(*labels.shape, -1)
        points = np.ascontiguousarray(x.numpy(), rows.dtype)
        losses = np.empty(len(points), points.dtype)
        chain.gradients(trace.layers, points, rows, label_array, weights.numpy(), self._l2, result.numpy(), losses)
        return torch.from_numpy(losses)

    def _trace_for(self, batch: Batch) -> Trace:
        """Trace the module, unless the last trace holds: for a step's second gradient, or a module that is plain."""
        last = self._last_trace
        if last and (last.batch is batch or (self._is_plain and last.batch[0].shape == batch[0].shape)):
            return last
        replica = self._replica
        inputs, _ = batch
        tracer = Tracer(replica.parameters, inputs.shape[1:], replica.dtype)
        with tracer:
            loss = replica.loss(replica.module(tracer.output), tracer.labels)
        _require(loss is tracer.output and tracer.classes > 0)
        self._last_trace = Trace(batch, _layer_records(tuple(tracer.layers), inputs.shape[1]), tracer.classes)
        return self._last_trace

    @cached_property
    def _is_plain(self) -> bool:
        """Whether no code of the user's runs in the module or in the loss."""
        replica = self._replica
        are_pytorchs = all(
            type(layer).__module__.startswith("torch.nn.modules.") and "forward" not in vars(layer)
            for layer in replica.module.modules()
        )
        return are_pytorchs and replica.loss is F.cross_entropy


class Tracer(TorchFunctionMode):
    """Inside its `with` block, records each PyTorch call as a `Layer`, and answers it with a placeholder.

    Each public method stands for the PyTorch function of its name, and so has that function's arguments.
    """

    def __init__(self, parameters: Layout, shape: torch.Size, dtype: torch.dtype) -> None:
        self._parameters = parameters
        self._dtype = dtype
        self._rows = shape[0]
        self._has_softmax = False
        """Once this is set, only the loss may follow."""
        self.output = _placeholder(*shape)
        """The end of the chain so far, which the next call must take."""
        self.labels = _placeholder(shape[0])
        self.layers: list[Layer] = []
        self.classes = 0
        """Stays 0 until the loss has been called."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in SHAPE_QUERIES:
            return function(*args, **kwargs)
        _require(len(args) > 0 and args[0] is self.output and torch.is_grad_enabled())
        if function in RESHAPES:
            self.output = function(*args, **kwargs)
            _require(self.output.shape[0] == self._rows and self.output.dtype == args[0].dtype)
            _require(self.output.shape == args[0].shape or not self._has_softmax)
        else:
            _require(function in _RULES)
            self.output = _RULES[function](self, *args, **kwargs)
        return self.output

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        _require(weight.dim() == 2 and input.shape[1:] == weight.shape[1:])
        self._append(self._with_weights(Layer(WEIGHTS, weight.shape[1]), weight, bias))
        return _placeholder(self._rows, weight.shape[0])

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
        channels, height, width = input.shape[1:]
        window = weight.shape[2:]
        extra_height, extra_width = _total_padding(padding, window)
        if extra_height or extra_width:
            self._append(Layer(PADDING, channels, height, width, channels, height + extra_height, width + extra_width))
        layer = Layer(WEIGHTS, channels, height + extra_height, width + extra_width)
        return self._append_sliding(self._with_weights(layer, weight, bias), window, stride)

    def pool(
        self, input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, kind: int, **options: Any
    ) -> Tensor:
        _require(input.dim() == 4)
        defaults = _POOL_DEFAULTS[kind]
        given = dict(zip(defaults, rest, strict=False)) | options
        _require(all(_pair(value) == _pair(defaults[key]) for key, value in given.items()))
        channels, height, width = input.shape[1:]
        return self._append_sliding(Layer(kind, channels, height, width, channels), kernel_size, stride or kernel_size)

    def activate(self, input: Tensor, inplace: bool = False, *, kind: int) -> Tensor:
        features = math.prod(input.shape[1:])
        self._append(Layer(kind, features, out_channels=features))
        return input if inplace else _placeholder(*input.shape)

    def dropout(self, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        _require(not (training and p))
        return input

    def log_softmax(self, input: Tensor, dim: int | None, _stacklevel: int = 0, dtype: Any = None) -> Tensor:
        _require(input.dim() == 2 and dim in (1, -1) and dtype is None)
        self._has_softmax = True
        return _placeholder(*input.shape)

    def nll_loss(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        _require(self._has_softmax)
        return self.cross_entropy(input, target, **options)

    def cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        _require(input.dim() == 2 and target is self.labels and options.get("weight") is None)
        _require(options.items() <= _LOSS_DEFAULTS.items())
        self.classes = input.shape[1]
        self._has_softmax = True
        return _placeholder()

    def _append(self, layer: Layer) -> None:
        _require(not self._has_softmax)
        self.layers.append(layer)

    def _append_sliding(self, layer: Layer, window: Any, stride: Any) -> Tensor:
        """Append a convolution or a pool, and return its output."""
        window_y, window_x = _pair(window)
        stride_y, stride_x = _pair(stride)
        _require(0 < window_y <= layer.height and 0 < window_x <= layer.width and min(stride_y, stride_x) > 0)
        sliding = layer._replace(
            out_height=(layer.height - window_y) // stride_y + 1,
            out_width=(layer.width - window_x) // stride_x + 1,
            window_y=window_y,
            window_x=window_x,
            stride_y=stride_y,
            stride_x=stride_x,
        )
        self._append(sliding)
        return _placeholder(self._rows, sliding.out_channels, sliding.out_height, sliding.out_width)

    def _with_weights(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> Layer:
        """Return the layer with the places in a point at which its weight and its bias begin."""
        _require(self._is_trained(weight) and weight.numel() > 0)
        _require(bias is None or (self._is_trained(bias) and bias.shape == weight.shape[:1]))
        bias_start = -1 if bias is None else self._parameters.start_of(bias)
        return layer._replace(out_channels=weight.shape[0], weight=self._parameters.start_of(weight), bias=bias_start)

    def _is_trained(self, tensor: Tensor) -> bool:
        return tensor in self._parameters and tensor.dtype == self._dtype


def _require(condition: bool) -> None:
    if not condition:
        raise NotChainError("it is no small chain of common layers")


def _placeholder(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _total_padding(padding: Any, window: torch.Size) -> tuple[int, int]:
    """Return how much a convolution's padding adds to an image's height and width."""
    if padding == "same":
        return window[0] - 1, window[1] - 1
    if isinstance(padding, str):
        return 0, 0
    above, beside = _pair(padding)
    return 2 * above, 2 * beside


@lru_cache(64)
def _layer_records(layers: tuple[Layer, ...], rows: int) -> np.ndarray:
    """Return the layers as the kernel's array, or refuse a network that is too large for it."""
    output_places = [layer.out_height * layer.out_width for layer in layers if layer.kind == WEIGHTS]
    _require(len(output_places) > 0)
    has_convolutions = max(output_places) > 1
    limit = MOST_PRODUCTS_WITH_CONVOLUTIONS if has_convolutions else MOST_PRODUCTS_WITHOUT_CONVOLUTIONS
    _require(sum(map(_products_per_row, layers)) * max(rows, LANES) <= limit)
    return np.array(list(layers), chain.LAYER)


def _products_per_row(layer: Layer) -> int:
    if layer.kind in (SIGMOID, TANH):
        return PRODUCTS_PER_EXPONENTIAL * layer.channels
    if layer.kind != WEIGHTS:
        return 0
    weights = layer.out_channels * layer.channels * layer.window_y * layer.window_x
    places = layer.out_height * layer.out_width
    if places == 1:
        return weights
    return weights * max(places, LANES)  # over a few places, a convolution's gradient costs as much as over LANES


# The kernels know these options at their defaults only. Those of the pools are in the order of their arguments.
_POOL_DEFAULTS: dict[int, dict[str, Any]] = {
    MAX_POOL: {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False},
    MEAN_POOL: {"padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
}
_LOSS_DEFAULTS = {
    "weight": None,
    "size_average": None,
    "reduce": None,
    "ignore_index": chain.IGNORED,
    "reduction": "mean",
    "label_smoothing": 0.0,
}
_RULES: dict[Any, Callable[..., Tensor]] = {
    F.linear: Tracer.linear,
    F.conv2d: Tracer.conv2d,
    F.max_pool2d: partial(Tracer.pool, kind=MAX_POOL),
    F.avg_pool2d: partial(Tracer.pool, kind=MEAN_POOL),
    F.dropout: Tracer.dropout,
    F.log_softmax: Tracer.log_softmax,
    F.nll_loss: Tracer.nll_loss,
    F.cross_entropy: Tracer.cross_entropy,
    **dict.fromkeys([F.relu, torch.relu, Tensor.relu], partial(Tracer.activate, kind=RELU)),
    **dict.fromkeys([F.sigmoid, torch.sigmoid, Tensor.sigmoid], partial(Tracer.activate, kind=SIGMOID)),
    **dict.fromkeys([F.tanh, torch.tanh, Tensor.tanh], partial(Tracer.activate, kind=TANH)),
}
