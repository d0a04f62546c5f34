"""The network of `mlp`, as a user would write it."""

import math

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, input_shape, classes, width=100):
        super().__init__()
        self.hidden, self.output = nn.Linear(math.prod(input_shape), width), nn.Linear(width, classes)

    def forward(self, images):
        return self.output(torch.sigmoid(self.hidden(images.view(images.size(0), -1))))


def wide(input_shape, classes):
    """About 16 million parameters on MNIST, beside which a process's fixed costs are small."""
    return Network(input_shape, classes, 20_000)
