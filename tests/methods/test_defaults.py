"""What the gossip methods work out for themselves. `benchmarks/stability.py` has the whole grid."""

import json
import math
import runpy

import networkx as nx
import pytest
import torch
from support import ROOT, make_instance

import thinwire as tw
from thinwire.compressors import make_compressor
from thinwire.experiments import jobs
from thinwire.experiments.experiment import load_experiments
from thinwire.stepsizes.consensus import consensus_step
from thinwire.store.migrations.automatic import as_first_released
from thinwire.training.summary import describe_method

TREE = nx.full_rary_tree(2, 16)


def instance_on(graph, agents=16, features=200):
    shards = [(torch.ones(1, features), torch.tensor([agent % 2])) for agent in range(agents)]
    return make_instance(tw.Problem("logistic", None, shards), graph)


class Kick:
    """Pushes the agents apart once. With no curvature to calm them, only gossip can bring them together."""

    def gradient(self, x, t):
        push = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
        return push * (t == 1)


def disagreement_left(method, instance, steps):
    """Return the share of the disagreement after a `Kick` that is left at the end."""
    method = instance.prepare(method)
    network = instance.network()
    state = method.init(instance.start(), Kick(), network)
    gaps = []
    for t in range(1, steps + 1):
        network.begin(t)
        method.step(state, t, Kick(), network)
        gaps.append(float(state.x.var(0).sum()))
    return gaps[-1] / next(gap for gap in gaps if gap)


@pytest.mark.parametrize("graph", ["ring", "star", TREE, "torus", "exponential", "complete"])
@pytest.mark.parametrize("compressor", ["top-k:5%", "top-k:2%", "sign-top-k:10%,dct", "sign", "rand-k:10%", "qsgd:1"])
def test_compressed_gossip_brings_agents_together(compressor, graph):
    assert disagreement_left(tw.ChocoSGD(lr=1.0, compressor=compressor), instance_on(graph), 1000) < 0.1


@pytest.mark.parametrize(("graph", "agents"), [("ring", 2), ("star", 3), ("ring", 4), ("ring", 6), ("star", 64)])
def test_so_it_does_with_few_agents_or_many(graph, agents):
    assert disagreement_left(tw.ChocoSGD(lr=1.0), instance_on(graph, agents), 1500) < 0.1


@pytest.mark.parametrize("graph", ["ring", "star", "exponential"])
@pytest.mark.parametrize("compressor", ["none", "top-k:60%", "top-k:10%", "rand-k:30%", "qsgd:3", "rand-k:30%,dct"])
def test_cedas_does_not_swing_apart(compressor, graph):
    assert disagreement_left(tw.CEDAS(lr=1.0, compressor=compressor), instance_on(graph), 1500) < 0.5


@pytest.mark.parametrize("rounds", [None, 1, 2, 3])
@pytest.mark.parametrize("graph", [tw.ring(16), tw.ring(64), tw.Graph("ring", 16, weights="fastest"), tw.Graph(TREE)])
def test_detag_brings_agents_together(graph, rounds):
    instance = instance_on(graph.matrix, graph.agents, features=8)
    assert disagreement_left(tw.DeTAG(lr=1.0, rounds=rounds), instance, 100) < 0.1


def test_classes_apart_are_learnt_on_graphs_with_and_without_a_hub():
    verdicts = runpy.run_path(str(ROOT / "benchmarks" / "stability.py"))["verdicts"]
    found = verdicts("softmax", 16, ["star", "exponential"], ["docom", "beer", "cedas", "detag"], ["top-k:5%"], 2000)
    assert [(case, why) for case, verdict, why in found if verdict != "stable"] == []


def test_a_step_near_the_limit_is_not_kept_on_a_tree():
    verdicts = runpy.run_path(str(ROOT / "benchmarks" / "stability.py"))["verdicts"]
    found = verdicts("softmax", 16, ["tree"], ["docom"], ["top-k:10%,per-tensor", "sign-top-k:10%,per-tensor"], 2000)
    assert [verdict for _, verdict, _ in found] == ["stable"] * 2


@pytest.mark.parametrize(
    ("compressor", "graph"),
    [("top-k:5%", "ring"), ("top-k:10%", "ring"), ("none", "star"), ("sign", "star"), ("qsgd:4", "exponential")],
)
def test_a_step_that_was_stable_is_kept(compressor, graph):
    instance = instance_on(graph, features=1000)
    method = tw.DoCoM(lr=0.1, compressor=compressor)
    assert instance.prepare(method).consensus_step == as_first_released(method, instance.network()).consensus_step


@pytest.mark.parametrize(
    ("compressor", "graph", "agents", "is_stable"),
    [
        *(("top-k:5%", "ring", agents, True) for agents in (2, 4, 6)),
        ("top-k:25%", "ring", 3, True),
        ("top-k:10%", "torus", 16, True),
        ("qsgd:1", "star", 16, True),
        *(("top-k:5%", graph, 16, False) for graph in ("star", "exponential", "complete")),
    ],
)
def test_the_released_step_is_lowered_only_if_it_fails(compressor, graph, agents, is_stable):
    instance = instance_on(graph, agents)
    method = tw.ChocoSGD(lr=1.0, compressor=compressor)
    released = as_first_released(method, instance.network())
    assert (disagreement_left(released, instance, 600) < 0.1) == is_stable
    assert (instance.prepare(method).consensus_step == released.consensus_step) == is_stable


def test_a_lowered_step_leaves_room_for_noise():
    compressor = make_compressor("rand-k:8,per-tensor")
    context = tw.Context(((10, 16), (10,)), torch.float32)
    assert consensus_step(compressor, context, tw.Graph("exponential", 64)) <= 0.03  # BEER has bursts at 0.05


def test_the_tracker_gets_the_step_of_its_own_compressor():
    instance = instance_on("star")
    both = instance.prepare(tw.BEER(lr=0.1, compressor="none", tracker_compressor="top-k:5%"))
    assert both.tracker_consensus_step == instance.prepare(tw.BEER(lr=0.1)).consensus_step != both.consensus_step


def test_the_most_compressed_tensor_limits_the_step():
    shapes = ((1000,), *[(10,)] * 100)
    star = tw.Graph("star", 16)
    step = consensus_step(make_compressor("rand-k:10,per-tensor"), tw.Context(shapes, torch.float32), star)
    assert step < 0.01 / (15 / 16)


def test_ten_thousand_agents_get_the_step_of_a_small_ring():
    top = make_compressor("top-k:5%")
    context = tw.Context(((1000,),), torch.float32)
    assert consensus_step(top, context, tw.ring(10_000)) == consensus_step(top, context, tw.ring(16))


@pytest.mark.parametrize(
    ("given", "alpha", "unbiased"),
    [
        ({"compressor": "rand-k:10%"}, 0.1, True),
        ({"compressor": "rand-k:10%", "alpha": 0.1}, 0.1, True),
        ({"compressor": "rand-k:10%", "alpha": 0.5}, 0.5, False),
        ({"compressor": "rand-k:10%", "unbiased": False}, 0.1, False),
        ({"compressor": "top-k:5%"}, 0.05, True),
        ({"compressor": "top-k:5%", "alpha": 0.01}, 0.01, False),
        ({"compressor": "sign", "alpha": 0.5}, 0.5, False),
    ],
)
def test_the_form_that_cedas_takes(given, alpha, unbiased):
    ready = instance_on("ring").prepare(tw.CEDAS(lr=0.1, **given))
    assert (ready.alpha, ready.unbiased) == (pytest.approx(alpha), unbiased)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"compressor": "sign"}, "Use top-k, rand-k or qsgd"),
        ({"compressor": "sign-top-k:50%,per-tensor,dct"}, "Use top-k, rand-k or qsgd"),
        ({"compressor": "rand-k:10%", "alpha": 0.5, "unbiased": True}, "alpha <= 0.1. Leave out alpha"),
        ({"compressor": "top-k:500"}, "compressor: k = 500 is above"),
    ],
)
def test_what_cedas_refuses(given, remedy):
    with pytest.raises(tw.InputError, match=remedy):
        instance_on("ring").prepare(tw.CEDAS(lr=0.1, **given))


def test_cedas_warns_of_a_contraction_that_lags(caplog):
    instance_on("ring").prepare(tw.CEDAS(lr=0.1, alpha=0.5))
    assert "Leave out alpha" in caplog.text


def test_detag_fills_in_only_what_is_left_out():
    instance = instance_on("ring")
    s = math.sqrt(1 - (1 - instance.graph.spectral_gap) ** 2)
    best = (1 - s) / (1 + s)
    given = [{}, {"rounds": 1}, {"rounds": 3}, {"kappa": 0.1}, {"rounds": 2, "kappa": 0.0}]
    found = [instance.prepare(tw.DeTAG(lr=0.1, **each)) for each in given]
    assert [(ready.rounds, ready.kappa) for ready in found] == [(7, best), (1, 0), (3, best), (1, 0.1), (2, 0)]


@pytest.mark.parametrize("agents", [1, 16])
@pytest.mark.parametrize("kind", [tw.DoCoM, tw.CEDAS, tw.DeTAG])
def test_prepared_settings_are_plain_and_give_the_same_run(kind, agents):
    instance = instance_on("star", agents)
    ready = instance.prepare(kind(lr=0.1))
    settings = json.loads(json.dumps(ready.model_dump(mode="json", exclude={"label", "tracker_compressor"})))
    assert not {None, "auto"} & set(settings.values())
    again = instance.prepare(kind(**settings))
    assert (describe_method(again), again.__pydantic_private__) == (describe_method(ready), ready.__pydantic_private__)


@pytest.mark.parametrize("fixture", ["format-1", "format-1-processes"])
def test_the_first_releases_settings_are_worked_out_again(fixture):
    folder = ROOT / "tests" / "training" / fixture
    experiment = load_experiments(folder / "experiment.toml", ())[""]
    instance = jobs.make_instance(experiment, experiment.settings.seeds[0])
    saved = json.loads((folder / "out" / "summary.json").read_text())["settings"]["method"]
    for method, released in zip(experiment.methods, saved, strict=True):
        found = describe_method(instance.prepare(as_first_released(method, instance.network())))
        assert found.pop("unbiased", False) is False
        assert found.pop("kappa", 0) == pytest.approx(released.pop("kappa", 0), rel=1e-12)
        assert found == released


def test_the_first_releases_tracker_followed_a_given_step():
    instance = instance_on("star")
    method = as_first_released(tw.DoCoM(lr=0.1, consensus_step=0.3, tracker_compressor="sign"), instance.network())
    assert instance.prepare(method).tracker_consensus_step.value == 0.3
