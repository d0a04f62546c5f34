"""Which methods, models and settings can be private, and what the others are told."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from methods.cases import CONTRACT
from objectives.zoo import Custom, make_zoo
from privacy.parts import blobs, spent
from torch import nn

import thinwire as tw
from thinwire.methods import METHODS
from thinwire.privacy import objective

pytestmark = pytest.mark.usefixtures("no_report", "seeded_secrets")

PRIVACY = tw.Privacy(epsilon=4)
REPEATABLE = tw.Privacy(epsilon=4, repeatable=True)
MATRIX = {"lr": 0.1, "preconditioner": "identity", "compressor": "rand-k:8", "order": 1}
PRIVATE = {name: method for name, (method, _) in CONTRACT.items()} | {"alone": tw.Alone(lr=0.1)}
PRIVATE |= {name: METHODS[name](**MATRIX) for name in ("cfgd-1", "cfgd-2", "det-cgd-1", "det-cgd-2", "det-marina")}
FIRST_GRADIENT = {"docom", "beer", "motef", "cedas", "gnsd", "gt-hsgd", "detag", "dag-gt", "dmfw", "ef21"}
ZOO = make_zoo()


@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_privately_with_one_query_a_step(name):
    method = PRIVATE[name].model_copy(update={"batch_size": 50})
    result = tw.run(blobs(), method, "ring", steps=60, privacy=PRIVACY)
    ((run,),) = [entry["runs"] for entry in result.summary["methods"].values()]
    assert run["pooled"]["accuracy"] > 0.93
    for entry in run["privacy"]:
        assert entry["sample_rate"] == 0.25
        if name == "det-marina":  # a coin decides whether it takes one or two, so it plans for two
            assert 61 < entry["queries"] < 121
            assert entry["epsilon"] < 4
        else:
            assert entry["queries"] == 60 + (name in FIRST_GRADIENT)
            assert 3.99 < entry["epsilon"] <= 4


@pytest.mark.parametrize("name", ["docom", "gt-hsgd", "dmfw", "local-gossip", "fedavg", "det-marina"])
def test_without_noise_or_clipping_a_method_takes_its_usual_steps(monkeypatch, name):
    monkeypatch.setattr(objective, "normal", lambda draws, deviations, count: deviations.new_zeros(len(draws), count))
    shards = [
        (inputs[: 50 * agent + 20], labels[: 50 * agent + 20]) for agent, (inputs, labels) in enumerate(blobs().shards)
    ]
    problem = tw.Problem("mlp", None, shards, l2=0.1, nonconvex=0.05, weighting="size")
    method = PRIVATE[name].model_copy(update={"batch_size": "full"})
    options = {"steps": 12, "dtype": "float64"}
    private = tw.run(problem, method, "ring", privacy=tw.Privacy(epsilon=4, clip=1e6), **options)
    torch.testing.assert_close(private.points, tw.run(problem, method, "ring", **options).points, rtol=0, atol=1e-10)


class Greedy(tw.Method):
    """Takes a second gradient at every fifth step."""

    def init(self, x, objective, network):
        return tw.State(x=x)

    def step(self, s, t, objective, network):
        for _ in range(1 if t % 5 else 2):
            s.x -= 0.1 * objective.gradient(s.x, t)


def test_a_method_that_asks_for_more_than_was_planned_gets_no_answer(monkeypatch):
    answers = []
    normal = objective.normal
    monkeypatch.setattr(objective, "normal", lambda *arguments: answers.append(1) or normal(*arguments))
    with pytest.raises(tw.RunError, match="more than the 20 gradients"):
        tw.run(blobs(), Greedy(), "ring", steps=20, privacy=PRIVACY)
    assert len(answers) == 20


def test_a_method_may_declare_its_queries():
    class Honest(Greedy):
        def queries(self, steps):
            return steps + steps // 5

    (entries,) = spent(tw.run(blobs(), Honest(), "ring", steps=20, privacy=PRIVACY).summary)
    assert entries[0]["queries"] == 24
    assert 3.99 < entries[0]["epsilon"] <= 4


class AsksEarly(Greedy):
    def prepare(self, x, objective, network):
        objective.gradient(x, 0)
        return self


class AsksLargeBatches(Greedy):
    def step(self, s, t, objective, network):
        objective.gradient(s.x, t, "full")


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (tw.DetCGD1(), "'det-cgd-1': its step size needs a smoothness matrix"),
        (tw.CFGD1(lr=0.1, preconditioner="identity"), "'cfgd-1': it needs a fractional gradient"),
        (tw.DetCGD1(**MATRIX, adaptive=True), "'det-cgd-1': it needs the loss"),
        (AsksEarly(), "'AsksEarly': it asks for a gradient in prepare"),
        (AsksLargeBatches(), "'AsksLargeBatches': it asks for a batch of full"),
    ],
)
def test_a_method_that_cannot_be_private_is_refused_before_any_trains(tmp_path, method, words):
    with pytest.raises(tw.InputError, match=words):
        tw.run(blobs(), [tw.DSGD(lr=0.1), method], "ring", steps=5, privacy=PRIVACY, out=tmp_path)
    assert not (tmp_path / "summary.json").exists()


def net(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 3))


class Remembers(nn.Module):
    def __init__(self, kind, only_in_eval=False):
        super().__init__()
        self.only_in_eval = only_in_eval
        if kind == "buffer":
            self.register_buffer("seen", torch.zeros(6), persistent=False)
        else:
            self.seen = nn.Parameter(torch.zeros(6), kind == "weights") if kind != "attribute" else torch.zeros(6)

    def forward(self, x):
        output = x + self.seen.detach()
        if not (self.only_in_eval and self.training):
            with torch.no_grad():
                self.seen += x.mean(0)
        return output


def contrastive(output, labels):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


BAD_MODELS = {
    "BatchNorm1d '1' mixes the rows": (net(nn.BatchNorm1d(6)), F.cross_entropy),
    "BatchNorm1d '1' mixes": (net(nn.BatchNorm1d(6, track_running_stats=False).eval()), F.cross_entropy),
    "it mixes the rows": (ZOO["mixes rows"].model, F.cross_entropy),
    "mean of its rows' own losses": (net(), contrastive),
    "must be the mean": (net(), nn.CrossEntropyLoss(reduction="sum")),
    "class_weight": (net(), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))),
    "buffer '1.seen' keeps statistics": (net(Remembers("buffer")), F.cross_entropy),
    "another result each time": (net(Remembers("buffer", only_in_eval=True)), F.cross_entropy),
    "changes its own weights": (net(Remembers("weights")), F.cross_entropy),
    "frozen parameter '1.seen'": (net(Remembers("frozen")), F.cross_entropy),
    "may remember rows": (net(Remembers("attribute", only_in_eval=True)), F.cross_entropy),
    "max_norm": (Custom(lambda m, x: m.table(x[:, 0].gt(0).long()), table=nn.Embedding(2, 3, max_norm=1)), F.nll_loss),
    "lazy layers": (nn.LazyLinear(3), F.cross_entropy),
    "a batch of one row": (Custom(lambda m, x: m.net(x).squeeze().flatten(1), net=net()), F.cross_entropy),
}


@pytest.mark.parametrize("words", BAD_MODELS)
def test_a_model_that_cannot_be_private_is_refused(words):
    problem = tw.Problem(*BAD_MODELS[words], ZOO["plain"].shards[2:])
    with pytest.raises(tw.InputError, match=words):
        tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1, privacy=PRIVACY)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epsilon": 0}, "privacy.epsilon must be greater than 0"),
        ({"epsilon": -1.0}, "privacy.epsilon must be greater than 0"),
        ({"epsilon": float("inf")}, "privacy.epsilon must be a finite number"),
        ({"epsilon": True}, "privacy.epsilon must be a valid number"),
        ({}, "privacy.epsilon is missing"),
        ({"epsilon": 1, "delta": 0}, "privacy.delta must be greater than 0"),
        ({"epsilon": 1, "clip": 0}, "privacy.clip must be greater"),
        ({"epsilon": 1, "noise": 2}, "unknown key 'privacy.noise'"),
        ({"epsilon": 1, "delta": 1 / 200}, "privacy.delta = 0.005 is too large for an agent with 200 rows.*0.001"),
    ],
)
def test_a_bad_budget_is_refused(settings, words):
    with pytest.raises(tw.InputError, match=words):
        tw.run(blobs(), tw.DSGD(lr=0.1), "ring", steps=1, privacy=tw.Privacy(**settings))


@pytest.mark.parametrize(
    ("problem", "settings", "words"),
    [
        (blobs(class_weight="balanced"), {}, "explicit weights"),
        (tw.Problem(*ZOO["plain"][:1], F.cross_entropy, ZOO["plain"].shards, class_weight={1: 2}), {}, "as a list"),
        (tw.Problem.from_functions([torch.sum], [0.0]), {}, "plain functions"),
        (blobs(), {"sampling": "cyclic"}, "cyclic"),
        (blobs(), {"stop_at": "accuracy>=0.9"}, "stop_at"),
        (blobs(), {"privacy": 1.0}, r"thinwire\.Privacy\(epsilon=1\)"),
    ],
)
def test_settings_that_would_leak_are_refused(problem, settings, words):
    with pytest.raises(tw.InputError, match=words):
        tw.run(problem, tw.DSGD(lr=0.1), "ring", steps=1, **{"privacy": PRIVACY} | settings)


def test_stated_classes_set_a_built_in_models_outputs():
    assert tw.run(blobs(classes=4), tw.DSGD(lr=0.1), "ring", steps=1).model.out_features == 4
    inputs, labels = blobs().shards[0]
    with pytest.raises(tw.InputError, match="whole numbers from 0 to 1"):
        tw.run(tw.Problem("softmax", None, [(inputs, labels + 0.5)], classes=2), tw.DSGD(lr=0.1), "ring", steps=1)


def test_a_loss_without_noise_never_ends_a_run():
    inputs = np.ones((50, 1))
    inputs[7] = 1e17
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    problem = tw.Problem(model, F.mse_loss, [(inputs, np.full((50, 1), 500.0))], metrics=["rmse"])
    result = tw.run(problem, tw.DSGD(lr=100, batch_size="full"), "ring", steps=10, privacy=PRIVACY)
    assert (result.status, result.metrics[-1]["step"], result.metrics[-1]["loss"]) == ("finished", 10, float("inf"))


def test_a_first_batch_is_an_ordinary_one(caplog):
    result = tw.run(blobs(), tw.DoCoM(lr=0.1, initial_batch_size=100), "ring", steps=4, privacy=PRIVACY)
    assert result.metrics[-1]["samples_per_agent"] == 5 * 16
    assert "initial_batch_size has no effect" in caplog.text


def test_agents_that_sleep_or_have_left_spend_nothing():
    events = [{"step": 10, "leave": [2]}, {"step": 25, "join": [2]}]
    conditions = tw.Conditions(awake=[1, 0.5, 1], event=events)
    result = tw.run(blobs(), tw.DoCoM(lr=0.1), "ring", steps=40, conditions=conditions, privacy=PRIVACY)
    awake, sleepy, away = (entry["queries"] for entry in spent(result.summary)[0])
    assert (awake, away) == (41, 41 - 15 + 1)
    assert 10 < sleepy < 32


def test_a_simulation_resumes_exactly_and_may_be_run_again(tmp_path):
    class StopError(Exception):
        pass

    def stop(row):
        if row["step"] == 15:
            raise StopError

    def run(**options):
        options = {"steps": 20, "eval_every": 5, "checkpoint_every": 10, "privacy": REPEATABLE} | options
        return tw.run(blobs(), tw.DoCoM(lr=0.1), "ring", out=tmp_path, **options)

    with pytest.raises(StopError):
        run(callback=stop)
    (running,) = spent(json.loads((tmp_path / "summary.json").read_text()))
    assert running[0]["epsilon"] > 3.99  # as nothing says how far it came
    with pytest.raises(tw.InputError, match=r"steps was 20 and is now 30\. Under privacy"):
        run(resume=True, steps=30)
    with pytest.raises(tw.InputError, match="cannot resume: privacy"):
        run(resume=True, privacy=None)
    resumed = run(resume=True)
    again = run(overwrite=True)
    assert torch.equal(resumed.points, again.points)
    assert spent(resumed.summary) == spent(again.summary)
    assert run(overwrite=True, privacy=PRIVACY).status == run(overwrite=True, privacy=PRIVACY).status == "finished"
