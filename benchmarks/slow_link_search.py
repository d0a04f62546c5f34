"""The search behind two contenders of `slow_link.py`, in the simulator and on 10,000 training images.

    python benchmarks/slow_link_search.py local-gossip|local-relay MINUTES SEED

It looks for the least time until every agent has 90%, by a model of ten hosts that share two cores.
"""

import math
import sys

import optuna
import torch
from measure import instance_of

import thinwire as tw
from thinwire.training.run import Run

START = {"local_steps": 4, "batch_size": 33, "share": 5.6, "momentum": 0.42, "reach": 0.37, "warmup": 47}
START |= {"decay_at": 42, "decay": 0.32, "consensus_step": 0.82, "outer_momentum": 0.61}
RELAY_START = {"local_steps": 1, "batch_size": 112, "share": 4.0, "momentum": 0.7, "reach": 2.0, "warmup": 3}
RELAY_START |= {"error_decay": 0.95, "keep": 0.0, "outer_lr": 1.5}
SECONDS_OF_A_ROUND = {"local-gossip": 13e-3, "local-relay": 20e-3}


def seconds(steps, method, sent):
    """The cores' time and the link's overlap in part. The costs of a step and a round are from a profile."""
    own = steps * (2.5e-3 + 2.5e-5 * method.batch_size + SECONDS_OF_A_ROUND[method.name] / method.local_steps)
    return ((5 * own) ** 3 + (own + 1.15 * sent * 8 / 2e6) ** 3) ** (1 / 3)


def suggest_gossip(trial):
    """`reach` is how far a round's steps go in all, and the schedule is counted in rounds."""
    H, momentum = trial.suggest_int("local_steps", 2, 6), trial.suggest_float("momentum", 0, 0.8)
    lr = tw.Schedule(
        value=trial.suggest_float("reach", 0.2, 1, log=True) / H * (1 - momentum),
        warmup=H * trial.suggest_int("warmup", 5, 55),
        decay_at=[H * trial.suggest_int("decay_at", 20, 80)],
        decay=trial.suggest_float("decay", 0.2, 0.8),
    )
    return tw.LocalGossip(
        lr=lr,
        local="momentum",
        momentum=momentum,
        local_steps=H,
        batch_size=trial.suggest_int("batch_size", 24, 128, log=True),
        compressor=f"sign-top-k:{trial.suggest_float('share', 3, 12, log=True):.2g}%,dct",
        consensus_step=trial.suggest_float("consensus_step", 0.5, 1),
        outer_momentum=trial.suggest_float("outer_momentum", 0, 0.7),
    )


def suggest_relay(trial):
    H = trial.suggest_int("local_steps", 1, 3)
    momentum = trial.suggest_float("momentum", 0, 0.9)
    reach = trial.suggest_float("reach", 0.3, 6, log=True)
    return tw.LocalRelay(
        lr=tw.Schedule(value=reach / H * (1 - momentum), warmup=H * trial.suggest_int("warmup", 1, 20)),
        local="momentum",
        momentum=momentum,
        local_steps=H,
        batch_size=trial.suggest_int("batch_size", 24, 128, log=True),
        compressor=f"sign-top-k:{trial.suggest_float('share', 0.5, 10, log=True):.2g}%,dct",
        outer_lr=trial.suggest_float("outer_lr", 0.7, 4, log=True),
        error_decay=trial.suggest_float("error_decay", 0.7, 1),
        keep=trial.suggest_float("keep", 0, 0.3),
    )


SEARCHES = {
    "local-gossip": (
        suggest_gossip,
        [START, START | {"local_steps": 3}, START | {"share": 8, "consensus_step": 0.95, "warmup": 30, "decay_at": 32}],
    ),
    "local-relay": (suggest_relay, [RELAY_START, RELAY_START | {"reach": 1.0}, RELAY_START | {"share": 2.0}]),
}
"""For each method, how it draws a trial's settings, and its first trials."""


def cost(method, instance, inputs, labels, most=22):
    def accuracy(x, rows):
        model = instance.objective.replica.model_at(x, torch.zeros(0))
        return (model(inputs[:rows]).argmax(1) == labels[:rows]).float().mean().item()

    run = Run(instance.prepare(method), instance)
    best = 0.0
    while not run.divergence:
        run.advance(pause_every=10 * math.ceil(method.local_steps / 2))
        spent = seconds(run.step, method, run.counts()["bytes"] / 10)
        best = max(best, first := accuracy(run.x[0], 2000))
        if first > 0.89 and all(accuracy(x, 10_000) >= 0.9 for x in run.x):
            return spent
        if spent > most or (spent > most / 2 and best < 0.7):
            break
    return most + 100 * max(0.9 - best, 0)


if __name__ == "__main__":
    instance, _ = instance_of("mnist", 10, "by-class", {"name": "mlp"}, {"name": "local-gossip", "lr": 0.1})
    shards = [instance.task.train.take(agent, slice(0, 1000)) for agent in range(10)]
    inputs, labels = (torch.stack(parts, 1).flatten(0, 1) for parts in zip(*shards, strict=True))
    suggest, first_trials = SEARCHES[sys.argv[1]]
    minutes, seed = map(int, sys.argv[2:])
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=4))
    for settings in first_trials:
        study.enqueue_trial(settings)
    with torch.no_grad():
        study.optimize(lambda trial: cost(suggest(trial), instance, inputs, labels), timeout=60 * minutes)
    print(f"{study.best_value:.1f} s with {suggest(optuna.trial.FixedTrial(study.best_params))!r}")
