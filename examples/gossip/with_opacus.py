"""A differentially private loop: Opacus clips and adds noise, and `Gossip` sees only what comes of that.

torchrun --nproc-per-node 2 examples/gossip/with_opacus.py
"""

import os

import torch
import torch.nn.functional as F
from digits import SITE, SITES, own_rows, report
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch.utils.data import DataLoader

import thinwire as tw

EPSILON = 8.0
DELTA = 1e-4
EPOCHS = 20
BATCHES_IN_AN_EPOCH = 5  # the same at every site, so that all take the same number of steps


def make_randomness_secret():
    """Fill the 624 words of PyTorch's generator from the operating system. A seed of 32 bits could be guessed."""
    state = torch.get_rng_state()
    state[24 : 24 + 624 * 8] = torch.frombuffer(bytearray(os.urandom(624 * 8)), dtype=torch.uint8)
    torch.set_rng_state(state)


model = torch.nn.Linear(64, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
rows = own_rows()
loader = DataLoader(rows, batch_size=-(-len(rows) // BATCHES_IN_AN_EPOCH))
noise = get_noise_multiplier(
    target_epsilon=EPSILON, target_delta=DELTA, sample_rate=1 / len(loader), epochs=EPOCHS, accountant="prv"
)

# Opacus goes first. `Gossip` then finds the optimizer inside its wrapper, which gets only noisy gradients.
engine = PrivacyEngine(accountant="prv")
model, optimizer, loader = engine.make_private(
    module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=noise, max_grad_norm=1.0
)
gossip = tw.Gossip(model, optimizer, tw.ring(SITES), local_steps=2)
make_randomness_secret()  # last, so that nothing seeds it again

for _ in range(EPOCHS):
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

gossip.finish()
report(model, gossip)
if SITE == 0:
    print(f"spent ε = {engine.get_epsilon(DELTA):.2f} at δ = {DELTA}")
