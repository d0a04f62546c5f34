"""Models that have broken similar tools, each with three agents' data."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from thinwire.objectives.models import lenet5
from thinwire.objectives.shards import map_tensors

SIZES = (1, 7, 100)


class Case(NamedTuple):
    model: nn.Module
    loss: object
    shards: list
    path: str
    """How the simulator runs it: "chain", "dense", "vmap" or "loop"."""


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 6), nn.Linear(6, 3)

    def forward(self, values, kinds):
        return self.head(values * self.embedding(kinds))


class Lazy(torch.utils.data.Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return map_tensors(lambda values: values[row], self.inputs), self.targets[row].item()


def rows_of(shard, rows):
    pair = (shard.inputs, shard.targets) if isinstance(shard, Lazy) else shard
    return map_tensors(lambda values: values[rows], pair)


def call(model, inputs):
    if isinstance(model, TwoInputs):
        return model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return model(inputs)


def make_zoo():
    torch.manual_seed(0)

    def data(*shape, inputs=None, targets=None):
        inputs = inputs or (lambda size: torch.randn(size, *shape, dtype=torch.float64))
        return [(inputs(size), targets(size) if targets else torch.randint(3, (size,))) for size in SIZES]

    def net(*middle):
        return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 3))

    def attending(dropout):
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout, batch_first=True)
        return Custom(lambda m, x: m.head(m.layer(x).mean(1)), layer=layer, head=nn.Linear(6, 3))

    def causal(m, x):
        heads = m.mix(x).unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        return m.head(F.scaled_dot_product_attention(*heads, is_causal=True).mean((1, 2)))

    def named(size):
        return {"kinds": torch.randint(9, (size,)), "values": torch.randn(size, 6, dtype=torch.float64)}

    frozen, tied, flat, ce = net(nn.Tanh()), net(nn.Tanh(), nn.Linear(6, 6), nn.Tanh()), data(6), F.cross_entropy
    frozen[0].requires_grad_(False)
    tied[2].weight = tied[0].weight
    lstm = Custom(lambda m, x: m.head(m.lstm(x)[0][:, -1]), lstm=nn.LSTM(6, 6, batch_first=True), head=nn.Linear(6, 3))
    images = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    cases = {
        "plain": Case(net(nn.ReLU(inplace=True)), nn.CrossEntropyLoss(), flat, "chain"),
        "weighted classes": Case(net(), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double()), flat, "dense"),
        "residual": Case(Custom(lambda m, x: m.b(x + F.gelu(m.a(x))), a=nn.Linear(6, 6), b=net()), ce, flat, "dense"),
        "mixes rows": Case(Custom(lambda m, x: m.net(x - x.mean(0)), net=net()), ce, flat, "vmap"),
        "counts rows": Case(Custom(lambda m, x: m.net(x * len(x)), net=net()), ce, flat, "vmap"),
        "batch norm": Case(net(nn.BatchNorm1d(6), nn.Tanh()), ce, flat, "vmap"),
        "cumulative batch norm": Case(net(nn.BatchNorm1d(6, momentum=None)), ce, flat, "loop"),
        "dropout": Case(net(nn.Dropout(0.3)), ce, flat, "loop"),
        "frozen": Case(frozen, ce, flat, "vmap"),
        "unused": Case(Custom(lambda m, x: m.net(x), net=net(), spare=nn.Linear(2, 2)), ce, flat, "chain"),
        "tied": Case(tied, ce, flat, "chain"),
        "lstm": Case(lstm, ce, data(4, 6), "loop"),
        "transformer": Case(attending(0.2), ce, data(4, 6), "loop"),
        "attention": Case(attending(0.0), ce, data(4, 6), "vmap"),
        "long attention": Case(attending(0.0), ce, data(65, 6), "loop"),
        "causal attention": Case(Custom(causal, mix=nn.Linear(6, 18), head=nn.Linear(3, 3)), ce, data(4, 6), "vmap"),
        "branch": Case(Custom(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=net(), b=net()), ce, flat, "loop"),
        "regression": Case(net(nn.Tanh()), F.mse_loss, data(6, targets=lambda n: torch.randn(n, 3).double()), "dense"),
        "tuple": Case(TwoInputs(), ce, data(inputs=lambda n: tuple(named(n).values())[::-1]), "vmap"),
        "dict": Case(TwoInputs(), ce, data(inputs=named), "vmap"),
        "whole dict": Case(Custom(lambda m, x: m.net(x["values"]), net=net()), ce, data(inputs=named), "vmap"),
        "dataset": Case(TwoInputs(), ce, [Lazy(*shard) for shard in data(inputs=named)], "vmap"),
        "images": Case(nn.Sequential(*images, nn.Flatten(), nn.Linear(16, 3)), ce, data(2, 8, 8), "vmap"),
        "lenet5": Case(lenet5((1, 28, 28), 3), ce, data(1, 28, 28), "chain"),
    }
    return {name: case._replace(model=case.model.double()) for name, case in cases.items()}
