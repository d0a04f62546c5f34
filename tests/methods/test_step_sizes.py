"""Each rule against its matrix inequality, worked out here with dense NumPy."""

import itertools
import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.linalg import block_diag, sqrtm
from support import make_instance, train_file, write_experiment

import thinwire as tw
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.sketch import Sketch
from thinwire.testing.problem import shards

SHAPES = ["scalar", "identity", "diagonal", "inverse", "inverse-sqrt", "optimal"]
RIDGE = 2 * 0.1 + 0.01


def smoothness(agents):
    """Return each agent's `L_i`."""
    return [inputs.T @ inputs / (4 * len(inputs)) + RIDGE * np.eye(8) for inputs, _ in shards(agents)]


def prepared(method, agents, model="logistic"):
    """Return the method's `D` as a dense array, and the facts of its rule."""
    instance = make_instance(tw.Problem(model, None, shards(agents), l2=0.01, nonconvex=0.1))
    step = instance.prepare(method).step_size
    return (step @ torch.eye(instance.objective.size, dtype=torch.float64)).numpy(), step.facts


def over_all_sketches(matrix, k):
    """Return the mean of `S M S` over every sketch `S` that rand-k can draw."""
    d = len(matrix)
    sketches = [np.diag(np.isin(range(d), kept) * d / k) for kept in itertools.combinations(range(d), k)]
    return np.mean([S @ matrix @ S for S in sketches], 0)


def top(matrix, relative_to=None):
    """Return the least `c` with `matrix ⪯ c relative_to`, which by default is the largest eigenvalue."""
    return np.linalg.eigvals(matrix if relative_to is None else np.linalg.solve(relative_to, matrix)).real.max()


def second_moment(variant, D, L, k=3):
    return over_all_sketches(D @ L @ D, k) if variant == 1 else D @ over_all_sketches(L, k) @ D


@pytest.mark.parametrize("k", range(1, 6))
def test_the_second_moment_is_the_mean_over_all_sketches(k):
    matrix = smoothness(1)[0][:5, :5]
    found = Sketch(5, 5 / k - 1, k).second_moment(Matrix.of(matrix)).dense()
    assert found == pytest.approx(over_all_sketches(matrix, k))


@pytest.mark.parametrize("preconditioner", SHAPES)
@pytest.mark.parametrize("kind", [tw.CFGD1, tw.CFGD2])
def test_one_agents_rule_is_tight(kind, preconditioner):
    D, _ = prepared(kind(preconditioner=preconditioner, compressor="rand-k:3"), 1)
    (L,) = smoothness(1)
    assert top(second_moment(kind.variant, D, L), D) <= 1 + 1e-9
    known = top(L) * np.eye(8) if preconditioner == "scalar" else L
    assert top(second_moment(kind.variant, D, known), D) == pytest.approx(1)


@pytest.mark.parametrize("target", [1e-4, 1e3])
@pytest.mark.parametrize("preconditioner", SHAPES)
@pytest.mark.parametrize("kind", [tw.DetCGD1, tw.DetCGD2])
def test_several_agents_meet_all_three_conditions(kind, preconditioner, target):
    D, facts = prepared(kind(preconditioner=preconditioner, compressor="rand-k:3", target=target), 3)
    L = np.mean(smoothness(3), 0)
    noise = max(top(L_i @ (second_moment(kind.variant, D, L) - D @ L @ D)) for L_i in smoothness(3))
    allowed = 3 * target * np.linalg.det(D) ** (1 / 8) / (4 * facts["heterogeneity"])
    used = [top(D @ L @ D, D), noise / (3 / 100), noise / allowed]
    assert max(used) <= 1 + 1e-9
    assert preconditioner == "scalar" or max(used) == pytest.approx(1)


@pytest.mark.parametrize("compressor", ["rand-k:3", "qsgd:2"])
@pytest.mark.parametrize("agents", [1, 3])
def test_optimal_has_the_largest_determinant(agents, compressor):
    shapes = SHAPES if agents == 1 else ["scalar", "identity", "diagonal", "optimal"]
    *others, best = (
        np.linalg.det(prepared(tw.CFGD1(preconditioner=p, compressor=compressor), agents)[0]) for p in shapes
    )
    assert best > 1.001 * max(others)


@pytest.mark.parametrize("preconditioner", SHAPES)
def test_marinas_rule(preconditioner):
    D, _ = prepared(tw.DetMARINA(preconditioner=preconditioner, compressor="rand-k:3", p=0.2), 3)
    own = smoothness(3)
    L = np.mean(own, 0)
    if preconditioner == "scalar":
        L = top(L) * np.eye(8)
        own = [top(L_i) * np.eye(8) for L_i in own]
    b = np.mean([top(L_i) * top(L_i, L) for L_i in own])
    used = top(((1 - 0.2) / (3 * 0.2) * b * top(over_all_sketches(D, 3) - D) + 1) * L, np.linalg.inv(D))
    assert used == pytest.approx(1)


def test_another_unbiased_compressor_uses_its_variance_constant():
    D, _ = prepared(tw.CFGD1(compressor="qsgd:2"), 1)
    inner = D @ smoothness(1)[0] @ D
    assert top(inner + 8 / 9 * inner.diagonal().max() * np.eye(8), D) == pytest.approx(1)


@pytest.mark.parametrize("preconditioner", ["identity", "diagonal", "inverse", "optimal"])
@pytest.mark.parametrize("kind", [tw.CFGD1, tw.CFGD2])
def test_the_layerwise_rule_is_tight_in_each_block(kind, preconditioner):
    D, _ = prepared(kind(preconditioner=preconditioner, compressor="rand-k:3", layerwise=True), 1, "two-layer-logistic")
    (L,) = smoothness(1)
    assert pytest.approx(block_diag(D[:8, :8], D[8:, 8:])) == D
    for block in (D[:8, :8], D[8:, 8:]):
        assert top(second_moment(kind.variant, block, 2 * L), block) == pytest.approx(1)
    whole = np.tile(L - RIDGE * np.eye(8), (2, 2)) + RIDGE * np.eye(16)
    assert top(whole, block_diag(2 * L, 2 * L)) <= 1


def test_the_layerwise_rule_for_several_agents():
    method = tw.CFGD2(compressor="rand-k:3", layerwise=True, target=1e3)
    D = prepared(method, 3, "two-layer-logistic")[0][:8, :8]
    L = 2 * np.mean(smoothness(3), 0)
    noise = max(top(sqrtm(2 * L_i) @ (second_moment(2, D, L) - D @ L @ D) @ sqrtm(2 * L_i)) for L_i in smoothness(3))
    assert max(top(D @ L @ D, D), noise / (3 / 100)) == pytest.approx(1)


@pytest.mark.parametrize("preconditioner", ["scalar", "identity", "diagonal"])
@pytest.mark.parametrize(("kind", "agents"), [(tw.CFGD1, 1), (tw.CFGD1, 3), (tw.CFGD2, 3), (tw.DetMARINA, 3)])
def test_rules_without_a_matrix_agree_with_the_dense_ones(kind, agents, preconditioner, monkeypatch):
    method = kind(preconditioner=preconditioner, compressor="rand-k:3")
    dense, _ = prepared(method, agents)
    monkeypatch.setattr("thinwire.stepsizes.curvature.DENSE_UP_TO", 0)
    monkeypatch.delattr("thinwire.objectives.smoothness.LogisticSmoothness.dense")
    monkeypatch.delattr("thinwire.objectives.smoothness.Smoothness.dense")
    assert prepared(method, agents)[0] == pytest.approx(dense, rel=1e-7)


def test_lr_replaces_omega_and_step_scale_multiplies_it():
    assert prepared(tw.CFGD1(lr=0.5, step_scale=3), 3)[0] == pytest.approx(
        np.diag(1.5 / np.mean(smoothness(3), 0).diagonal())
    )
    assert prepared(tw.CFGD1(step_scale=3), 3)[0] == pytest.approx(3 * prepared(tw.CFGD1(), 3)[0])


def test_another_models_smoothness_is_estimated_per_layer(caplog):
    ((inputs, labels),) = shards(1)
    problem = tw.Problem(
        torch.nn.Linear(8, 1), lambda out, y: (out[:, 0] - y).square().mean(), [(inputs, labels * 1.0)]
    )
    instance = make_instance(problem)
    estimate = instance.objective.smoothness(instance.start()[0], layerwise=True)
    hessians = [top(2 * inputs.T @ inputs / 60), 2]
    assert [estimate.diagonal(0, block)[0] for block in (0, 1)] == pytest.approx(2 * np.array(hessians), rel=0.02)
    assert "is an estimate" in caplog.text


def test_a_large_mu_is_warned_of(caplog):
    prepared(tw.CFGD1(), 1)
    assert not caplog.text
    prepared(tw.CFGD1(mu=-1.0), 1)
    assert "guarantee ends" in caplog.text


@pytest.mark.parametrize(("k", "expected"), [(1, 0.22228), (3, 0.57645)])
def test_the_optimal_step_size_on_heart_scale(real_data, tmp_path, k, expected):
    method = {"name": "cfgd-1", "preconditioner": "optimal", "compressor": f"rand-k:{k}"}
    data = {"source": "heart_scale", "agents": 1}
    model = {"l2": 0.0, "nonconvex": 0.1}
    summary = train_file(write_experiment(tmp_path, data=data, model=model, method=[method])).summary
    assert summary["methods"]["cfgd-1"]["runs"][0]["step_det_root"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": 0}, r"order must lie in \(0, 1\]"),
        ({"order": 1.5}, r"order must lie in \(0, 1\]"),
        ({"order": 1, "delta": 0.1}, "needs delta = 0"),
        ({"compressor": "rand-k:9"}, "k = 9 is above the 8 values"),
        ({"compressor": "top-k:2"}, "biased.*rand-k"),
        ({"D": np.diag([1.0] * 7 + [-1])}, "not positive definite.*eigenvalue -1"),
        ({"D": np.triu(np.ones((8, 8)))}, "not positive definite.*symmetric"),
        ({"D": [1.0, 2.0]}, "8 diagonal entries"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(tw.InputError, match=message):
        prepared(tw.CFGD1(**settings), 3)


@pytest.mark.parametrize("preconditioner", ["diagonal", "inverse", "optimal"])
def test_a_singular_smoothness_matrix_is_refused(preconditioner):
    ((inputs, labels),) = shards(1)
    instance = make_instance(tw.Problem("logistic", None, [(inputs * (np.arange(8) > 1), labels)]))
    with pytest.raises(tw.InputError, match=r"singular, as 2 features are zero.*Add a penalty"):
        instance.prepare(tw.CFGD1(preconditioner=preconditioner))


def test_a_dense_step_size_that_cannot_fit_is_refused():
    problem = tw.Problem("logistic", None, [(scipy.sparse.eye_array(2, 10**6), np.array([0, 1]))], l2=0.1)
    with pytest.raises(tw.InputError, match=r"1,000,000 x 1,000,000 needs about 96 TB.*diagonal"):
        make_instance(problem).prepare(tw.CFGD1(preconditioner="inverse"))


def test_optimal_says_how_to_install_its_solver(monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(tw.InputError, match="pip install"):
        prepared(tw.CFGD1(preconditioner="optimal"), 1)
