"""The network of `mlp`, as a user would write it."""

import math

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.hidden, self.output = nn.Linear(math.prod(input_shape), 100), nn.Linear(100, classes)

    def forward(self, images):
        return self.output(torch.sigmoid(self.hidden(images.view(images.size(0), -1))))
