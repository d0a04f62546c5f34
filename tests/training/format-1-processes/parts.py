"""The model and the compressor of this folder's runs."""

import torch
from torch import nn

import thinwire as tw


class Normalised(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.register_buffer("gain", torch.linspace(0.5, 1.5, features), persistent=False)
        self.layers = nn.Sequential(nn.Linear(features, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, classes))

    def forward(self, inputs):
        return self.layers(self.gain * inputs)


def model(input_shape, classes):
    return Normalised(input_shape[0], classes)


class Neglected(tw.Compressor):
    """Sends the four entries that are largest once each is multiplied by the steps that it has waited."""

    def initial_state(self, context):
        return {"waited": torch.ones(context.size, dtype=torch.int64)}

    def encode(self, x, context):
        kept = (x.abs() * context.state["waited"]).argsort(descending=True, stable=True)[:4]
        context.state["waited"].add_(1)[kept] = 1
        return torch.cat([kept.double(), x[kept].double()]).numpy().tobytes()

    def decode(self, data, context):
        kept, values = torch.frombuffer(bytearray(data), dtype=torch.float64).chunk(2)
        return torch.zeros(context.size, dtype=context.dtype).index_put((kept.long(),), values.to(context.dtype))

    def max_bytes(self, context):
        return 64

    def delta(self, context):
        return 1 / context.size
