"""A DDP-style training script on thinwire: one agent per process, each with its own digits.

    torchrun --nproc-per-node 4 examples/own_loop.py

Without torchrun it runs as one agent.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import thinwire as tw

STEPS = 600

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(rank)

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images, is_test = images.float() / 16, torch.arange(len(labels)) % 5 == 0
ours = ~is_test & (labels % world_size == rank)
inputs, targets = images[ours], labels[ours]

model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
optimizer = tw.Optimizer(model, tw.DoCoM(lr=0.1, compressor="top-k:5%"), tw.ring(world_size))
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def closure_on(rows):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs[rows]), targets[rows])
        loss.backward()
        return loss

    return closure


optimizer.start(closure_on(slice(None)))  # optional: a large first batch
for _ in range(STEPS):  # the same count at every site, however much data it has
    optimizer.step(closure_on(torch.randint(len(targets), (16,))))
    scheduler.step()

predictions = optimizer.mean_model()(images[is_test]).argmax(1)
if rank == 0:
    accuracy = (predictions == labels[is_test]).float().mean()
    print(f"test accuracy {accuracy:.1%}, after sending {optimizer.bytes_sent / 1e6:.1f} MB")
if world_size > 1:
    dist.destroy_process_group()
