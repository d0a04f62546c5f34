"""The gossip methods: what a step costs, what they keep in memory, and how they compare with PyTorch's optimizers."""

import copy

import numpy as np
import pytest
import torch
from support import make_instance, start_run, train_file, write_experiment

import thinwire as tw
from thinwire.testing.problem import shards
from thinwire.training import state

PROBLEM = tw.Problem("logistic", None, shards(5), l2=0.1)


def test_a_schedule_warms_up_and_decays():
    schedule = tw.Schedule(value=2.0, warmup=4, decay_at=[20, 10], decay=0.5)
    assert [schedule(t) for t in (1, 2, 4, 9, 10, 19, 20)] == [0.5, 1, 2, 2, 1, 1, 0.5]


def test_a_schedule_reaches_the_steps():
    run = start_run(tw.DSGD(lr={"value": 0.1, "decay_at": [2]}, batch_size="full"), make_instance(PROBLEM, "complete"))
    run.advance(pause_every=1)
    before = run.x.clone()
    run.advance(pause_every=1)
    assert torch.allclose(run.x, before.mean(0) - 0.01 * run.objective.gradient(before, 2))


@pytest.mark.parametrize(
    ("method", "bytes_sent", "rounds", "samples"),
    [
        (tw.DSGD(lr=0.1, batch_size=3), 2 * 64, 1, 3),
        (tw.GNSD(lr=0.1, batch_size=3), 4 * 64, 1, 3),
        (tw.DeTAG(lr=0.1, batch_size=3, rounds=3), 12 * 64, 6, 3),
        (tw.ChocoSGD(lr=0.1, batch_size=3, compressor="rand-k:2"), 2 * 16, 1, 3),
        (tw.BEER(lr=0.1, batch_size=3, compressor="rand-k:2"), 4 * 16, 1, 3),
        (tw.DoCoM(lr=0.1, batch_size=3, compressor="rand-k:2"), 4 * 16, 2, 6),
        (tw.DoCoM(lr=0.1, batch_size=3, compressor="rand-k:2", tracker_compressor="sign"), 2 * (16 + 9), 2, 6),
        (tw.CFGD1(compressor="rand-k:2"), 16, 2, 12),
    ],
)
def test_what_a_step_costs(method, bytes_sent, rounds, samples):
    first, *_, last = tw.run(PROBLEM, method, "ring", steps=10, dtype="float64").metrics
    costs = [(last[key] - first[key]) / 10 for key in ("bytes_per_agent", "rounds", "samples_per_agent")]
    assert costs == [bytes_sent, rounds, samples]
    assert last["bytes_down_per_agent"] == (640 if method.family == "server" else None)


@pytest.mark.parametrize(
    ("graph", "dtype", "error"), [("complete", torch.float64, 1e-13), ("star", torch.float32, 1e-6)]
)
def test_the_running_sum_equals_the_mixed_public_copies(graph, dtype, error):
    instance = make_instance(tw.Problem("logistic", None, shards(6)), graph, dtype)
    run = start_run(tw.DoCoM(lr=0.1, compressor="sign-top-k:3"), instance)
    run.advance()
    gossip = run.state.x_hat
    mixing = torch.tensor(instance.graph.matrix.toarray() - np.eye(6))
    assert torch.allclose(gossip.mixed, mixing @ gossip.public.double(), atol=error)
    assert torch.allclose(gossip.mixed_increment, mixing @ gossip.increment.double(), atol=error)
    pulled = torch.zeros_like(run.x)
    gossip.pull(pulled, 0.5)
    assert torch.allclose(pulled.double(), 0.5 * gossip.mixed, atol=error)
    assert (gossip.increment != 0).sum(1).tolist() == [3] * 6


def test_docom_saves_nine_floats_per_agent_and_parameter():
    run = start_run(tw.DoCoM(lr=0.1), make_instance(PROBLEM, "complete", torch.float32))
    assert sum(tensor.nbytes for tensor in state.flatten(run.state).values()) == 9 * 5 * 8 * 4


@pytest.mark.parametrize(("compressor", "expected"), [("top-k:5%", 0.2), ("top-k:10%", 0.3), ("none", 0.68)])
def test_the_default_consensus_step_is_near_the_papers_tuned_one(compressor, expected):
    wide = [(torch.ones(1, 20_000), torch.ones(1, dtype=torch.long))] * 10
    method = make_instance(tw.Problem("logistic", None, wide)).prepare(
        copy.deepcopy(tw.DoCoM(lr=0.1, compressor=compressor))
    )
    assert method.consensus_step.value == method.tracker_consensus_step.value == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("compressor", ["top-k:3", "qsgd:4", "none", "sign"])
def test_a_value_that_is_not_finite_stays_with_its_agent(compressor):
    run = start_run(tw.ChocoSGD(lr=0.1, compressor=compressor), make_instance(PROBLEM, eval_every=100))
    run.advance(pause_every=3)
    run.state.x[2, 1] = torch.nan
    run.advance()
    assert run.divergence.startswith("agent 2 diverged at step 4. Lower lr or consensus_step")
    assert run.x.isfinite().all(1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize(
    ("local", "reference"),
    [
        ("momentum", lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1)),
        ("adamw", lambda parameters: torch.optim.AdamW(parameters, 0.05, weight_decay=0.1)),
    ],
)
def test_with_one_agent_choco_is_pytorchs_optimizer(local, reference):
    ((inputs, labels),) = shards(1)
    model = torch.nn.Linear(8, 2).double()
    loss = torch.nn.functional.cross_entropy
    method = tw.ChocoSGD(lr=0.05, local=local, weight_decay=0.1, batch_size="full")
    trained = tw.run(tw.Problem(model, loss, [(inputs, labels)]), method, tw.ring(1), steps=30).model
    optimizer = reference(model.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        loss(model(torch.tensor(inputs)), torch.tensor(labels)).backward()
        optimizer.step()
    assert torch.allclose(trained.weight, model.weight, atol=1e-9)


def test_dmfw_stays_in_the_l1_ball():
    model = tw.run(PROBLEM, tw.DMFW(radius=0.3, ball="l1", batch_size="full"), "ring", steps=200).model
    assert 0.29 < model.weight.abs().sum() <= 0.3 + 1e-6


@pytest.mark.parametrize("running_sum", [False, True])
@pytest.mark.slow
def test_float32_does_not_drift(real_data, running_sum, tmp_path, monkeypatch):
    monkeypatch.setattr("thinwire.exchange.fixed.FEW_NEIGHBOURS", 0 if running_sum else 4)
    method = {"name": "docom", "lr": 0.05, "consensus_step": 0.2, "batch_size": "full", "compressor": "top-k:3"}
    data = {"source": "heart_scale", "agents": 10, "partition": "by-class"}
    rows = train_file(write_experiment(tmp_path, steps=100_000, eval_every=10_000, data=data, method=[method])).rows
    print(rows[1]["grad_norm"], rows[-1]["grad_norm"])
    assert rows[-1]["grad_norm"] <= 2 * rows[1]["grad_norm"] < 1e-4
