"""Accelerate, with accumulation and mixed precision, and one site per process.

pip install ".[accelerate]"
torchrun --nproc-per-node 4 examples/gossip/with_accelerate.py
"""

import os

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from digits import SITES, batches, make_model, report

import thinwire as tw

model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
gossip = tw.Gossip(model, optimizer, tw.ring(SITES), local_steps=10)
for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or Accelerate would wrap all sites in DDP
    os.environ.pop(name, None)

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model, optimizer, loader = accelerator.prepare(model, optimizer, batches(1200))
accelerator.register_for_checkpointing(gossip)  # for save_state and load_state

for inputs, targets in loader:
    with accelerator.accumulate(model):
        accelerator.backward(F.cross_entropy(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()

gossip.finish()
report(accelerator.unwrap_model(model, keep_fp32_wrapper=False), gossip)
