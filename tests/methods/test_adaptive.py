"""CFGD's adaptive step size, and the losses that the agents send for it."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import make_instance, start_run, timeless
from torch import nn

import thinwire as tw
from thinwire.testing.problem import shards

SHARDS = [(inputs[: 9 + 3 * i, :4], labels[: 9 + 3 * i]) for i, (inputs, labels) in enumerate(shards(3))]
PENALTIES = {"nonconvex": 0.1, "l2": 0.02, "weighting": "size"}
LOGISTIC = tw.Problem("logistic", None, SHARDS, **PENALTIES)
DENSE = 0.01 * (np.eye(4) + 0.3 * np.outer([1, -1, 2, 0.5], [1, -1, 2, 0.5]))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.3), nn.Linear(5, 2)).double()


@pytest.mark.parametrize("batch_size", [4, "full"])
@pytest.mark.parametrize("model", ["logistic", "softmax", "network"])
def test_the_loss_is_the_function_whose_gradient_is_taken(model, batch_size):
    if model == "network":
        problem = tw.Problem(network(), F.cross_entropy, SHARDS, **PENALTIES)
    else:
        problem = tw.Problem(model, None, SHARDS, **PENALTIES)
    instance = make_instance(problem)
    objective = instance.objective
    objective.restart(batch_size)
    x = instance.start() + 0.3
    direction = torch.randn(3, objective.size, dtype=torch.float64)
    slopes = (objective.gradient(x, 3) * direction).sum(1)
    samples = objective.samples
    statistics = objective.statistics.clone()
    above = objective.loss(x + 1e-6 * direction, 3)
    below = objective.loss(x - 1e-6 * direction, 3)
    torch.testing.assert_close((above - below) / 2e-6, slopes, rtol=1e-6, atol=1e-8)
    assert objective.samples == samples
    assert torch.equal(objective.statistics, statistics)


def test_the_agents_mean_loss_is_the_one_that_is_reported():
    run = start_run(tw.CFGD1(D=0.1), make_instance(LOGISTIC))
    run.advance()
    assert run.objective.loss(run.x, 1).mean().item() == pytest.approx(run.evaluate()["loss"])


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("D", [DENSE, DENSE.diagonal().copy(), 300 * DENSE], ids=["dense", "diagonal", "floor"])
@pytest.mark.parametrize("kind", [tw.CFGD1, tw.CFGD2, tw.DetCGD1, tw.DetCGD2])
def test_steps_follow_the_formula(kind, D, every):
    method = kind(D=D, compressor="rand-k:2", adaptive=True, loss_every=every, step_scale=0.5)
    run = start_run(method, make_instance(LOGISTIC))
    P = D if D.ndim == 2 else np.diag(D)
    w = math.inf
    factors = []
    for t in range(1, 12):
        x = run.x.numpy().copy()
        f = run.objective.loss(run.x, t).mean().item()
        run.advance(pause_every=1)
        mean = run.state.uplink.sent.mean(0).numpy()
        g = mean if kind.variant == 1 else np.linalg.solve(0.5 * P, mean)
        if t % every == 1 % every:
            w = min(w, f / (g @ P @ g))
        factors.append(max(1, w / math.sqrt(t)))
        assert run.x.numpy() == pytest.approx(x - 0.5 * factors[-1] * P @ g)
    assert (factors[-1] == 1) == (D.max() > 1)
    assert run.counts()["bytes"] == 3 * 8 * (11 * 2 + math.ceil(11 / every))


def test_a_sketch_of_zeros_leaves_the_step_size_unknown():
    model = nn.Linear(4, 1, bias=False)
    nn.init.zeros_(model.weight)
    problem = tw.Problem(model, F.mse_loss, [(torch.randn(5, 4), torch.zeros(5, 1))])
    result = tw.run(problem, tw.DetCGD1(D=0.1, adaptive=True), steps=3)
    assert result.status == "finished"
    assert not result.model.weight.any()


def test_it_gains_on_theory_with_many_agents_and_resumes_exactly(tmp_path, no_report):
    problem = tw.Problem("logistic", None, shards(6), nonconvex=0.1)
    settings = {"eval_every": 100, "dtype": "float64"}
    method = tw.CFGD1(adaptive=True, loss_every=7)
    adaptive = tw.run(problem, method, steps=200, **settings).metrics
    theory = tw.run(problem, tw.CFGD1(), steps=200, **settings).metrics
    assert adaptive[-1]["grad_norm"] < theory[-1]["grad_norm"] / 2
    method = method.model_copy(update={"D": 1e-3})  # theory's depends on the length of the run
    tw.run(problem, method, steps=100, out=tmp_path, **settings)
    resumed = tw.run(problem, method, steps=200, out=tmp_path, resume=True, **settings)
    assert timeless(resumed.metrics) == timeless(tw.run(problem, method, steps=200, **settings).metrics)


def own_loop(model, method, change=lambda loss: loss, **group):
    """Take ten steps with `tw.Optimizer`, and return how often it called the closure, which returns `change(loss)`."""
    optimizer = tw.Optimizer(model, method, tw.Graph("ring", 1))
    calls = []
    inputs, labels = map(torch.as_tensor, SHARDS[0])
    optimizer.param_groups[0].update(group)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        calls.append(loss)
        loss.backward()
        return change(loss)

    for _ in range(10):
        optimizer.step(closure)
    return len(calls)


@pytest.mark.parametrize(("order", "calls"), [(1.0, 1), (0.2, 7)])
def test_the_optimizer_takes_the_simulators_steps_with_no_further_call(order, calls):
    model = nn.Linear(4, 2).double()
    method = tw.CFGD1(D=1e-3, compressor="rand-k:2", order=order, adaptive=True)
    simulated = tw.run(tw.Problem(copy.deepcopy(model), F.cross_entropy, SHARDS[:1], l2=0.1), method, steps=10)
    assert own_loop(model, method, weight_decay=0.1) == 10 * calls
    torch.testing.assert_close(model.state_dict(), simulated.model.state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"change": lambda loss: None}, "must return it"),
        ({"change": lambda loss: loss - 9}, "never negative"),
        ({"maximize": True}, "Remove maximize"),
    ],
)
def test_a_loss_that_cannot_serve_is_refused(options, words):
    with pytest.raises(tw.InputError, match=words):
        own_loop(nn.Linear(4, 2).double(), tw.DetCGD1(D=1e-3, adaptive=True), **options)
