"""`thinwire.run`, and what it measures."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import make_instance, start_run, timeless, write_experiment
from torch import nn

import thinwire as tw
from thinwire.testing.problem import shards

SHARDS = [(torch.tensor(x[:size]), torch.tensor(y[:size])) for (x, y), size in zip(shards(3), (5, 12, 20), strict=True)]
TESTS = [tuple(map(torch.tensor, shard)) for shard in shards(3)[::-1]]
DOCOM = tw.DoCoM(lr=0.1, batch_size=4, compressor="top-k:3")


def problem(**options):
    torch.manual_seed(0)
    return tw.Problem(nn.Linear(8, 2).double(), F.cross_entropy, SHARDS, **options)


@pytest.mark.parametrize("weighting", ["equal", "size"])
@pytest.mark.parametrize("shared", [False, True])
def test_every_metric_against_its_definition(shared, weighting):
    tests, margin = [TESTS[0]] * 3 if shared else TESTS, {"margin": lambda out, _: out.diff().mean()}
    task = problem(test=tests[0] if shared else tests, l2=0.1, nonconvex=0.2, weighting=weighting, metrics=margin)
    run = start_run(tw.DSGD(lr=0.5), make_instance(task, "path", worst_agent=True))
    run.advance()
    weights = [1, 1, 1] if weighting == "equal" else [3 * len(y) / 37 for _, y in SHARDS]

    def scores(x, inputs):
        return F.linear(inputs, x[:16].view(2, 8), x[16:])

    def f(x, i):
        penalty = 0.05 * x @ x + 0.2 * (x**2 / (1 + x**2)).sum()
        return weights[i] * F.cross_entropy(scores(x, SHARDS[i][0]), SHARDS[i][1]) + penalty

    def correct(x, sets):
        return torch.cat([scores(x, inputs).argmax(1) == labels for inputs, labels in sets]).double().mean().item()

    def at(x):
        x = x.clone().requires_grad_()
        loss = sum(f(x, i) for i in range(3)) / 3
        norm = torch.autograd.grad(loss, x)[0].norm().item()
        return {
            "loss": loss.item(),
            "grad_norm": norm,
            "accuracy": correct(x, SHARDS),
            "test_accuracy": correct(x, tests),
        }

    mean, own = run.x.mean(0), [at(x) for x in run.x]
    expected = at(mean) | {f"worst_{k}": (min if "acc" in k else max)(each[k] for each in own) for k in own[0]}
    expected["consensus_gap"] = (run.x - mean).norm(dim=1).sum().item()
    expected["local_loss"] = np.mean([f(x, i) for i, x in enumerate(run.x)])
    expected["local_test_accuracy"] = np.mean([correct(x, [tests[i]]) for i, x in enumerate(run.x)])
    expected["margin"] = scores(mean, torch.cat([inputs for inputs, _ in SHARDS])).diff().mean().item()
    row = run.evaluate()
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert {key: run.measure(key)[key] for key in expected} == pytest.approx(expected)


def test_rows_come_at_zero_at_each_multiple_and_at_the_end():
    rows = tw.run(problem(), DOCOM, tw.ring(3), steps=25, eval_every=10, mean_model=False).metrics
    assert [(row["step"], row["loss"] is None) for row in rows] == [(0, True), (10, True), (20, True), (25, False)]
    assert all(row["local_loss"] > 0 and row["worst_loss"] is None for row in rows)


def test_evaluating_does_not_change_the_run():
    often, once = (tw.run(problem(), tw.BEER(lr=0.1), "ring", steps=30, eval_every=n).metrics for n in (1, 30))
    assert timeless(often[-1:]) == timeless(once[-1:])


def test_a_built_in_model_takes_whole_floats_as_classes():
    def accuracy(shift):
        data = [(inputs, labels.double() + shift) for inputs, labels in SHARDS]
        return tw.run(tw.Problem("softmax", None, data), DOCOM, "ring", steps=20).metrics[-1]["accuracy"]

    assert accuracy(0) > 0.8
    assert accuracy(0.5) is None


def test_each_seed_is_its_own_run():
    both = tw.run(problem(), DOCOM, "ring", steps=5, seeds=[0, 1]).metrics
    assert timeless(both[6:]) == timeless(tw.run(problem(), DOCOM, "ring", steps=5, seed=1).metrics)
    assert both[5]["loss"] != both[11]["loss"]


def test_the_output_may_be_a_uniformly_chosen_iterate():
    result = tw.run(problem(), DOCOM, "ring", steps=200, output="random")
    step = result.summary["methods"]["docom"]["runs"][0]["output_step"]
    assert 0 < step < 200
    assert torch.equal(result.model.weight, tw.run(problem(), DOCOM, "ring", steps=step).model.weight)


def test_the_folder_holds_what_the_result_does(tmp_path):
    method = DOCOM.model_copy(update={"label": '=cmd|"../x",\n<blink>'})
    result = tw.run(problem(), method, "ring", steps=5, out=tmp_path)
    with (tmp_path / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["loss"]) for row in rows] == [row["loss"] for row in result.metrics]
    assert (rows[0]["method"], rows[0]["test_accuracy"]) == ("'" + method.label, "")
    summary = json.loads((tmp_path / "summary.json").read_text())
    (run,) = summary["methods"][method.label]["runs"]
    assert (summary["format"], run["status"], run["model"]) == (
        1,
        "finished",
        "models/1-cmd-x-blink-seed-0.safetensors",
    )
    assert summary["settings"]["method"][0]["consensus_step"] > 0
    torch.testing.assert_close(load_file(tmp_path / run["model"]), dict(result.model.state_dict()))
    assert "<blink>" not in (tmp_path / "report.html").read_text()


def test_a_diverged_method_keeps_its_rows_and_the_next_one_runs():
    wild = tw.DSGD(lr=50.0)
    result = tw.run(problem(l2=0.1), [wild, DOCOM], "ring", steps=100, eval_every=10)
    assert (result.status, list(result.models)) == ("diverged", [("docom", 0)])
    assert [row["step"] for row in result.metrics if row["method"] == "dsgd"] == [0, 10]
    with pytest.raises(tw.RunError, match=r"agent 0 diverged at step 20\. Lower lr"):
        _ = result.model


def test_a_run_that_cannot_fit_is_refused_before_any_data_is_asked_for():
    crowd = tw.Problem(nn.Linear(1000, 1000), F.mse_loss, lambda agent: 1 / 0, agents=10**6)
    with pytest.raises(tw.InputError, match=r"1,000,000 agents.*needs about 56.1 TB.*fewer agents"):
        tw.run(crowd, DOCOM, "ring", steps=1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tw.DoCoM(lr=0.1, betta=0.1), "unknown key 'betta'. Did you mean 'beta'"),
        (lambda: tw.DoCoM(), "lr is missing"),
        (lambda: tw.DoCoM(lr=float("nan")), "lr: must be a number above 0"),
        (lambda: tw.DoCoM(lr=0.1, beta=2), "beta: must be above 0 and at most 1"),
        (lambda: tw.DoCoM(lr=0.1, batch_size=0), "batch_size must be greater than or equal to 1 or 'full', not 0"),
        (lambda: tw.run(problem(), DOCOM, tw.ring(4), steps=1), "graph has 4 agents"),
        (lambda: tw.run(problem(), DOCOM, steps=1), "needs a graph"),
        (lambda: tw.run(problem(), [DOCOM, DOCOM], "ring", steps=1), "its own `label`"),
        (lambda: tw.run(problem(), DOCOM, "ring", steps=1, eval_evry=1), "Did you mean 'eval_every'"),
        (lambda: tw.run(problem(), DOCOM, "ring", steps=1, device="cuda:99"), "CUDA devices"),
        (lambda: tw.run(problem(metrics={"loss": F.mse_loss}), DOCOM, "ring", steps=1), "column is taken"),
        (lambda: tw.run(problem(test=TESTS[:2]), DOCOM, "ring", steps=1), "2 sets for 3 agents"),
        (
            lambda: make_instance(tw.Problem("logistic", None, SHARDS, test=(np.ones((1, 9)), np.ones(1)))),
            r"the test data has rows of the shape \(9,\), but agent 0's data has \(8,\)",
        ),
        (
            lambda: make_instance(tw.Problem("softmax", None, SHARDS, test=(np.ones((1, 8)), -np.ones(1)))),
            "row 0 of the test data has the target -1",
        ),
        (lambda: tw.Problem(nn.Linear(1, 1), F.mse_loss, SHARDS[0]), "one entry per agent"),
        (
            lambda: make_instance(tw.Problem("mlp", None, [(np.ones((3, 2)), np.ones(2))])),
            "differ in their number of rows",
        ),
        (
            lambda: make_instance(tw.Problem("mlp", None, [SHARDS[0], tuple(t[:0] for t in SHARDS[0])])),
            "agent 1 has no",
        ),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(tw.InputError, match=message):
        attempt()


def test_every_public_name_loads_and_help_needs_no_pytorch():
    assert all(getattr(tw, name).__name__ == name for name in tw.__all__)
    code = "import sys, thinwire.cli; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_simulated_run_on_a_ring_loads_nothing_that_only_sites_and_graph_files_need(tmp_path):
    code = """
import atexit, sys
from thinwire.cli import main

unneeded = {"networkx", "grpc", "cryptography.x509", "thinwire.sites.site"}
atexit.register(lambda: print("loaded:", sorted(unneeded & sys.modules.keys())))
main()
"""
    arguments = ["run", write_experiment(tmp_path, steps=10), "--out", tmp_path / "out"]
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert output.splitlines()[-1] == "loaded: []"
