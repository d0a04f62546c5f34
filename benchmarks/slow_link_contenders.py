"""The settings that `slow_link.py` races. `docs/performance.md` says how each was tuned."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


class Contender(NamedTuple):
    make: Callable
    """From a model and a graph or a site, to the module to call and its optimizer."""
    batch_size: int
    eval_every: int
    most_steps: int
    first_batch: int = 0
    rounds: float = 0
    """Per step, for the estimate of the time."""


def gossip(method):
    return lambda model, graph: (model, tw.Optimizer(model, method, graph))


def all_reduce(kind, rank=None, **settings):
    def make(model, graph=None):
        module = DistributedDataParallel(model)
        if rank:  # the hook allows no fewer than two uncompressed steps
            state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
            module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return module, kind(model.parameters(), **settings)

    return make


def schedule(value, *decay_at):
    return tw.Schedule(value=value, warmup=20, decay_at=decay_at, decay=0.55)


LEAN = {"consensus_step": 0.3, "tracker_consensus_step": 0.48, "beta": 0.035, "compressor": "sign-top-k:2%,dct"}
LEAN_BEER = {"consensus_step": 0.3, "tracker_consensus_step": 0.4, "compressor": "sign-top-k:2%,dct"}
PAPER = {"lr": 0.01, "consensus_step": 0.2, "beta": 0.01, "compressor": "top-k:5%"}

LOCAL = {"local": "momentum", "momentum": 0.68, "local_steps": 2, "outer_momentum": 0.7, "consensus_step": 0.91}
LOCAL |= {"lr": tw.Schedule(value=0.039, warmup=96, decay_at=[148], decay=0.74), "compressor": "sign-top-k:7.6%,dct"}

RELAY = {"local": "momentum", "momentum": 0.75, "lr": 0.32, "local_steps": 1, "compressor": "sign-top-k:1.8%,dct"}
RELAY |= {"outer_lr": 2.15, "error_decay": 0.98, "keep": 0.005}

CONTENDERS = {
    "local-relay": Contender(gossip(tw.LocalRelay(**RELAY)), 121, 5, 300, rounds=5),
    "local-gossip": Contender(gossip(tw.LocalGossip(**LOCAL)), 61, 10, 800, rounds=0.5),
    "docom": Contender(gossip(tw.DoCoM(lr=schedule(0.16, 220, 300), **LEAN)), 64, 20, 800, first_batch=7000, rounds=2),
    "beer": Contender(gossip(tw.BEER(lr=schedule(0.11, 300), **LEAN_BEER)), 128, 20, 1000, rounds=1),
    "ddp": Contender(all_reduce(torch.optim.SGD, lr=1.0, momentum=0.8), 112, 5, 100),
    "powersgd": Contender(all_reduce(torch.optim.SGD, rank=2, lr=1.0, momentum=0.8), 112, 5, 200),
    # Not a race: this compares the interface's count with thinwire's, in the paper's setting.
    "docom-paper": Contender(gossip(tw.DoCoM(**PAPER)), 16, 20, 20, rounds=2),
}
