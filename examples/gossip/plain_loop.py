"""An ordinary AdamW loop, with one site per process.

torchrun --nproc-per-node 4 examples/gossip/plain_loop.py
"""

import torch
import torch.nn.functional as F
from digits import SITES, batches, make_model, report

import thinwire as tw

STEPS = 600

model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
gossip = tw.Gossip(model, optimizer, tw.ring(SITES), local_steps=10)

for inputs, targets in batches(STEPS):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), targets).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    scheduler.step()

gossip.finish()
report(model, gossip)
