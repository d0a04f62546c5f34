"""Loops at the sites of `sites.toml`. In `states/SITE.pt`, version 0.2.0 saved step 10 of each.

`states/unbroken.json` has the weights with which that version ended step 20, had it not stopped.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import thinwire as tw


def with_optimizer(model, site):
    return {"optimizer": tw.Optimizer(model, tw.DoCoM(lr=0.05, compressor="top-k:5"), site)}


def with_gossip(model, site, **keys):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return {"optimizer": optimizer, "gossip": tw.Gossip(model, optimizer, site, local_steps=3, **keys)}


LOOPS = {"docom": with_optimizer, "gossip": with_gossip, "momentum": partial(with_gossip, outer_momentum=0.3)}


def parts_of(name, site):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)).double()
    start = torch.arange(sum(p.numel() for p in model.parameters()), dtype=torch.float64).cos()
    nn.utils.vector_to_parameters(start, model.parameters())
    return {"model": model, **LOOPS[name](model, site)}


def train(model, optimizer, site, last_step):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), (inputs[:, site.agent] > 0).long())
        loss.backward()
        return loss

    while site.step < last_step:
        inputs = (torch.arange(32, dtype=torch.float64).view(8, 4) ** 2 + site.step + site.agent).sin()
        optimizer.step(closure)
    return torch.cat([value.flatten() for value in model.parameters()]).tolist()
