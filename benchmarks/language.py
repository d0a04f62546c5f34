"""Local gossip against DiLoCo and all-reduce, with a character transformer on a text of your choice.

    python benchmarks/language.py TEXT [--steps 1000]

Each contender is tuned over its grid with one seed, and its best setting then runs with three others. The grids of
DiLoCo and of local gossip are of one size. The text should have about a million characters.
"""

import argparse
import math
import statistics
from itertools import product
from pathlib import Path

import torch
from language_model import Transformer, cut, loss

import thinwire as tw
from thinwire.data.text import read_text
from thinwire.methods.local import LocalMethod
from thinwire.teams.cluster import Cluster
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.tasks import make_task
from thinwire.transport.collectives import Collectives

AGENTS, TUNING_SEED, SEEDS = 8, 100, (0, 1, 2)
RATES = (6e-3, 1e-2, 1.5e-2)


class Cosine(tw.Schedule):
    """After the warm-up, it falls to a tenth."""

    steps: int

    def factor(self, t):
        progress = max(0, t - self.warmup) / (self.steps - self.warmup)
        return super().factor(t) * (0.55 + 0.45 * math.cos(math.pi * progress))


class AllReduce(LocalMethod):
    family = "server"

    def init(self, x, objective, network):
        return tw.State(x=x[0].clone(), **self.moments(x[0]))

    def step(self, s, t, objective, network):
        s.x -= self.lr(t) * self.local_update(s, network.average(objective.gradient(s.x, t)), t)


def gossip(local_steps):
    return [{"local_steps": local_steps, "tracking": False, "outer_momentum": mu} for mu in (0.3, 0.5, 0.6)]


DILOCO = [{"local_steps": 25, "outer_momentum": mu, "outer_lr": nu} for mu, nu in ((0.3, 1.2), (0.5, 1), (0.7, 0.8))]
CONTENDERS = {
    "DiLoCo": (tw.FedAvg, DILOCO),
    "local gossip, H = 10": (tw.LocalGossip, gossip(10)),
    "local gossip, H = 20": (tw.LocalGossip, gossip(20)),
    "all-reduce": (AllReduce, [{}]),
}


def train(data, steps, seed, kind, lr, **keys):
    """The mean model's held-out loss, and the MB that an agent sends. It skips `tw.run`'s passes over all windows."""
    characters, shards, (inputs, targets) = data
    schedule = Cosine(value=lr, warmup=steps // 20, steps=steps)
    method = kind(lr=schedule, local="adamw", decays=(0.9, 0.99), weight_decay=0.01, batch_size=8, **keys)
    torch.manual_seed(seed)
    task = make_task(tw.Problem(Transformer(characters), loss, shards), Collectives(), seed, torch.float32)
    instance = Instance(task, tw.ring(AGENTS), RunSettings(steps=steps), seed, Cluster())
    run = Run(instance.prepare(method), instance)
    while not run.is_over:
        run.advance()
    # A server's methods are charged for a ring all-reduce, in which a host sends nearly twice its message.
    copies = 2 * (AGENTS - 1) / AGENTS if method.family == "server" else 1
    with torch.no_grad():
        held_out = math.inf if run.divergence else loss(run.model()(inputs), targets).item()
    return held_out, copies * run.counts()["bytes"] / AGENTS / 1e6


def tune(data, steps, name, kind, grid):
    tried = []
    for lr, keys in product(RATES, grid):
        tried.append((train(data, steps, TUNING_SEED, kind, lr, **keys)[0], {"lr": lr, **keys}))
        print(f"tuning {name}: {tried[-1][0]:.3f} with {tried[-1][1]}", flush=True)
    return min(tried, key=lambda pair: pair[0])[1]


def report(data, steps, name, kind, keys):
    losses, megabytes = zip(*(train(data, steps, seed, kind, **keys) for seed in SEEDS), strict=True)
    each = ", ".join(f"{value:.3f}" for value in losses)
    print(f"{name}: {statistics.mean(losses):.3f} ({each}) for {megabytes[0]:.3g} MB, with {keys}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    asked = parser.parse_args()
    setting = cut(read_text(asked.text), AGENTS), asked.steps
    for name, (kind, grid) in CONTENDERS.items():
        best = tune(*setting, name, kind, grid)
        report(*setting, name, kind, best)
        if kind is tw.FedAvg:
            report(*setting, f"{name}, 16-bit", kind, best | {"compressor": "top-k:100%,16-bit"})
