"""The built-in models and their losses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinwire.errors import InputError, unknown
from thinwire.kernels import linear
from thinwire.memory import require_memory

Loss = Callable[[Any, Any], Tensor]


class Linear(nn.Linear):
    """A linear map of the flattened input."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.flatten(1))


class TwoLayerLinear(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(1, features)) for _ in range(2))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.flatten(1), self.first + self.second)


def logistic(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Binary logistic regression without an intercept, starting at zero."""
    model = Linear(math.prod(shape), 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def two_layer_logistic(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Logistic regression on the sum of two weight vectors."""
    return TwoLayerLinear(math.prod(shape))


def sigmoid_linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One linear score per class, under a non-convex sigmoid loss."""
    return Linear(math.prod(shape), classes, bias=False)


def softmax(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Multi-class logistic regression; linear regression for that task."""
    return Linear(math.prod(shape), classes)


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One hidden layer of 100 sigmoid units."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 100), nn.Sigmoid(), nn.Linear(100, classes))


def lenet5(shape: tuple[int, ...], classes: int) -> nn.Module:
    """LeNet-5 with ReLU, for images of 28 x 28."""
    if len(shape) != 3 or shape[1:] != (28, 28):
        raise InputError(f"lenet5 takes images of shape (channels, 28, 28), and these rows are {shape}. Try mlp")
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def logistic_loss(scores: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    losses = -F.logsigmoid(torch.where(labels > 0, scores[:, 0], -scores[:, 0]))
    return losses if reduction == "none" else losses.mean()


def sigmoid_loss(scores: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    is_true = labels[:, None] == torch.arange(scores.shape[1], device=scores.device)
    losses = torch.where(is_true, -scores, scores).sigmoid().sum(1)
    return losses if reduction == "none" else losses.mean()


def squared_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.reshape(targets.shape) - targets).square().mean()


class WeightedLoss(nn.Module):
    """The mean of each row's loss times its class's weight.

    PyTorch's `weight=` divides by the batch's own weights, which would undo them at a site that has one class.
    """

    weights: Tensor

    def __init__(self, plain: Callable[..., Tensor], weights: Tensor) -> None:
        super().__init__()
        self.plain = plain
        self.register_buffer("weights", weights)

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (self.plain(scores, labels, reduction="none") * self.weights[labels]).mean()


@dataclass(frozen=True)
class Model:
    build: Callable[[tuple[int, ...], int], nn.Module]
    loss: Loss = F.cross_entropy
    link: int | None = None
    """Set for the linear models, which have closed forms."""
    is_convex: bool = False


MODELS = {
    "logistic": Model(logistic, logistic_loss, linear.LOGISTIC, is_convex=True),
    "two-layer-logistic": Model(two_layer_logistic, logistic_loss, linear.LOGISTIC, is_convex=True),
    "sigmoid-linear": Model(sigmoid_linear, sigmoid_loss, linear.SIGMOID),
    "softmax": Model(softmax, link=linear.SOFTMAX, is_convex=True),
    "mlp": Model(mlp),
    "lenet5": Model(lenet5),
}


def built_in(name: str, shape: tuple[int, ...], classes: tuple[str, ...] | None, labels: str) -> Model:
    """The named model, if it suits this data. `classes` is None for regression; `labels` says where they come from."""
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    model = MODELS[name]
    if classes is None and model.link in (linear.LOGISTIC, linear.SIGMOID):
        raise InputError(f"{name} is a classifier. For regression use softmax (then linear), mlp or your own model")
    if classes and model.link == linear.LOGISTIC and len(classes) != 2:
        listed = ", ".join(map(repr, classes[:5])) + ", ..." * (len(classes) > 5)
        raise InputError(f"{name} is binary, but {labels} has {len(classes)} classes ({listed}). Use softmax or mlp")
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model.build(shape, len(classes or "1")).parameters())
    what = f"{name} on {math.prod(shape):,} features, which has {size:,} parameters,"
    require_memory(size * 4 * 4, what, "Use fewer features; in a LIBSVM file, look for a stray large index")
    return model if classes else Model(model.build, squared_loss, is_convex=model.is_convex)
