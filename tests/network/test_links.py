"""Training on networks that change. The vectors hold delays, turns, cuts and joins to independent numbers."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from methods.ragged import Ragged
from support import THINWIRE, finish, make_instance, start_run, timeless, train_file, write_experiment
from torch import nn

import thinwire as tw
from thinwire import kernels
from thinwire.report import read_results
from thinwire.testing.problem import shards
from thinwire.testing.processes import require_same_metrics

PROBLEM = tw.Problem("logistic", None, shards(6), l2=0.1)
EVENTS = [
    {"step": 4, "leave": [3], "cut": [[0, 1]]},
    {"step": 9, "mend": [[0, 1]]},
    {"step": 13, "join": [3]},
    {"step": 21, "leave": [0, 1], "join": [1]},
    {"step": 26, "join": [0]},
]
STORM = {"link_up": 0.8, "awake": 0.8, "delay": [[1, 2, 3], [0, 5, 1]], "forget": 5, "event": EVENTS}
COMPRESSED = {"lr": 0.05, "consensus_step": 0.2, "batch_size": 4}
METHODS = [
    *(kind(lr=0.05, batch_size=4) for kind in (tw.DSGD, tw.GNSD, tw.GTHSGD, tw.DAGGT)),
    tw.DeTAG(lr=0.05, rounds=2, kappa=0.0),
    tw.DoCoM(**COMPRESSED, compressor="top-k:3"),
    tw.BEER(**COMPRESSED, compressor="qsgd:3", tracker_compressor="rand-k:4,per-tensor"),
    tw.MoTEF(**COMPRESSED, compressor=Ragged()),
    tw.ChocoSGD(**COMPRESSED, compressor="sign-top-k:4,dct", local="adamw"),
]


def train(method, steps, problem=PROBLEM, eval_every=None, **keys):
    settings = {"steps": steps, "eval_every": eval_every or steps, "dtype": "float64", "worst_agent": True}
    return tw.run(problem, method, "ring", conditions=tw.Conditions(**keys), **settings)


def name_of(method):
    return method.name


@pytest.mark.parametrize("method", [*METHODS, tw.DMFW(radius=2.0)], ids=name_of)
def test_until_something_happens_links_give_the_fixed_graphs_run(method):
    later = train(method, 30, event=[{"step": 31, "leave": [0]}]).metrics
    require_same_metrics(train(method, 30).metrics, later, "on links")


@pytest.mark.parametrize("link_up", [1, 0.7])
def test_the_survivors_reach_their_own_optimum(link_up):
    method = tw.DoCoM(lr=0.1, batch_size="full", compressor="top-k:3")
    last = train(method, 3000, link_up=link_up, event=[{"step": 200, "leave": [3]}]).metrics[-1]
    survivors = tw.Problem("logistic", None, [shard for i, shard in enumerate(shards(6)) if i != 3], l2=0.1)
    assert last["worst_grad_norm"] < 1e-8
    assert last["loss"] == pytest.approx(train(method, 2000, survivors).metrics[-1]["loss"], abs=1e-12)


def test_bytes_follow_the_links_that_are_on():
    def sent(**keys):
        return train(tw.DoCoM(lr=0.05, compressor="top-k:3"), 600, **keys).metrics[-1]["bytes_per_agent"]

    assert sent(link_up=0.5) / sent() == pytest.approx(0.5, abs=0.02)
    assert sent(turns="one-peer") == sent(delay=1) == sent() / 2


def test_a_point_that_travels_whole_counts():
    def sent(method, *events):
        return 6 * train(method, 2, event=[{"step": 1, "leave": [3]}, *events]).metrics[-1]["bytes_per_agent"]

    join, whole, message = {"step": 2, "join": [3]}, 64, 16
    assert sent(tw.DSGD(lr=0.1), join) - sent(tw.DSGD(lr=0.1)) == whole + 4 * whole
    docom = tw.DoCoM(lr=0.1, compressor="rand-k:2")
    assert sent(docom, join) - sent(docom) == whole + 2 * whole + 8 * message


@pytest.mark.parametrize("method", [m for m in METHODS if m.name not in ("dsgd", "choco-sgd")], ids=name_of)
def test_trackers_sum_to_the_gradients_and_the_debts_at_every_step(method):
    run = start_run(method, make_instance(PROBLEM, conditions=tw.Conditions(**STORM)))
    for _ in range(40):
        run.driver.take_step()
        debts = sum(rows for name, rows in run.stepper.state_dict().items() if name.endswith(".debt"))
        assert (run.state.y - run.state.v - debts)[run.objective.present].sum(0).norm() < 1e-12
    assert debts.norm() > 1e-3


def test_a_sleeper_stands_still_and_draws_nothing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    instance = make_instance(tw.Problem(model, F.cross_entropy, shards(6)), conditions=tw.Conditions(awake=0.5))
    run = start_run(tw.DoCoM(lr=0.1, batch_size=4, compressor="top-k:30%"), instance)
    for t in range(1, 8):
        before, active = copy.deepcopy(run.stepper.state_dict()), instance.timetable.at(t).active
        run.advance(pause_every=1)
        after = run.stepper.state_dict()
        for name in ("state.x", "state.v", "state.y", "buffers"):
            assert (after[name] != before[name]).any(1).tolist() == active.tolist()
        assert after["samples"] - before["samples"] == 2 * 4 * active.sum()


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_metrics_and_the_model_are_those_of_the_agents_present(model):
    def run(data, graph, conditions=None):
        problem, settings = tw.Problem(model, None, data, test=data, l2=0.1), {"worst_agent": True, "dtype": "float64"}
        return tw.run(problem, tw.DSGD(lr=0.1, batch_size="full"), graph, conditions=conditions, steps=5, **settings)

    left = run(shards(4), "complete", tw.Conditions(event={"step": 1, "leave": [1]}))
    without = run([shards(4)[i] for i in (0, 2, 3)], np.full((3, 3), 0.25) + np.eye(3) / 4)
    for row in (*left.metrics, *without.metrics):
        del row["bytes_per_agent"], row["samples_per_agent"]  # these stay means over all who ever took part
    require_same_metrics(without.metrics[1:], left.metrics[1:], "after one has left")
    torch.testing.assert_close(left.model.state_dict(), without.model.state_dict())


def test_every_step_of_a_storm_is_a_place_to_resume():
    instance = make_instance(PROBLEM, conditions=tw.Conditions(**STORM), steps=30)
    for method in METHODS:
        unbroken = start_run(method, instance)
        while not unbroken.is_over:
            unbroken.advance()
        saved = None
        for _ in range(30):
            run = start_run(method, instance)
            if saved:
                run.restore(saved)
            run.advance(pause_every=1)
            saved = copy.deepcopy(run.snapshot())
        assert torch.equal(run.x, unbroken.x), method.name


def test_the_plain_path_gives_the_same_storm(monkeypatch):
    compiled = train(METHODS, 30, **STORM).metrics
    monkeypatch.setattr(kernels, "is_compiled", lambda tensor: False)
    require_same_metrics(compiled, train(METHODS, 30, **STORM).metrics, "on the plain path")


@pytest.mark.slow
def test_processes_give_the_simulators_storm_and_resume_in_other_numbers(tmp_path, no_report):
    ragged = f"{inspect.getfile(Ragged)}:Ragged"
    methods = [
        {"name": "gt-hsgd", "lr": 0.05},
        {"name": "docom", **COMPRESSED, "compressor": "qsgd:3", "tracker_compressor": "top-k:3"},
        {"name": "beer", **COMPRESSED, "compressor": ragged, "tracker_compressor": "rand-k:4"},
    ]
    settings = {"steps": 30, "eval_every": 5, "dtype": "float64", "worst_agent": True, "data": {"agents": 6}}
    experiment = write_experiment(tmp_path, network={"topology": "exponential", **STORM}, method=methods, **settings)
    for steps, processes in ((15, 3), (30, 4)):
        options = ["--resume", "--processes", processes, "--set", f"steps={steps}"]
        finish([*THINWIRE, "run", experiment, "--out", tmp_path / "out", *options])
    require_same_metrics(train_file(experiment).rows, read_results(tmp_path / "out").rows, "on processes")


def test_conditions_cannot_change_on_resuming(tmp_path, no_report):
    def run(**options):
        return tw.run(PROBLEM, tw.DSGD(lr=0.1), "ring", steps=4, out=tmp_path, resume=True, **options).metrics

    assert timeless(run()) == timeless(run(conditions=tw.Conditions()))
    with pytest.raises(tw.InputError, match="cannot resume: conditions"):
        run(conditions=tw.Conditions(delay=1))


@pytest.mark.parametrize("topology", ["ring", "exponential", "complete"])
def test_the_automatic_consensus_step_allows_for_the_heavier_links_of_turns(topology):
    problem = tw.Problem("softmax", None, shards(12), l2=0.1)
    options = {"conditions": tw.Conditions(turns="one-peer"), "steps": 4000, "eval_every": 2000}
    _, middle, last = tw.run(problem, tw.DoCoM(lr=0.002, batch_size="full"), topology, **options).metrics
    assert last["consensus_gap"] < middle["consensus_gap"] < 2


class Undeclared(tw.DSGD):
    def step(self, s, t, objective, network):
        s.x = network.mix(s.x) - self.lr(t) * objective.gradient(s.x, t)


class Peeking(tw.ChocoSGD):
    def step(self, s, t, objective, network):
        s.x += 0.1 * s.x_hat.mixed


def test_a_method_that_names_no_tracker_runs_as_long_as_no_link_closes():
    assert train(Undeclared(lr=0.1), 5, link_up=0.5, awake=0.5, delay=1).status == "finished"


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        (Undeclared(lr=0.1), {"event": EVENTS}, "'Undeclared': links close in this run.*tracker=True"),
        (Peeking(lr=0.1), {"link_up": 0.5}, "'Peeking': it reads an agent's one public copy"),
        (tw.CEDAS(lr=0.1), {"link_up": 0.5}, "'cedas': it cannot run with link_up"),
        (tw.DeTAG(lr=0.1, kappa=0.3), {"turns": "one-peer"}, "'detag': it cannot run with turns"),
        (tw.DMFW(radius=1.0), {"delay": 1}, "'dmfw': it cannot run with delay"),
        (tw.EF21(lr=0.1), {"awake": 0.5}, "'ef21': it cannot run with awake, as a server waits"),
    ],
)
def test_a_method_that_cannot_be_right_is_refused_by_name_before_any_training(method, keys, message, tmp_path):
    with pytest.raises(tw.InputError, match=message):
        tw.run(PROBLEM, [tw.DSGD(lr=0.1), method], "ring", conditions=tw.Conditions(**keys), steps=9, out=tmp_path)
    assert not (tmp_path / "metrics.csv").exists()
