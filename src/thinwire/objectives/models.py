"""The built-in models and their losses, and building a model from its name.

A model is a function `build(shape, classes)`, from the shape of one row's input and the number of classes to a module.
For regression `classes` is 1, and the loss is the mean squared error. The first sentence of each such function's
docstring is its line in the command line's catalogue.

In the formulas, `a` is a row's flattened input and `y` its label.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinwire.data import Schema
from thinwire.errors import InputError, ThinwireError, unknown
from thinwire.kernels import linear
from thinwire.kernels.random import seeded
from thinwire.memory import require_memory
from thinwire.plugins import is_plugin, load_plugin

Loss = Callable[[Any, Any], Tensor]

IGNORED_LABEL = -100
"""PyTorch's default `ignore_index`."""
LEAST_BYTES_PER_PARAMETER = 4 * 4
"""Training needs at least four float32 copies of a model."""


# Models


def logistic(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Binary logistic regression without an intercept, starting at zero.

    It has one weight in `w` for each feature. With `s` = 1 for class 1 and -1 for class 0:

        loss = log(1 + exp(-s ⟨w, a⟩))

    The loss is convex, and its smoothness matrix is known exactly.

    Example:
        >>> model = logistic((3,), 2)
        >>> model.weight.tolist()
        [[0.0, 0.0, 0.0]]
        >>> round(logistic_loss(model(torch.ones(1, 3)), torch.tensor([1])).item(), 3)  # log 2
        0.693
    """
    model = Linear(math.prod(shape), 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def two_layer_logistic(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Logistic regression on the sum of two weight vectors.

    It is the smallest model on which layer-wise step sizes can be compared. The vectors `u` and `v` start at zero, and
    `s` is as in `logistic`:

        loss = log(1 + exp(-s ⟨u + v, a⟩))

    Example:
        >>> [tuple(layer.shape) for layer in two_layer_logistic((3,), 2).parameters()]
        [(1, 3), (1, 3)]
    """
    return TwoLayerLinear(math.prod(shape))


def sigmoid_linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One linear score per class, under a non-convex sigmoid loss.

    Class k has the weights `w_k` and no intercept. With `s_k` = 1 for the true class and -1 for the others:

        loss = sum_k sigmoid(-s_k ⟨w_k, a⟩)

    Example:
        >>> scores = sigmoid_linear((5,), 3)(torch.zeros(1, 5))
        >>> sigmoid_loss(scores, torch.tensor([2])).item()  # 1/2 for each class
        1.5
    """
    return Linear(math.prod(shape), classes, bias=False)


def softmax(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Multi-class logistic regression; linear regression for that task.

    Class k has the weights `w_k` and the intercept `b_k`. The loss is convex:

        z_k = ⟨w_k, a⟩ + b_k
        loss = log(sum_k exp(z_k)) - z_y

    Example:
        >>> softmax((8, 8), 10)(torch.zeros(4, 8, 8)).shape
        torch.Size([4, 10])
    """
    return Linear(math.prod(shape), classes)


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One hidden layer of 100 sigmoid units.

    It is trained under cross-entropy, on the scores

        z = W₂ sigmoid(W₁ a + b₁) + b₂

    Example:
        >>> sum(layer.numel() for layer in mlp((1, 28, 28), 10).parameters())
        79510
    """
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 100), nn.Sigmoid(), nn.Linear(100, classes))


def lenet5(shape: tuple[int, ...], classes: int) -> nn.Module:
    """LeNet-5 with ReLU, for images of 28 x 28.

    Three convolutions of 5 x 5 have 6, 16 and 120 channels, with max pooling after the first two. A hidden layer of 84
    units follows. `shape` is `(channels, 28, 28)`, and the loss is cross-entropy.

    Example:
        >>> model = lenet5((1, 28, 28), 10)
        >>> model(torch.zeros(4, 1, 28, 28)).shape
        torch.Size([4, 10])
        >>> sum(layer.numel() for layer in model.parameters())
        61706
    """
    if len(shape) != 3 or shape[1:] != (28, 28):
        raise InputError(f"lenet5 takes images of shape (channels, 28, 28), and these rows are {shape}. Try mlp")
    return nn.Sequential(
        nn.Conv2d(shape[0], 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 120, 5),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, classes),
    )


class Linear(nn.Linear):
    """A linear map of the flattened input."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.flatten(1))


class TwoLayerLinear(nn.Module):
    """One score, from the flattened input and the sum of two weight vectors."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.zeros(1, features))
        self.second = nn.Parameter(torch.zeros(1, features))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.flatten(1), self.first + self.second)


# Losses


def logistic_loss(scores: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    margins = torch.where(labels > 0, scores[:, 0], -scores[:, 0])
    losses = -F.logsigmoid(margins)
    return losses if reduction == "none" else losses.mean()


def sigmoid_loss(scores: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    is_true_class = labels[:, None] == torch.arange(scores.shape[1], device=scores.device)
    losses = torch.where(is_true_class, -scores, scores).sigmoid().sum(1)
    return losses if reduction == "none" else losses.mean()


def squared_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.reshape(targets.shape) - targets).square().mean()


class WeightedLoss(nn.Module):
    """The mean of each row's `plain` loss times its class's weight.

    PyTorch's `weight=` divides by the batch's own weights, which would undo them at an agent that has one class.
    """

    weights: Tensor

    def __init__(self, plain: Callable[..., Tensor], weights: Tensor) -> None:
        super().__init__()
        self.plain = plain
        self.register_buffer("weights", weights)

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (self.plain(scores, labels, reduction="none") * self.weights[labels]).mean()


# From a name to a module


@dataclass(frozen=True)
class Model:
    """How to build a module, and the loss that it is trained under."""

    build: Callable[[tuple[int, ...], int], nn.Module]
    loss: Loss = F.cross_entropy
    link: int | None = None
    """Which closed form in `kernels/linear.py` the model has, if any."""
    is_convex: bool = False


class BuiltModel(NamedTuple):
    """A module that belongs to thinwire, and so need not be copied, with what its `Model` says of it."""

    module: nn.Module
    loss: Loss
    link: int | None = None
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
    """Return the built-in model of this name, or refuse it if it does not suit the data or the memory.

    Args:
        classes: their names, or None for regression.
        labels: where the classes come from, for messages.
    """
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    model = MODELS[name]
    if classes is None and model.link in (linear.LOGISTIC, linear.SIGMOID):
        raise InputError(f"{name} is a classifier. For regression use softmax (then linear), mlp or your own model")
    if classes and model.link == linear.LOGISTIC and len(classes) != 2:
        listed = ", ".join(map(repr, classes[:5]))
        if len(classes) > 5:
            listed += ", ..."
        raise InputError(f"{name} is binary, but {labels} has {len(classes)} classes ({listed}). Use softmax or mlp")

    with torch.device("meta"):  # which allocates nothing
        size = sum(parameter.numel() for parameter in model.build(shape, _count_outputs(classes)).parameters())
    what = f"{name} on {math.prod(shape):,} features, which has {size:,} parameters,"
    remedy = "Use fewer features; in a LIBSVM file, look for a stray large index"
    require_memory(size * LEAST_BYTES_PER_PARAMETER, what, remedy)
    if classes:
        return model
    return Model(model.build, squared_loss, is_convex=model.is_convex)


def build_model(
    name: str, schema: Schema, seed: int, loss: str | None = None, folder: Path = Path(), labels: str = "the data"
) -> BuiltModel:
    """Build the model of this name for some data, with weights from `seed`. Users' files are looked for in `folder`.

    Args:
        name: a built-in model, or `FILE.py:FUNCTION`.
        loss: `FILE.py:FUNCTION`, or None for the model's own.
        labels: where the classes come from, for messages.
    """
    if is_plugin(name):
        model = Model(load_plugin(name, folder), F.cross_entropy if schema.classes else squared_loss)
    else:
        model = built_in(name.lower(), schema.input_shape, schema.classes, labels)
    if loss:
        model = Model(model.build, load_plugin(loss, folder))
    try:
        with seeded(seed, torch.device("cpu")):
            module = model.build(schema.input_shape, _count_outputs(schema.classes))
    except ThinwireError:
        raise
    except Exception as error:
        raise InputError(f"{name}(input_shape, classes) failed. {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} must return an nn.Module, not {type(module).__name__}")
    return BuiltModel(module, model.loss, model.link, model.is_convex)


def _count_outputs(classes: tuple[str, ...] | None) -> int:
    return len(classes) if classes else 1
