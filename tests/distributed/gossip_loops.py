"""Training loops with `tw.Gossip`. Each rank runs the scenarios that its arguments name, and saves what they give."""

import copy
import io
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = os.environ.get("GOSSIP_DEVICE", "cpu")
STEPS, LR = 14, 0.02
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, LR, weight_decay=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, LR, 0.9, weight_decay=0.1),
}
CASES = {
    "defaults": ("adamw", {"local_steps": 3}),
    "lag": ("adamw", {"local_steps": 3, "lag": 2, "outer_momentum": 0.4}),
    "lag of a whole round": ("momentum", {"local_steps": 2, "lag": 3}),
    "no tracking": ("momentum", {"local_steps": 4, "tracking": False, "outer_momentum": 0.5, "consensus_step": 0.7}),
    "random positions": ("momentum", {"local_steps": 2, "compressor": "rand-k:30%,per-tensor"}),
}


class Network(nn.Module):
    """With tied weights, a frozen layer, an adapter beside it, BatchNorm, and over 1,000 trained parameters."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten())
        self.frozen, self.adapter = nn.Linear(12, 30).requires_grad_(False), nn.Linear(12, 30, bias=False)
        self.first, self.second, self.head = nn.Linear(30, 30), nn.Linear(30, 30), nn.Linear(30, 3)
        self.second.weight = self.first.weight

    def forward(self, images):
        features = self.image(images)
        return self.head(self.second(self.first(self.frozen(features) + self.adapter(features)).tanh()))


def make_model(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return Network().to(dtype)


def shard(site):
    generator = torch.Generator().manual_seed(site)
    return site + torch.randn(12, 2, 3, 3, generator=generator, dtype=torch.float64), torch.arange(12) % (2 + site % 2)


def loss_of(model, site=RANK):
    inputs, labels = shard(site)
    return F.cross_entropy(model(inputs.to(DEVICE, next(model.parameters()).dtype)), labels.to(DEVICE))


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).cpu()


def plain_steps(model, optimizer, steps=STEPS):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def set_up(case="defaults", model=None, **more):
    model = (model or make_model(RANK)).to(DEVICE)  # all must start from rank 0's weights
    optimizer = OPTIMIZERS[CASES[case][0]](model.parameters())
    return model, optimizer, tw.Gossip(model, optimizer, "path", **CASES[case][1] | more)


def outcome(model, gossip):
    own = weights(model)
    gossip.finish()
    return {"own": own, "mean": copy.deepcopy(model).cpu().state_dict(), "bytes": gossip.bytes_sent}


def trained(case="defaults", loop=plain_steps, **more):
    model, optimizer, gossip = set_up(case, **more)
    loop(model, optimizer)
    return outcome(model, gossip)


def resumed(case, stop):
    model, optimizer, gossip = set_up(case)
    plain_steps(model, optimizer, stop)
    torch.save([optimizer.state_dict(), gossip.state_dict()], file := io.BytesIO())
    model, optimizer, gossip = set_up(case)
    file.seek(0)
    for part, saved in zip((optimizer, gossip), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    plain_steps(model, optimizer, STEPS - stop)
    return outcome(model, gossip)


def exact():
    found = {case: trained(case) for case in CASES}
    found |= {f"{case}, resumed at {stop}": resumed(case, stop) for case in CASES for stop in (0, 6, 7)}
    with patch("thinwire.exchange.buckets.BUCKET", 512):
        found["lag, in buckets"] = trained("lag", model=make_model().to(memory_format=torch.channels_last))
        found["lag, in buckets, resumed at 7"] = resumed("lag", 7)
    return found | {"lag, offloaded": trained("lag", offload=True)}


def with_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    for step in range(STEPS):
        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)


def accumulating(model, optimizer):
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            (loss_of(model) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()


def compiled(model, optimizer):
    plain_steps(torch.compile(model, backend="aot_eager"), optimizer)


def scaled(model, optimizer, overflow_at=None):
    scaler = torch.amp.GradScaler(DEVICE)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (torch.inf if (RANK, step) == overflow_at else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


def skipping(model, optimizer):
    """As `scaled` should be if rank 1 overflows at the end of a round."""
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        if (RANK, step) == (1, 3):
            optimizer.zero_grad()
        optimizer.step()


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def fused(parameters):
    return torch.optim.AdamW(parameters, LR, weight_decay=0.1, fused=True)


def with_optimizer(make, loop=plain_steps):
    model = make_model().to(DEVICE)
    gossip = tw.Gossip(model, optimizer := make(model.parameters()), "path", **CASES["defaults"][1])
    loop(model, optimizer)
    return outcome(model, gossip)


def in_bfloat16(weights_too):
    model, optimizer, gossip = set_up(model=make_model(dtype=torch.bfloat16 if weights_too else torch.float32))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, total_steps=60)
    for _ in range(60):
        optimizer.zero_grad()
        with nullcontext() if weights_too else torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        scheduler.step()
    return outcome(model, gossip) | {"loss": loss.item()}


def loops():
    """Those that are named "the same" must give what `defaults` gives."""
    same = {
        "closure": trained(loop=with_closure),
        "accumulation": trained(loop=accumulating),
        "scaler": trained(loop=scaled),
        "fused": with_optimizer(fused, scaled),
        "subclass": with_optimizer(lambda p: Subclass(p, LR, weight_decay=0.1)),
        "compiled": trained(loop=compiled),
    }
    return {
        "the same": same,
        "overflow": trained("no tracking", lambda *parts: scaled(*parts, overflow_at=(1, 3))),
        "overflow, tracking": trained(loop=lambda *parts: scaled(*parts, overflow_at=(1, 2))),
        "overflow, fused": with_optimizer(fused, lambda *parts: scaled(*parts, overflow_at=(1, 2))),
        "skipped": trained("no tracking", skipping),
        "autocast": in_bfloat16(False),
        "bfloat16": in_bfloat16(True),
    }


def surprises():
    def two_optimizers():
        model = make_model()
        first, second = (torch.optim.SGD(part.parameters(), LR) for part in (model.first, model.head))
        for optimizer in (first, second):
            tw.Gossip(model, optimizer)
        plain_steps(model, first, 2)
        second.step()
        return model.first.weight.detach()

    def without_steps():
        model, _, gossip = set_up()
        nn.init.constant_(model.head.weight, RANK)
        gossip.finish()
        return weights(model)

    def finished_early():
        model = make_model()
        gossip = tw.Gossip(model, optimizer := torch.optim.SGD(model.parameters(), LR), "path", local_steps=4, lag=2)
        plain_steps(model, optimizer, 4)
        gossip.finish()
        optimizer.param_groups[0]["lr"] = 0
        plain_steps(model, optimizer, 3)
        return weights(model)

    def replaced():
        model, optimizer, old = set_up()
        new = tw.Gossip(model, optimizer, "path")
        plain_steps(model, optimizer)
        return old.bytes_sent, new.bytes_sent

    found = {work.__name__: work() for work in (two_optimizers, without_steps, finished_early, replaced)}
    # The others train on while rank 1 has yet to send its round, and end before it does. It must still get theirs.
    model, optimizer, _ = set_up("lag")
    plain_steps(model, optimizer, 2 if RANK == 1 else 4)
    Path(sys.argv[1], f"done-{RANK}").touch()
    if RANK == 1:
        while len(list(Path(sys.argv[1]).glob("done-*"))) < SIZE:
            time.sleep(0.05)
        time.sleep(3)
        plain_steps(model, optimizer, 3)
    return found


def message_of(work):
    try:
        work()
    except (tw.InputError, tw.RunError) as error:
        return str(error)


def refusals():
    def unfreeze():
        model, optimizer, _ = set_up()
        model.frozen.requires_grad_(True)
        plain_steps(model, optimizer)

    def wrap_later():
        model, optimizer, _ = set_up()
        plain_steps(DistributedDataParallel(model), optimizer)

    def load(change, case="defaults"):
        gossip = set_up()[2]
        set_up(case)[2].load_state_dict(gossip.state_dict() | change)

    def spoil():
        model, optimizer, gossip = set_up()
        plain_steps(model, optimizer, 1)
        nn.init.constant_(model.head.bias, torch.nan if RANK == 1 else 0)
        gossip.finish()

    def sparse():
        model = nn.Embedding(3, 2, sparse=True)
        tw.Gossip(model, optimizer := torch.optim.SparseAdam(model.parameters()))
        model(torch.tensor([0])).sum().backward()
        optimizer.step()

    dist.init_process_group("gloo", f"file://{os.environ['THINWIRE_STORE']}-group", rank=RANK, world_size=SIZE)
    found = {
        "DistributedDataParallel": lambda: set_up(model=DistributedDataParallel(make_model())),
        "keep a framework from adding it": wrap_later,
        "was unfrozen": unfreeze,
        "ranks differ in local_steps": lambda: set_up(local_steps=1 + RANK),
        "Each must load its own": lambda: load({"site": 0}),
        "All must load the same step": lambda: load({"step": RANK, "rounds": {}}),
        "outer_momentum was 0.0 and is now 0.4": lambda: load({}, "lag"),
        "one gradient a step": lambda: with_optimizer(torch.optim.LBFGS, with_closure),
        "sparse gradients": sparse,
        "rank 1's weights or gradients are not finite": spoil,
    }
    found = {words: message_of(work) for words, work in found.items()}
    dist.destroy_process_group()
    return found


def mistakes():
    """Rank 1 makes each mistake, and all three ranks are its neighbours."""

    def flat(model):
        return torch.cat([value.flatten() for value in model.state_dict().values()])

    def layered():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)
        model.unused = nn.Parameter(torch.linspace(0.1, 0.7, 50))
        return model

    def bad_statistics():
        gossip = tw.Gossip(model := layered(), optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        model(torch.eye(2) * (1 + RANK))[0].sum().backward()
        optimizer.step()
        model.teacher.data += RANK
        model[1].running_mean.fill_(torch.nan if RANK == 1 else RANK)
        return gossip.finish(), model.state_dict(), layered().unused.detach()

    def large_steps(with_gossip, refuse_wild=True):
        model, lr = layered(), 100.0 if RANK == 1 else 0.1
        if with_gossip:
            optimizer = torch.optim.SGD(model.parameters(), lr=lr)
            tw.Gossip(model, optimizer, local_steps=2, refuse_wild=refuse_wild)
        else:
            optimizer = tw.Optimizer(model, tw.ChocoSGD(lr=0.1, compressor="none"), "ring", refuse_wild=refuse_wild)
            optimizer.param_groups[0]["lr"] = lr

        def train():
            for _ in range(2):
                optimizer.step(lambda: (model.zero_grad(), model(torch.eye(2))[0].sum().backward()))

        return message_of(train), float(flat(model).abs().max())

    def large_last_step():
        optimizer = tw.Optimizer(model := layered(), tw.LocalGossip(lr=0.1, local_steps=5), "ring")
        optimizer.param_groups[0]["lr"] = 100.0 if RANK == 1 else 0.1
        optimizer.step(lambda: model(torch.eye(2))[0].sum().backward())
        optimizer.mean_model()

    steps = {(front, refuses): large_steps(front, refuses) for front in (True, False) for refuses in (True, False)}
    return {"statistics": bad_statistics(), "steps": steps, "last step": message_of(large_last_step)}


def groups():
    """Ranks 0 and 2 are one site, which sees the mean of their losses, and rank 1 is the other."""
    dist.init_process_group("gloo", f"file://{os.environ['THINWIRE_STORE']}-groups", rank=RANK, world_size=SIZE)
    group = [dist.new_group([0, 2]), dist.new_group([1])][RANK % 2]

    def make():
        model = DistributedDataParallel(make_model(RANK).to(DEVICE).eval(), process_group=group)
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        return model, optimizer, tw.Gossip(model, optimizer, group=group, **CASES["lag"][1])

    model, optimizer, gossip = make()
    plain_steps(model, optimizer, 7)
    saved = copy.deepcopy([optimizer.state_dict(), gossip.state_dict()])
    gossip.finish()
    model, optimizer, gossip = make()
    optimizer.load_state_dict(saved[0])
    gossip.load_state_dict(saved[1])
    plain_steps(model, optimizer, STEPS - 7)
    found = outcome(model.module, gossip)
    dist.destroy_process_group()
    return found


def unlike():
    """The sites differ in their weights, and in the shapes of their heads."""
    torch.manual_seed(RANK)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1 + RANK)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gossip = tw.Gossip(model, optimizer, weight=10**RANK, personal=["2.*", "3.*"])
    model(torch.randn(8, 2, dtype=torch.float64)).square().mean().backward()
    before = model[1].weight.grad.clone(), model[3].weight.grad.clone()
    optimizer.step()
    factors = [float(model[place].weight.grad.norm() / old.norm()) for place, old in zip((1, 3), before, strict=True)]
    own = copy.deepcopy(model.state_dict())
    gossip.finish()
    sums = gossip.pool({"rank": RANK, "ones": torch.ones(2), f"only {RANK}": 0.5})
    return {"factors": factors, "own": own, "mean": model.state_dict(), "sums": dict(sums), "sites": sums.sites}


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    torch.backends.cudnn.deterministic = True
    torch.save({name: globals()[name]() for name in names}, f"{folder}/{RANK}.pt")
