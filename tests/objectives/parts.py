"""Layers, hooks and losses as people write them, to build models from at random. Rows are `WIDTH` wide throughout."""

import warnings
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from objectives.zoo import Custom
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, TOKENS = 6, 3, 7


def linear():
    return nn.Linear(WIDTH, WIDTH)


def quietly(make):
    def made():
        with warnings.catch_warnings(action="ignore"):  # deprecated, and still in wide use
            return make()

    return made


def as_sequence(layer, pick=lambda output: output):
    return Custom(lambda m, x: pick(m.layer(x.view(-1, 3, 2))).flatten(1), layer=layer)


def checkpointed(reentrant):
    return Custom(lambda m, x: checkpoint(m.inner, m.first(x), use_reentrant=reentrant), first=linear(), inner=linear())


def low_rank_adapter():
    parts = {"base": linear().requires_grad_(False), "a": nn.Linear(WIDTH, 2, False), "b": nn.Linear(2, WIDTH, False)}
    nn.init.zeros_(parts["b"].weight)
    adapter = Custom(lambda m, x: m.base(x) + m.b(m.a(x)), **parts)
    return Custom(lambda m, x: checkpoint(m.adapter, x, use_reentrant=False), adapter=adapter)


class Centred(nn.Module):
    def __init__(self, persistent, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("centre", torch.zeros(WIDTH), persistent=persistent)

    def forward(self, x):
        if self.training and self.in_place:
            self.centre.lerp_(x.detach().mean(0), 0.3)
        elif self.training:
            self.centre = 0.7 * self.centre + 0.3 * x.detach().mean(0)
        return (x - self.centre.clone()).tanh()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return -0.5 * slope


class Clipped(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.6)
        return super().forward(x)


class Tapped(nn.Module):
    """Its hook closes over the module, as feature extractors' hooks do."""

    def __init__(self):
        super().__init__()
        self.layers, self.seen = nn.Sequential(linear(), nn.Tanh(), linear()), {}
        self.layers[0].register_forward_hook(lambda module, inputs, output: self.seen.update(first=output))

    def forward(self, x):
        return self.layers(x) + self.seen.pop("first")


def mix_in_training(module, x):
    return F.batch_norm(x, None, None, training=True) if module.training else x


def slope_inside(module, x):
    x = x if x.requires_grad else x.requires_grad_()
    with torch.enable_grad():
        return x + torch.autograd.grad(module.layer(x).tanh().sum(), x, create_graph=True)[0]


def with_own_forward():
    layer = linear()
    plain = layer.forward
    layer.forward = lambda x: 2 * plain(x)
    return layer


def hooked(add):
    add(layer := linear())
    return nn.Sequential(linear(), layer)


def clip_if_large(module, x):
    x = module.layer(x)
    if x.requires_grad:
        x.register_hook(lambda slope: slope.clamp(-0.02, 0.02))
    return x


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


LAYERS = {
    "linear": linear,
    "relu": lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "frozen": lambda: linear().requires_grad_(False),
    "tied": tied,
    "dropout": lambda: nn.Dropout(0.3),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "group norm": lambda: as_sequence(nn.GroupNorm(1, 3)),
    "convolution": lambda: as_sequence(nn.Conv1d(3, 3, 3, padding=1)),
    "gru": lambda: as_sequence(nn.GRU(2, 2, batch_first=True), lambda output: output[0]),
    "attention": lambda: as_sequence(nn.TransformerEncoderLayer(2, 1, 4, dropout=0.0, batch_first=True)),
    "mixes rows": lambda: Custom(lambda m, x: x - 0.5 * x.mean(0)),
    "mixes rows in training": lambda: Custom(mix_in_training),
    "gradient inside": lambda: Custom(slope_inside, layer=linear()),
    "own forward": with_own_forward,
    "checkpoint": partial(checkpointed, False),
    "reentrant checkpoint": partial(checkpointed, True),
    "adapter": low_rank_adapter,
    "weight norm": quietly(lambda: nn.utils.weight_norm(linear())),
    "spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "parametrized weight norm": lambda: parametrizations.weight_norm(linear()),
    "parametrized spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    "scripted": quietly(lambda: torch.jit.script(nn.Sequential(linear(), nn.Tanh()))),
    "saved buffer": partial(Centred, True, False),
    "unsaved buffer": partial(Centred, False, True),
    "assigned unsaved buffer": partial(Centred, False, False),
    "own backward": lambda: Custom(lambda m, x: Reversal.apply(x)),
    "clips its weights": lambda: Clipped(WIDTH, WIDTH),
    "tapped": Tapped,
    "tensor hook": lambda: Custom(clip_if_large, layer=linear()),
    "forward hook": lambda: hooked(lambda m: m.register_forward_hook(lambda m, x, y: y + m.bias.square())),
    "pre-hook": lambda: hooked(lambda m: m.register_forward_pre_hook(lambda m, x: x[0].sin())),
    "backward hook": lambda: hooked(lambda m: m.register_full_backward_hook(lambda m, x, y: (0.5 * x[0],))),
    "parameter hook": lambda: hooked(lambda m: m.weight.register_hook(lambda slope: slope.clamp(-0.02, 0.02))),
    "accumulation hook": lambda: hooked(lambda m: m.bias.register_post_accumulate_grad_hook(halve_gradient)),
}


def embedded(**options):
    return nn.Sequential(nn.Embedding(TOKENS, 2, **options), nn.Flatten())


FRONTS = {
    "embedding": embedded,
    "padding": partial(embedded, padding_idx=0),
    "padding from the end": partial(embedded, padding_idx=-1),
    "max norm": partial(embedded, max_norm=1.0),
    "by frequency": partial(embedded, scale_grad_by_freq=True),
    "sparse": partial(embedded, sparse=True),
    "bag": lambda: nn.EmbeddingBag(TOKENS, WIDTH, padding_idx=0),
}
"""First layers, for rows of three tokens."""


def focal(output, targets):
    each = F.cross_entropy(output, targets, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def penalised(model):
    return lambda output, targets: F.cross_entropy(output, targets) + 1e-3 * model[-1].weight.abs().sum()


def on_activations(model):
    seen = {}
    model[0].register_forward_hook(lambda module, inputs, output: seen.update(first=output))
    return lambda output, targets: F.cross_entropy(output, targets) + seen["first"].square().mean()


def as_a_method(model):
    return MethodType(lambda self, output, y: F.cross_entropy(output, y) + self[-1].bias.square().sum(), model)


LOSSES = {
    "plain": lambda model: F.cross_entropy,
    "weighted": lambda model: nn.CrossEntropyLoss(torch.tensor([1.0, 3, 9], dtype=torch.float64)),
    "ignoring": lambda model: nn.CrossEntropyLoss(ignore_index=1),
    "smoothed": lambda model: partial(F.cross_entropy, label_smoothing=0.1),
    "margin": lambda model: nn.MultiMarginLoss(),
    "focal": lambda model: focal,
    "root of a mean": lambda model: lambda output, y: F.mse_loss(output[:, 0], y.double()).sqrt(),
    "pairwise": lambda model: (
        lambda output, y: ((output @ output.T).tanh() - (y[:, None] == y).double()).square().mean()
    ),
    "penalised": penalised,
    "on activations": on_activations,
    "a method": as_a_method,
    "hardest rows": lambda model: lambda output, y: F.cross_entropy(output, y, reduction="none").topk(7).values.mean(),
}
