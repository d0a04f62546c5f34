"""The back end for networks of linear layers and activations, which puts all agents' rows in one batch.

The module's own `forward` runs once. Each linear layer in it becomes one batched product with the agents' weights, and
its gradient goes straight into their rows. That is right only if no operation mixes rows, so any operation that is not
known to be safe raises `NotDenseError`. `vmap` would take such a network too, but its overhead is as large as the work.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinwire.objectives.backends.base import StackedBackend
from thinwire.objectives.models import IGNORED_LABEL, Loss
from thinwire.objectives.shards import Batch
from thinwire.parameters import Layout

ENTRYWISE = {F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.softplus, F.hardtanh}
ENTRYWISE |= {torch.relu, torch.sigmoid, torch.tanh, torch.add, torch.mul}
ENTRYWISE |= {Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.add, Tensor.mul}
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten}
SHAPE_QUERIES = {Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.ndim.__get__}  # type: ignore[attr-defined]

_CROSS_ENTROPY_DEFAULTS = {"reduction": "mean", "ignore_index": IGNORED_LABEL, "label_smoothing": 0.0}


class NotDenseError(Exception):
    pass


class DenseBackend(StackedBackend):
    name = "dense"

    def on_batch(self, batch: Batch, x: Tensor, weights: Tensor, result: Tensor, statistics: Tensor) -> Tensor:
        inputs, targets = batch
        all_rows = inputs.flatten(0, 1)
        with DenseLayers(self._replica.parameters, x, len(all_rows)) as layers:
            outputs = self._replica.module(all_rows)
        losses = losses_of_groups(self._replica.loss, outputs, targets, len(x))
        layers.write_gradient(losses, weights, self._l2, result)
        return losses


class _LinearCall(NamedTuple):
    """One call of a linear layer in the forward pass."""

    offset: Tensor
    """What was added to the product. Its gradient is that of the layer's output."""
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None


class LayerGradient(NamedTuple):
    """The gradient from one call of a linear layer. That of its weight is `slopes.mT @ inputs`."""

    slopes: Tensor
    """The gradient with respect to the layer's output, as `[agents, rows, outputs]`."""
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None


class DenseLayers(TorchFunctionMode):
    """Inside its `with` block, applies each agent's own weights in `x` to that agent's part of the `rows` rows."""

    def __init__(self, parameters: Layout, x: Tensor, rows: int) -> None:
        self._parameters = parameters
        self._x = x
        self._rows = rows
        self._calls: list[_LinearCall] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear:
            return self._linear(*args, **kwargs)
        if not self._is_safe(function, args, kwargs):  # asked first, as the call might change a buffer or draw numbers
            raise NotDenseError
        result = function(*args, **kwargs)
        if function in RESHAPES and not self._holds_rows(result):
            raise NotDenseError
        return result

    def backpropagate(self, losses: Tensor, weights: Tensor) -> list[LayerGradient]:
        """Return the gradient of the weighted sum of the losses, for each call on which that depends."""
        offsets = [call.offset for call in self._calls]
        all_slopes = torch.autograd.grad(losses, offsets, weights, allow_unused=True)
        pairs = zip(self._calls, all_slopes, strict=True)
        return [
            LayerGradient(slopes, call.inputs, call.weight, call.bias) for call, slopes in pairs if slopes is not None
        ]

    def write_gradient(self, losses: Tensor, weights: Tensor, l2: float, result: Tensor) -> None:
        """Fill each agent's row of `result` with the gradient of its loss, times its weight, plus `l2 x`."""
        gradients: dict[Tensor, Tensor] = {}
        for layer in self.backpropagate(losses, weights):
            _accumulate(gradients, layer.weight, layer.slopes.mT @ layer.inputs)
            if layer.bias is not None:
                _accumulate(gradients, layer.bias, layer.slopes.sum(1))

        for parameter in self._parameters.tensors.values():
            x = self._parameters.view(self._x, parameter)
            gradient = gradients[parameter] if parameter in gradients else x.new_zeros(())
            torch.add(gradient, x, alpha=l2, out=self._parameters.view(result, parameter))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_trained = self._is_trained(weight) and (bias is None or self._is_trained(bias))
        if not (is_trained and self._holds_rows(input) and input.dim() > 1):
            raise NotDenseError
        x = self._x
        inputs = input.reshape(x.shape[0], -1, input.shape[-1])
        offset = x.new_zeros(()) if bias is None else self._parameters.view(x, bias)[:, None]
        offset = offset.expand(*inputs.shape[:2], weight.shape[0]).requires_grad_()
        self._calls.append(_LinearCall(offset, inputs.detach(), weight, bias))
        outputs = torch.baddbmm(offset, inputs, self._parameters.view(x, weight).mT)
        return outputs.view(*input.shape[:-1], -1)

    def _is_trained(self, tensor: Tensor) -> bool:
        """Whether `x` holds the agents' values of this tensor, in the same type."""
        return tensor in self._parameters and tensor.dtype == self._x.dtype

    def _is_safe(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call treats each row by itself, and has no other effect."""
        if function in ENTRYWISE:
            # A plain number is refused as an operand, as it may be the count of rows.
            return "other" not in kwargs and all(self._holds_rows(arg) and arg.shape == args[0].shape for arg in args)
        if function is F.log_softmax:
            return kwargs["dim"] in (1, -1) and args[0].dim() > 1
        if function is F.dropout:
            return not (kwargs["training"] and kwargs["p"])
        if function in RESHAPES:
            return self._holds_rows(args[0])
        return function in SHAPE_QUERIES

    def _holds_rows(self, value: Any) -> bool:
        """Whether this is an activation, with the rows as its first axis."""
        return type(value) is Tensor and value.shape[:1] == (self._rows,)


def _accumulate(gradients: dict[Tensor, Tensor], parameter: Tensor, gradient: Tensor) -> None:
    """Add up the gradients of a parameter that several calls use."""
    if parameter in gradients:
        gradient.add_(gradients[parameter])
    gradients[parameter] = gradient


def losses_of_groups(loss: Loss, outputs: Tensor, targets: Any, groups: int) -> Tensor:
    """Return the loss of each group of rows, from the outputs for all rows and targets that are stacked by group."""
    if groups == 1 and isinstance(targets, Tensor):
        return loss(outputs, targets[0])[None]
    if _is_plain_cross_entropy(loss) and targets.dim() == 2:  # `vmap` would run this loss in Python
        row_losses = F.cross_entropy(outputs, targets.flatten(), reduction="none").view_as(targets)
        return row_losses.sum(1) / (targets != IGNORED_LABEL).sum(1)
    return torch.vmap(loss)(outputs.unflatten(0, (groups, -1)), targets)


def _is_plain_cross_entropy(loss: Loss) -> bool:
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and vars(loss).items() >= _CROSS_ENTROPY_DEFAULTS.items()
    return loss is F.cross_entropy
