"""The relay and local gossip against SparseLoCo, DiLoCo and all-reduce, with a character transformer.

    python benchmarks/language.py TEXT [--steps 1000] [--only NAME ...]

Each contender gets six tries with one seed: three learning rates, and then three other settings at the best of those.
Its best try then runs with three other seeds, and unchanged in its further cases. The text should have about a million
characters.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from language_model import Transformer, cut, loss
from sparse_loco import SparseLoCo

import thinwire as tw
from thinwire.data.text import read_text
from thinwire.methods.local import LocalMethod
from thinwire.teams.cluster import Cluster
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.tasks import make_task
from thinwire.transport.collectives import Collectives

TUNING_SEED = 100
SEEDS = (0, 1, 2)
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
        self.local_step(s, network.average(objective.gradient(s.x, t)), t)


class Contender(NamedTuple):
    kind: type
    first_try: dict
    changes: list[dict]
    """The three further tries."""
    cases: tuple[dict, ...] = ()


SIXTEEN = {"agents": 16}
CONTENDERS = {
    "relay": Contender(
        tw.LocalRelay,
        {},
        [{"outer_lr": 2.0}, {"outer_lr": 3.0}, {"keep": 0.5}],
        ({"lag": 2}, SIXTEEN),
    ),
    "sparseloco": Contender(
        SparseLoCo,
        {"local_steps": 5, "share": 0.015, "outer_lr": 0.4},
        [{"outer_lr": 0.3}, {"outer_lr": 0.55}, {"local_steps": 10, "share": 0.035, "outer_lr": 0.55}],
        (SIXTEEN,),
    ),
    "all-reduce": Contender(AllReduce, {}, [{"lr": 4e-3}, {"lr": 8e-3}, {"lr": 2e-2}], (SIXTEEN,)),
    "gossip": Contender(
        tw.LocalGossip,
        {"local_steps": 10, "tracking": False, "outer_momentum": 0.3},
        [{"outer_momentum": 0.15}, {"outer_momentum": 0.5}, {"outer_momentum": 0.6}],
    ),
    "diloco": Contender(
        tw.FedAvg,
        {"local_steps": 25, "outer_momentum": 0.5, "outer_lr": 1, "compressor": "top-k:100%,16-bit"},
        [{"outer_momentum": 0.3, "outer_lr": 1.2}, {"outer_momentum": 0.7, "outer_lr": 0.8}, {"outer_momentum": 0.3}],
    ),
}


def train(text, steps, seed, kind, lr, agents=8, lag=0, **keys):
    """Return the final model's held-out loss, and the MB that an agent sends.

    It skips `tw.run`'s passes over all windows. The relay's model is its shared point, as after `Relay.finish`.
    """
    characters, shards, (inputs, targets) = cut(text, agents)
    schedule = Cosine(value=lr, warmup=steps // 20, steps=steps)
    method = kind(lr=schedule, local="adamw", decays=(0.9, 0.99), weight_decay=0.01, batch_size=8, **keys)
    torch.manual_seed(seed)
    task = make_task(tw.Problem(Transformer(characters), loss, shards), Collectives(), seed, torch.float32)
    instance = Instance(task, tw.ring(agents), RunSettings(steps=steps), seed, Cluster(), tw.Conditions(delay=lag))
    run = Run(instance.prepare(method), instance)
    while not run.is_over:
        run.advance()
    if kind is tw.LocalRelay:
        run.state.x = run.state.shared.point
    # A server's methods are charged for a ring all-reduce, in which a host sends nearly twice its message.
    copies = 2 * (agents - 1) / agents if method.family == "server" else 1
    with torch.no_grad():
        held_out = math.inf if run.divergence else loss(run.model()(inputs), targets).item()
    return held_out, copies * run.counts()["bytes"] / agents / 1e6


def tune(text, steps, name, contender):
    """Return the best of the contender's six tries."""
    tried = []

    def best_after(tries):
        for keys in tries:
            held_out, _ = train(text, steps, TUNING_SEED, contender.kind, **keys)
            print(f"tuning {name}: {held_out:.3f} with {keys}", flush=True)
            tried.append((held_out, keys))
        return min(tried, key=lambda pair: pair[0])[1]

    best = best_after([contender.first_try | {"lr": lr} for lr in RATES])
    return best_after([best | change for change in contender.changes])


def report(text, steps, name, kind, keys):
    losses, megabytes = zip(*(train(text, steps, seed, kind, **keys) for seed in SEEDS), strict=True)
    each = ", ".join(f"{value:.3f}" for value in losses)
    print(f"{name}: {statistics.mean(losses):.3f} ({each}) for {megabytes[0]:.4g} MB, with {keys}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    asked = parser.parse_args()
    setting = read_text(asked.text), asked.steps
    for name in asked.only:
        contender = CONTENDERS[name]
        best = tune(*setting, name, contender)
        for case in ({}, *contender.cases):
            report(*setting, name, contender.kind, best | case)
