"""One of two ranks that continue from `optimizer/rank-R.pt`, where the first release saved step 10.

Each prints its last weights, which `optimizer/unbroken.json` has from that release.
"""

import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from parts import Neglected, Normalised

import thinwire as tw

RANK = int(os.environ["RANK"])
METHODS = {
    "docom": tw.DoCoM(lr=0.05, compressor=Neglected()),
    "adamw": tw.ChocoSGD(lr=0.01, local="adamw", weight_decay=0.1, compressor="sign"),
    "cedas": tw.CEDAS(lr=0.05, alpha=0.2, compressor="rand-k:50%"),
}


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
    saved, found = torch.load(Path(__file__).with_name("optimizer") / f"rank-{RANK}.pt", weights_only=True), {}
    for name, method in METHODS.items():
        model = Normalised(4, 2).double()
        optimizer = tw.Optimizer(model, method, tw.ring(2))
        model.load_state_dict(saved[name]["model"])
        optimizer.load_state_dict(saved[name]["optimizer"])
        found[name] = train(model, optimizer, range(10, 20))
    print(json.dumps(found))
