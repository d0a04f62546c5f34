"""Networks of linear layers and activations, with all agents' rows in one batch.

The module's own `forward` runs once. Each linear layer in it becomes one batched product with the agents' weights, and
its gradient goes straight into their rows. That is right only if no operation mixes rows, so any operation that is not
known to be safe raises `NotDenseError`. `vmap` takes any, but its overhead is as large as such a network's work.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinwire.objectives.models import Loss
from thinwire.parameters import Layout

ENTRYWISE = {F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.softplus, F.hardtanh}
ENTRYWISE |= {getattr(owner, name) for owner in (torch, Tensor) for name in ("relu", "sigmoid", "tanh", "add", "mul")}
RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten}
ASKING = {Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.ndim.__get__}  # type: ignore[attr-defined]


class NotDenseError(Exception):
    pass


class DenseLayers(TorchFunctionMode):
    def __init__(self, parameters: Layout, x: Tensor, rows: int) -> None:
        self._parameters, self._x, self._rows = parameters, x, rows
        self._layers: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear:
            return self._linear(*args, **kwargs)
        if not self._is_safe(function, args, kwargs):  # asked first, as it might change a buffer or draw numbers
            raise NotDenseError
        result = function(*args, **kwargs)
        if function in RESHAPING and not self._holds_rows(result):
            raise NotDenseError
        return result

    def write_gradient(self, losses: Tensor, weights: Tensor, l2: float, result: Tensor) -> None:
        """Fill each agent's row of `result` with the gradient of its loss, times its weight, plus `l2 x`."""
        slopes = torch.autograd.grad(losses, [offset for offset, *_ in self._layers], weights, allow_unused=True)
        found: dict[Tensor | None, Tensor] = {}
        for slope, (_, inputs, weight, bias) in zip(slopes, self._layers, strict=True):
            if slope is not None:
                for parameter, part in ((weight, slope.mT @ inputs), (bias, slope.sum(1))):
                    found[parameter] = (
                        part.add_(found[parameter]) if parameter is not None and parameter in found else part
                    )
        for parameter in self._parameters.tensors.values():
            x, out = (self._parameters.view(rows, parameter) for rows in (self._x, result))
            torch.add(found[parameter] if parameter in found else x.new_zeros(()), x, alpha=l2, out=out)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        are_ours = all(p is None or (p in self._parameters and p.dtype == self._x.dtype) for p in (weight, bias))
        if not (are_ours and self._holds_rows(input) and input.dim() > 1):
            raise NotDenseError
        inputs, x = input.reshape(self._x.shape[0], -1, input.shape[-1]), self._x
        offset = x.new_zeros(()) if bias is None else self._parameters.view(x, bias)[:, None]
        # The gradient with respect to this leaf is that with respect to the layer's output.
        offset = offset.expand(*inputs.shape[:2], weight.shape[0]).requires_grad_()
        self._layers.append((offset, inputs.detach(), weight, bias))
        return torch.baddbmm(offset, inputs, self._parameters.view(x, weight).mT).view(*input.shape[:-1], -1)

    def _is_safe(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if function in ENTRYWISE:  # a plain number is refused too, as it may be the count of rows
            return all(self._holds_rows(arg) and arg.shape == args[0].shape for arg in args) and "other" not in kwargs
        if function is F.log_softmax:
            return kwargs["dim"] in (1, -1) and args[0].dim() > 1
        if function is F.dropout:
            return not (kwargs["training"] and kwargs["p"])
        return function in ASKING or (function in RESHAPING and self._holds_rows(args[0]))

    def _holds_rows(self, value: Any) -> bool:
        return type(value) is Tensor and value.shape[:1] == (self._rows,)


def agent_losses(loss: Loss, outputs: Tensor, targets: Any, agents: int) -> Tensor:
    """Each agent's loss, from the outputs for all rows and targets that are stacked by agent."""
    if agents == 1 and isinstance(targets, Tensor):
        return loss(outputs, targets[0])[None]
    is_plain = loss is F.cross_entropy or (type(loss) is nn.CrossEntropyLoss and vars(loss).items() >= _PLAIN.items())
    if is_plain and getattr(loss, "weight", None) is None and targets.dim() == 2:  # vmap runs this one in Python
        each = F.cross_entropy(outputs, targets.flatten(), reduction="none").view_as(targets)
        return each.sum(1) / (targets != _PLAIN["ignore_index"]).sum(1)
    return torch.vmap(loss)(outputs.unflatten(0, (agents, -1)), targets)


_PLAIN = {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0}
