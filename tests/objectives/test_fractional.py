import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.integrate import quad
from scipy.special import expit
from support import make_instance

import thinwire as tw
from thinwire.objectives.fractional import Caputo
from thinwire.objectives.module import ModuleObjective
from thinwire.testing.problem import shards

X = torch.linspace(-1, 1, 8, dtype=torch.float64)
((INPUTS, LABELS),) = shards(1)


def as_module(objective):
    return ModuleObjective(
        objective.task, objective.local, objective.all_sizes, objective.seed, objective.device, False
    )


def logistic_objective():
    return make_instance(tw.Problem("logistic", None, shards(1), nonconvex=0.1)).objective


@pytest.mark.parametrize(("order", "delta"), [(0.1, 0), (0.5, 0.25), (0.95, -0.3), (1, 0)])
def test_the_closed_form_on_a_quadratic(order, delta):
    H = torch.tensor(INPUTS.T @ INPUTS / 60)
    found = tw.fractional_gradient(lambda x: x @ H @ x / 2 + x.sum(), X, order=order, mu=-0.3, delta=delta, nodes=1)
    assert torch.allclose(found, (H @ X + 1) * (1 - 0.3 * H.diag() * ((1 - order) / (2 - order) - delta)))


@pytest.mark.parametrize(("order", "delta"), [(0.2, 0), (0.7, 0.25)])
def test_adaptive_quadrature_on_the_logistic_loss(order, delta):
    def derivatives(j, shift):
        x = X.numpy() + shift * np.eye(8)[j]
        p = expit(INPUTS @ x)
        first = np.mean(INPUTS[:, j] * (p - LABELS)) + 0.2 * x[j] / (1 + x[j] ** 2) ** 2
        return first, np.mean(INPUTS[:, j] ** 2 * p * (1 - p)) + 0.2 * (1 - 3 * x[j] ** 2) / (1 + x[j] ** 2) ** 3

    def by_quad(j):
        h = -2 * derivatives(j, 0)[0]
        integral, _ = quad(
            lambda u: np.dot(derivatives(j, u * h), [1, -delta * h]), 0, 1, weight="alg", wvar=(-order, 0)
        )
        return (1 - order) * integral

    found = logistic_objective().fractional_gradient(X, 1, Caputo(order, -2.0, delta, 20))[0]
    assert found.numpy() == pytest.approx([by_quad(j) for j in range(8)], rel=1e-8)


@pytest.mark.parametrize("order", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("mu", [-1.0, -0.0675, 0.2])
def test_proposition_one(order, mu):
    objective = logistic_objective()
    K = np.linalg.eigvalsh(INPUTS.T @ INPUTS / 240 + 0.2 * np.eye(8)).max() * (1 - order) / (2 - order)
    gradient = objective.gradient(X, 1, "full")
    distance = (objective.fractional_gradient(X, 1, Caputo(order, mu, nodes=10)) - gradient).abs()
    assert ((distance > 0) & (distance <= K * (mu * gradient).abs())).all()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("model", ["logistic", "two-layer-logistic", "sigmoid-linear", "softmax"])
def test_autograd_agrees_with_the_closed_forms(model, sparse):
    classes, kind = 2 if "logistic" in model else 3, scipy.sparse.csr_array if sparse else np.array
    data = [
        (kind(x[:size] * (x[:size] > 0.3)), np.arange(size) % classes)
        for (x, _), size in zip(shards(2), (7, 30), strict=True)
    ]
    objective = make_instance(tw.Problem(model, None, data, l2=0.01, nonconvex=0.1, weighting="size")).objective
    x = torch.randn(2, objective.size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rule, only = Caputo(0.3, -0.8, 0.2, 4), np.array([[0, objective.size - 1], [5, 2]])
    module = as_module(objective)
    for batch_size in ("full", 5):
        objective.batch_size = module.batch_size = batch_size
        assert objective.backends.backend_for(batch_size).name == "closed form"
        assert torch.allclose(objective.gradient(x, 3), module.gradient(x, 3))
        whole = objective.fractional_gradient(x, 3, rule)
        assert torch.allclose(whole, module.fractional_gradient(x, 3, rule))
        sent = whole * torch.zeros_like(x).scatter_(1, torch.tensor(only), 1)
        assert torch.allclose(objective.fractional_gradient(x, 3, rule, only), sent)
        assert torch.allclose(module.fractional_gradient(x, 3, rule, only), sent)
    closed = objective.scores(x, objective.statistics)
    plain = module.scores(x, objective.statistics)
    for name in ("loss", "accuracy"):
        assert closed.sums[name] == pytest.approx(plain.sums[name])


@pytest.mark.parametrize("call", ["gradient", "loss"])
def test_the_first_call_through_the_module_is_at_the_given_point(call, monkeypatch):
    problem = tw.Problem("logistic", None, shards(2))
    x = torch.ones(2, 8, dtype=torch.float64)
    closed = getattr(make_instance(problem).objective, call)(x, 1)
    monkeypatch.setattr("thinwire.kernels.is_compiled", lambda tensor: False)
    objective = make_instance(problem).objective
    torch.testing.assert_close(getattr(objective, call)(x, 1), closed)
    assert objective.backends.closed_form is None


def test_a_function_with_a_branch_and_a_matrix_argument():
    def function(x):
        return x.square().sum() if x.sum() > 0 else x.sum()

    found = tw.fractional_gradient(function, torch.ones(2, 3), order=0.5, mu=-0.3, coordinates=[1, 4])
    assert found.tolist() == pytest.approx([1.6, 1.6])
