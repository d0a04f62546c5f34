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
from thinwire.frontends.spread_state import SpreadState
from thinwire.sites.streams import KEPT_LINKS
from thinwire.teams.groups import Ranks
from thinwire.training.state import flatten
from thinwire.transport import spool

FOLDER = Path(sys.argv[1])
PLAN = json.loads(sys.argv[2])
RANK = int(os.environ["RANK"])
STEPS = 23


class Rounded(tw.Compressor):
    """Has a state, a length that varies and random draws. At `failing_rank` it raises an error."""

    fixed_length = False
    failing_rank = None

    def initial_state(self, context):
        return {"calls": torch.zeros(())}

    def encode(self, x, context):
        if self.failing_rank == RANK:
            raise tw.InputError("no such row")
        context.state["calls"] += 1
        kept = x[: len(x) - int(context.state["calls"]) % 3]
        return (kept * self.factors(context)[: len(kept)]).half().numpy().tobytes()

    def decode(self, data, context):
        kept = torch.frombuffer(bytearray(data), dtype=torch.half)
        return nn.functional.pad(kept, (0, context.size - len(kept))) / self.factors(context)

    def factors(self, context):
        return 1 + torch.rand(context.size, generator=context.generator(), dtype=context.dtype)

    def max_bytes(self, context):
        return 2 * context.size

    def delta(self, context):
        return 0.5


CASES = {
    "relay": (tw.Relay, {"local_steps": 3, "compressor": "sign-top-k:10%"}),
    "long relay": (tw.Relay, {"local_steps": 2, "compressor": "sign-top-k:10%", "error_decay": 0.0}),
    "relay with a lag": (tw.Relay, {"local_steps": 4, "compressor": "top-k:10%", "lag": 2}),
    "gossip": (tw.Gossip, {"local_steps": 3, "outer_momentum": 0.3, "personal": "2.bias"}),
    "own gossip": (tw.Gossip, {"local_steps": 3, "compressor": Rounded()}),
    "own relay": (tw.Relay, {"local_steps": 3, "compressor": Rounded(), "outer_lr": 1.0}),
}
if not PLAN["over_tls"]:  # at real sites a round is applied when it arrives, which varies
    CASES["gossip with a lag"] = (tw.Gossip, {"local_steps": 3, "lag": 2})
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
        states = self.rounds._part._rounds._states.values()
        return sum(value.numel() for s in states for value in flatten(s).values())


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
        return loop.finish() | {"kept": kept, "saved": saved[1]["rounds"], "bytes": loop.rounds.bytes_sent}


def fail_at_the_last_rank():
    """Return the error that this rank meets if that one's compressor raises one."""
    with site() as ours:
        loop = Loop("own relay", ours)
        Rounded.failing_rank = ranks[-1]
        try:
            loop.train_to(3)
        except tw.InputError as error:
            return str(error)


def links_kept_by_all():
    """Return the links in a state that is collected while the site's last rank has a round under way on "north"."""
    ours = {"links": {KEPT_LINKS: ["south"] if ranks[-1] == RANK else ["north", "south"]}, "buckets": {}}
    whole = SpreadState(Ranks(group).together, owner_of=None, bucket_of_stream={}).collect(ours)
    return whole and whole["links"][KEPT_LINKS]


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
if PLAN["is_uneven"]:
    found = {"kept links": links_kept_by_all(), "error": fail_at_the_last_rank()}
else:
    found = {case: train(case) for case in CASES}
if PLAN["over_tls"]:
    found |= {f"rejoined {case}": rejoin(case) for case in ("relay", "gossip")}
torch.save(found, FOLDER / f"{RANK}.pt")
dist.destroy_process_group()
