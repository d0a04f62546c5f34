"""One of two ranks that continue from `states/rank-R.pt`, where version 0.2.0 saved step 10.

Each prints its last weights, which `states/unbroken.json` has from that version.
"""

import json
import os
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import thinwire as tw

RANK = int(os.environ["RANK"])


def with_optimizer(model):
    return {"optimizer": tw.Optimizer(model, tw.DoCoM(lr=0.05, compressor="top-k:5"), tw.ring(2))}


def with_gossip(model, **keys):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return {"optimizer": optimizer, "gossip": tw.Gossip(model, optimizer, tw.ring(2), local_steps=3, **keys)}


LOOPS = {"docom": with_optimizer, "gossip": with_gossip, "late": partial(with_gossip, lag=2, outer_momentum=0.3)}


def parts_of(name):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2)).double()
    return {"model": model, **LOOPS[name](model)}


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), (inputs[:, RANK] > 0).long())
        loss.backward()
        return loss

    for step in steps:
        inputs = (torch.arange(32, dtype=torch.float64).view(8, 4) ** 2 + step + RANK).sin()
        optimizer.step(closure)
    return torch.cat([value.flatten() for value in model.state_dict().values()]).tolist()


if __name__ == "__main__":
    saved, found = torch.load(Path(__file__).with_name("states") / f"rank-{RANK}.pt", weights_only=True), {}
    for name in LOOPS:
        parts = parts_of(name)
        for key, part in parts.items():
            part.load_state_dict(saved[name][key])
        found[name] = train(parts["model"], parts["optimizer"], range(10, 20))
    print(json.dumps(found))
