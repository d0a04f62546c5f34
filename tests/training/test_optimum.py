"""The gap and the distance to the optimum, and problems that are plain functions."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import make_instance, timeless, train_file, write_experiment

import thinwire as tw

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(60, 3)) * [1, 10, 0.1]
CENTRES, SCALES = torch.tensor(RNG.normal(size=(4, 3))), torch.tensor(RNG.uniform(0.5, 2, (4, 3)))
LEAST_AT = (SCALES * CENTRES).sum(0) / SCALES.sum(0)


def shards(targets):
    return list(zip(np.split(INPUTS, 3), np.split(targets, 3), strict=True))


def quadratics(start=0.0, **options):
    functions = [lambda x, a=a, c=c: (a * (x - c) ** 2).sum() / 2 for a, c in zip(SCALES, CENTRES, strict=True)]
    return tw.Problem.from_functions(functions, np.full(3, start), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_solved_optimum_is_scikit_learns(dtype):
    labels = (INPUTS[:, 0] + RNG.normal(size=60) > 0).astype(int)
    fitted = LogisticRegression(C=1 / (0.01 * 60), fit_intercept=False, solver="newton-cholesky", tol=1e-14)
    best = fitted.fit(INPUTS, labels).coef_[0]
    least = np.logaddexp(0, -(2 * labels - 1) * (INPUTS @ best)).mean() + 0.005 * best @ best
    problem = tw.Problem("logistic", None, shards(labels), l2=0.01, optimum="solve")
    first = tw.run(problem, tw.DSGD(lr=0.01), "ring", steps=1, dtype=dtype).metrics[0]
    assert (first["optimality_gap"], first["distance"]) == pytest.approx(
        (np.log(2) - least, np.linalg.norm(best)), 1e-9
    )


def test_least_squares_are_solved_to_the_last_digits():
    targets, design = RNG.normal(size=60), np.column_stack([INPUTS, np.ones(60)])
    best = np.linalg.solve(design.T @ design / 30 + 0.1 * np.eye(4), design.T @ targets / 30)
    instance = make_instance(tw.Problem("softmax", None, shards(targets), l2=0.1, optimum="solve"))
    measured = instance.optimum.measure(torch.tensor(best), instance.objective.statistics[0])
    assert measured == pytest.approx({"optimality_gap": 0, "distance": 0}, abs=1e-12)


@pytest.mark.parametrize("optimum", ["solve", LEAST_AT])
def test_tracking_reaches_the_optimum_of_unlike_quadratics_and_dsgd_does_not(optimum):
    methods = [tw.GNSD(lr=0.05, batch_size="full"), tw.DSGD(lr=0.05, batch_size="full")]
    result = tw.run(quadratics(optimum=optimum), methods, "ring", steps=500, eval_every=500)
    assert result.metrics[0]["distance"] == pytest.approx(LEAST_AT.norm())
    assert result.metrics[1]["distance"] < 1e-10 < 1e-3 < result.metrics[3]["distance"]
    assert torch.allclose(result.points, LEAST_AT.expand(4, 3), atol=1e-10)
    assert torch.equal(result.state["x"], result.points)
    assert torch.allclose(result.states["dsgd", 0]["x"].mean(0), result.models["dsgd", 0].x)


def test_noise_has_the_stated_size_and_the_loss_has_it_too():
    objective = make_instance(quadratics(noise=2.0)).objective
    objective.restart(16)
    x, exact = torch.ones(4, 3).double(), SCALES * (1 - CENTRES)
    noise = torch.stack([objective.gradient(x, t) - exact for t in range(300)])
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 0.5), abs=0.03)
    assert objective.samples == 300 * 4 * 16
    assert torch.allclose(objective.gradient(x, 5, "full"), exact)
    assert torch.allclose(
        (objective.loss(x + 1e-6, 5) - objective.loss(x - 1e-6, 5)) / 2e-6, objective.gradient(x, 5).sum(1)
    )


@pytest.mark.parametrize("method", [tw.DoCoM(lr=0.1), tw.CFGD1(), tw.CFGD2(), tw.FedAvg(lr=0.1), tw.DetMARINA()])
def test_functions_serve_every_family_and_resume(method, tmp_path, no_report):
    problem = quadratics(start=5.0, noise=0.01, optimum=LEAST_AT)
    tw.run(problem, method, "ring", steps=40, eval_every=20, out=tmp_path, stop_at="step>=20")
    resumed = tw.run(problem, method, "ring", steps=40, eval_every=20, out=tmp_path, resume=True)
    assert timeless(resumed.metrics) == timeless(tw.run(problem, method, "ring", steps=40, eval_every=20).metrics)
    assert resumed.metrics[-1]["optimality_gap"] < resumed.metrics[0]["optimality_gap"] / 2


def test_a_wrong_optimum_is_noted(caplog):
    tw.run(quadratics(optimum=LEAST_AT + 0.1), tw.GNSD(lr=0.1, batch_size="full"), "ring", steps=100)
    assert caplog.text.count("is not the least") == 1


def test_there_is_no_gap_while_an_agent_is_away():
    away = tw.Conditions(event=[{"step": 3, "leave": [1]}])
    rows = tw.run(quadratics(optimum=LEAST_AT), tw.DSGD(lr=0.1), "complete", steps=4, eval_every=2, conditions=away)
    assert [row["optimality_gap"] is None for row in rows.metrics] == [False, False, True]


@pytest.mark.parametrize(
    ("function", "optimum", "cause"),
    [
        (lambda x: 1.0, None, "must return one number"),
        (lambda x: x[5], None, "agent 0's function failed"),
        (lambda x: x.log().sum(), None, "is -inf at the start"),
        (lambda x: x.sum(), "solve", "found no point"),
        (lambda x: x.sum(), [1.0], "has 1 numbers"),
    ],
)
def test_a_bad_function_or_optimum_is_named(function, optimum, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.run(tw.Problem.from_functions([function], np.zeros(2), optimum=optimum), tw.DSGD(lr=0.1), "ring", steps=1)


@pytest.mark.parametrize(
    ("key", "cause"), [("name=mlp", "is for logistic"), ("l2=0", "needs l2"), ("nonconvex=1", "is for")]
)
def test_only_a_convex_model_is_solved(tmp_path, key, cause):
    with pytest.raises(tw.InputError, match=cause):
        train_file(write_experiment(tmp_path, model={"optimum": "solve"}), f"model.{key}")


def test_a_saved_model_or_a_list_serves_as_the_optimum(tmp_path):
    path = write_experiment(tmp_path)
    weights = train_file(path, out=tmp_path / "first").models[0].weight[0].tolist()
    for optimum in ("first", weights):
        rows = train_file(path, f"model.optimum={optimum}").rows
        assert (rows[0]["distance"], rows[-1]["distance"]) == pytest.approx((np.linalg.norm(weights), 0), abs=1e-7)
