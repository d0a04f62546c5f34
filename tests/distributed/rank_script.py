"""What each rank runs for `test_scripts.py`. Rank 0 saves what it found; without ranks, this is the simulator."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from methods.cases import CONTRACT
from objectives.zoo import Custom, call, make_zoo, rows_of
from torch import nn

import thinwire as tw
from thinwire.kernels import random
from thinwire.testing.problem import shards

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DOCOM = tw.DoCoM(lr=0.02, compressor="top-k:30%")


def half_precision(zoo):
    return zoo["plain"]._replace(model=copy.deepcopy(zoo["plain"].model).bfloat16())


def every_model():
    zoo, found = make_zoo(), {}
    for name, case in zoo.items():
        asked = []

        def shard(agent, case=case, asked=asked):
            asked.append(agent)
            return case.shards[agent]

        if RANK:  # all must start from rank 0's weights
            nn.init.zeros_(next(case.model.parameters()))
        methods = [DOCOM, tw.DetCGD2(batch_size=4, layerwise=True)] if name in ("dropout", "batch norm") else DOCOM
        problem = tw.Problem(case.model, case.loss, shard, agents=3, test=shard)
        result = tw.run(problem, methods, "path", steps=5, eval_every=5, worst_agent=name != "lenet5")
        found[name] = {"metrics": result.metrics, "weights": result.model.state_dict(), "asked": sorted(set(asked))}
    return found


def pooled_measures():
    """Each agent has one class, so nothing here can be had from one rank's rows."""
    inputs = torch.randn(3, 40, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    data = [
        (x[: 40 - 9 * agent] + agent / 2, torch.full((40 - 9 * agent,), agent % 2)) for agent, x in enumerate(inputs)
    ]
    options = {"l2": 0.1, "metrics": ["auc", "f1"], "class_weight": "balanced", "optimum": "solve"}
    problem = tw.Problem("softmax", None, data, test=data[::-1], **options)
    result = tw.run(
        problem, DOCOM, "path", steps=50, eval_every=2, dtype="float64", callback=lambda row: row["step"] == 4
    )
    return result.metrics, result.summary["methods"]["docom"]["runs"][0]["assessment"]


def one_rank_diverges():
    inputs = [torch.full((4, 1), value) for value in (0.1, 0.1, 1e15)]
    problem = tw.Problem(nn.Linear(1, 1), F.mse_loss, [(x, 0 * x) for x in inputs])
    result = tw.run(problem, [tw.DSGD(lr=1.0), tw.DSGD(lr=1e-32, label="careful")], "path", steps=60, eval_every=60)
    return [entry["runs"][0].get("message", "finished") for entry in result.summary["methods"].values()]


def states_of_different_steps():
    optimizer = tw.Optimizer(nn.Linear(1, 1), DOCOM, "ring")
    state = optimizer.state_dict()
    state["thinwire"]["step"] = RANK
    try:
        optimizer.load_state_dict(state)
    except tw.InputError as error:
        return str(error)


def linear_loop(method, prepare, steps=50):
    """How far apart the ranks' weights end, and rank 0's, or else the refusal."""
    model = nn.Linear(2, 1, bias=False)
    try:
        optimizer = tw.Optimizer(model, method, "ring")
        call = prepare(model, optimizer) or model

        def closure():
            optimizer.zero_grad()
            (loss := 0 * call(torch.ones(2)).sum()).backward()
            return loss

        for step in range(steps):
            optimizer.step(closure)
            if step == 3 and method.family == "server":
                nn.init.constant_(model.weight, RANK)
        return optimizer.mean_model().weight.tolist(), model.weight.tolist()
    except (tw.InputError, tw.RunError) as error:
        return str(error)


def loops_that_go_wrong():
    def load_later(model, optimizer):
        nn.init.constant_(model.weight, 5 + RANK)

    def wrap_later(model, optimizer):
        return nn.parallel.DistributedDataParallel(model)

    store = dist.FileStore(os.environ["THINWIRE_STORE"] + "-ddp", SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    found = {"loaded later": linear_loop(DOCOM, load_later), "wrapped later": linear_loop(DOCOM, wrap_later)}
    found["edited under a server"] = linear_loop(tw.EF21(lr=0.1), lambda *_: None)
    try:
        tw.Optimizer(wrap_later(nn.Linear(2, 1), None), DOCOM, "ring")
    except tw.InputError as error:
        found["wrapped"] = str(error)
    return found


def bad_row_at_the_last_rank():
    inputs = torch.ones(3, 4, 2)
    inputs[2, 3, 1] = torch.nan
    try:
        tw.run(tw.Problem(nn.Linear(2, 2), F.mse_loss, [(x, torch.ones(4, 2)) for x in inputs]), DOCOM, "ring", steps=1)
    except tw.InputError as error:
        return str(error)


def own_loop(case, method, steps):
    """The mean model after the simulator's batches and dropout masks, through `Optimizer` if there are ranks."""
    method = method.model_copy(update={"D": 0.1} if hasattr(method, "D") else {})
    if SIZE == 1:
        method = method.model_copy(update={"batch_size": 4, "initial_batch_size": 4})
        result = tw.run(tw.Problem(*case[:3]), method, "ring", steps=steps, eval_every=steps, sampling="cyclic")
        return result.model.state_dict(), result.metrics[-1]["bytes_per_agent"]
    model, shard = copy.deepcopy(case.model), case.shards[RANK]
    rows, dtype = len(rows_of(shard, slice(None))[1]), next(model.parameters()).dtype
    if RANK:
        nn.init.zeros_(next(model.parameters()))
    optimizer = tw.Optimizer(model, method, tw.ring(3))

    def closure():
        inputs, targets = rows_of(shard, (4 * t + torch.arange(4)) % rows)
        loss = case.loss(call(model, inputs.to(dtype) if torch.is_tensor(inputs) else inputs), targets)
        loss.backward()
        return loss

    for t in range(steps + 1):
        torch.manual_seed(int(random.make_keys(0, RANK, 1, t, random.DROPOUT)[0]))
        (optimizer.step if t else optimizer.start)(closure)
        if t == steps // 2:
            optimizer.load_state_dict(optimizer.state_dict())
    return optimizer.mean_model().state_dict(), float(optimizer.bytes_sent)


def every_loop():
    zoo = make_zoo()
    model = Custom(lambda m, x: m.linear(x)[:, 0], linear=nn.Linear(8, 1, bias=False).double())
    data = [(torch.tensor(inputs), torch.tensor(labels).double()) for inputs, labels in shards(3)]
    logistic = zoo["plain"]._replace(model=model, loss=F.binary_cross_entropy_with_logits, shards=data)
    found = {name: own_loop(logistic, method, 100) for name, (method, _) in CONTRACT.items()}
    return found | {name: own_loop(case, DOCOM, 6) for name, case in (zoo | {"bfloat16": half_precision(zoo)}).items()}


if __name__ == "__main__":
    found = {"models": every_model(), "divergence": one_rank_diverges(), "loops": every_loop() if SIZE != 2 else {}}
    found["refusal"], found["bad row"] = states_of_different_steps(), bad_row_at_the_last_rank()
    found["pooled"], found["wrong"] = pooled_measures(), loops_that_go_wrong()
    if RANK == 0:
        torch.save(found, sys.argv[1])
