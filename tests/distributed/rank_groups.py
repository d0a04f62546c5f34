"""One rank's loops for `test_groups.py`: FOLDER PLAN. The plan is JSON, and says which ranks form which site."""

import copy
import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.exchange import buckets
from thinwire.transport import spool

FOLDER = Path(sys.argv[1])
PLAN = json.loads(sys.argv[2])
RANK = int(os.environ["RANK"])
STEPS = 23
CASES = {
    "relay": (tw.Relay, {"local_steps": 3, "compressor": "sign-top-k:10%"}),
    "long relay": (tw.Relay, {"local_steps": 2, "compressor": "sign-top-k:10%", "error_decay": 0.0}),
    "relay with a lag": (tw.Relay, {"local_steps": 4, "compressor": "top-k:10%", "lag": 2}),
    "gossip": (tw.Gossip, {"local_steps": 3, "outer_momentum": 0.3, "personal": "2.bias"}),
}
buckets.BUCKET = 512  # so that the model has three, which cut through parameters and shards
spool.LARGE = 1024


class Loop:
    """Each site has its own 12 rows, which its ranks share out. No size of the model can be halved."""

    def __init__(self, case, site=None):
        torch.manual_seed(RANK if how == "whole" else ranks[0])
        layers = [nn.Linear(7, 33), nn.Linear(33, 31), nn.Linear(31, 1), nn.Linear(1, 3)]
        self.model = nn.Sequential(*layers).double()
        self.model[1].bias.requires_grad_(False)
        self.model[2].bias.data.zero_()
        self.model.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.runner = self.model
        if how == "sharded":
            mesh = DeviceMesh.from_group(group, "cpu")
            for module in (*layers[:2], self.model):
                fully_shard(module, mesh=mesh)
        elif how == "ddp":
            self.runner = DistributedDataParallel(self.model, process_group=group)
        self.optimizer = torch.optim.AdamW(self.runner.parameters(), lr=0.003)
        kind, settings = CASES[case]
        given = self.runner if site else self.model
        self.rounds = kind(
            given, self.optimizer, site, group=None if how == "whole" else group, timeout=100, **settings
        )
        rows = torch.randn(12, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(agent))
        self.rows = rows[ranks.index(RANK) :: len(ranks)]

    def loss(self):
        return (self.runner(self.rows[:, :7]) - self.rows[:, 7:]).square().mean()

    def train_to(self, step, pause=0):
        while self.rounds.step < step:
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
            self.model.count = self.model.count + 1  # a new tensor
            time.sleep(pause)

    def finish(self):
        with torch.no_grad():
            self.loss()  # which leaves FSDP2 with whole parameters that are about to be stale
            sites = self.rounds.finish()
            sums = self.rounds.pool({"loss": self.loss() * len(self.rows), "rows": len(self.rows)})
        saved = self.model.state_dict().items()
        model = {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in saved}
        return {"model": model, "sites": sites, "sums": dict(sums), "step": self.rounds.step}

    def kept_values(self):
        """How many values of the rounds' state this rank holds now."""
        part = self.rounds._part
        if not part._rounds:
            return sum(len(values) // 8 for kept in part._shelf._kept.values() for values in kept)
        return sum(tensor.numel() for number in range(3) for tensor in part._rounds._kept_tensors(number))


def site():
    return tw.Site(FOLDER / "sites.toml", "ab"[agent], patience=20) if PLAN["over_tls"] else nullcontext()


def train(case):
    """Stop halfway, and go on from the saved states in new objects."""
    with site() as ours:
        loop = Loop(case, ours)
        loop.train_to(10)
        kept = loop.kept_values()
        with torch.no_grad():
            loop.loss()  # an evaluation, after which FSDP2 holds some parameters whole
        saved = copy.deepcopy([loop.optimizer.state_dict(), loop.rounds.state_dict()])
        loop.rounds.finish()
    with site() as ours:
        loop = Loop(case, ours)
        loop.optimizer.load_state_dict(saved[0])
        loop.rounds.load_state_dict(saved[1])
        loop.train_to(STEPS)
        assert not ours or ours.step == STEPS
        return loop.finish() | {"kept": kept}


def rejoin(case):
    """Each site in turn loses all that it has, and takes the other's model."""
    with site() as ours:
        loop = Loop(case, ours)
        loop.train_to([12, 30][agent])
    with site() as ours:
        loop = Loop(case, ours)
        joined_at = ours.step
        loop.train_to(50)
        return loop.finish() | {"joined_at": joined_at}


dist.init_process_group("gloo", f"file://{FOLDER}/group", rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
for number, (its_how, its_ranks) in enumerate(PLAN["sites"]):
    its_group = dist.new_group(its_ranks)
    if RANK in its_ranks:
        agent, how, ranks, group = number, its_how, its_ranks, its_group
found = {case: train(case) for case in CASES}
if PLAN["over_tls"]:
    found |= {f"rejoined {case}": rejoin(case) for case in ("relay", "gossip")}
torch.save(found, FOLDER / f"{RANK}.pt")
dist.destroy_process_group()
