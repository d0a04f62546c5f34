"""The methods with a server. A step's mean and variance are checked exactly, by trying every sketch."""

import itertools

import numpy as np
import pytest
import torch
from support import make_instance, start_run, train_file, write_experiment

import thinwire as tw
from thinwire.experiments.papers import PAPERS
from thinwire.objectives.fractional import Caputo
from thinwire.testing.problem import shards

PROBLEM = tw.Problem("logistic", None, [(inputs[:, :4], labels) for inputs, labels in shards(2)], nonconvex=0.1)
D = np.eye(4) + 0.3 * np.outer([1, -1, 2, 0.5], [1, -1, 2, 0.5])
WEIGHT = np.array([[2, 1, 0, 0], [1, 3, -1, 0], [0, -1, 2, 0.5], [0, 0, 0.5, 1]])
START = torch.tensor([0.3, -0.2, 0.5, 1.0], dtype=torch.float64)


def expected_square(matrix, d=4, k=2):
    """Return `E[S M S]` for rand-k."""
    return d / k * ((d - k) * np.diag(matrix.diagonal()) + (k - 1) * matrix) / (d - 1)


def over_all_sketches(method, monkeypatch, change):
    """`change(state)` after one real step from START, for each of the two agents' 36 pairs of sketches."""
    instance = make_instance(PROBLEM)
    results = []
    monkeypatch.setattr(instance.objective.replica, "start", START.clone())
    for pair in itertools.product(itertools.combinations(range(4), 2), repeat=2):
        monkeypatch.setattr("thinwire.compressors.rand_k.subsets", lambda *_, pair=pair: np.array(pair))
        run = start_run(method, instance)
        run.advance(pause_every=1)
        results.append(change(run.state).numpy())
    return np.array(results), instance.objective


def assert_moments(samples, rows, weight, outer):
    """The samples are `outer` times the mean of the independently sketched rows."""
    mean = outer @ rows.mean(0)
    inner = outer.T @ weight @ outer
    variance = sum(row @ (expected_square(inner) - inner) @ row for row in rows) / len(rows) ** 2
    assert samples.mean(0) == pytest.approx(mean)
    assert np.mean([sample @ weight @ sample for sample in samples]) == pytest.approx(mean @ weight @ mean + variance)


@pytest.mark.parametrize("kind", [tw.CFGD1, tw.CFGD2, tw.DetCGD1, tw.DetCGD2])
def test_one_steps_mean_and_second_moment(kind, monkeypatch):
    method = kind(D=D, compressor="rand-k:2", mu=-0.5)
    moves, objective = over_all_sketches(method, monkeypatch, lambda state: START - state.x)
    gradients = objective.fractional_gradient(START, 1, Caputo(method.order, -0.5)).numpy()
    if kind.variant == 1:
        assert_moments(moves, gradients, WEIGHT, D)
    else:
        assert_moments(moves, gradients @ D, WEIGHT, np.eye(4))


@pytest.mark.parametrize("order", [1.0, 0.2])
def test_marinas_mean_and_second_moment(order, monkeypatch):
    method = tw.DetMARINA(D=D, compressor="rand-k:2", p=0.3, order=order)
    rule = Caputo(order)
    monkeypatch.setattr(tw.Network, "coin", lambda *_: False)
    sketched, objective = over_all_sketches(method, monkeypatch, lambda state: state.g)
    before = objective.fractional_gradient(START, 1, rule).numpy()
    after = objective.fractional_gradient(START - torch.tensor(D @ before.mean(0)), 1, rule).numpy()
    assert_moments(sketched - before.mean(0), after - before, WEIGHT, np.eye(4))
    monkeypatch.setattr(tw.Network, "coin", lambda *_: True)
    whole, _ = over_all_sketches(method, monkeypatch, lambda state: state.g)
    assert whole == pytest.approx(np.tile(after.mean(0), (36, 1)))


def test_marinas_coin_has_the_chance_k_over_d():
    result = tw.run(PROBLEM, tw.DetMARINA(compressor="rand-k:1"), steps=4000)
    assert result.summary["methods"]["det-marina"]["settings"]["p"] == 0.25
    assert result.metrics[-1]["bytes_per_agent"] / 4000 == pytest.approx(0.25 * 16 + 0.75 * 4, rel=0.03)


def test_the_average_gradient_is_measured_in_the_normalised_step_size():
    instance = make_instance(PROBLEM, average_gradient=True, eval_every=1)
    run = start_run(tw.CFGD1(D=0.1 * D, compressor="rand-k:2"), instance)
    terms = []
    for _ in range(5):
        gradient = run.objective.gradient(run.x, 0).mean(0).numpy()
        terms.append(gradient @ D @ gradient / np.linalg.det(D) ** (1 / 4))
        run.advance()
    assert run.evaluate()["average_gradient"] == pytest.approx(np.mean(terms))


def test_a_fractional_order_leaves_an_error_that_shrinks_with_mu():
    methods = [tw.DetMARINA(order=0.2, mu=mu, label=str(mu), compressor="rand-k:2") for mu in (-0.1, -0.01, 0.0)]
    rows = tw.run(PROBLEM, methods, steps=1000, dtype="float64").metrics
    large, small, none = (row["grad_norm"] for row in rows if row["step"] == 1000)
    assert large == pytest.approx(10 * small, rel=0.05)
    assert none < 1e-12 < small


def test_server_and_gossip_methods_share_an_experiment(tmp_path):
    methods = [{"name": "ef21", "lr": 0.1}, {"name": "dsgd", "lr": 0.1}]
    server, gossip = (row for row in train_file(write_experiment(tmp_path, method=methods)).rows if row["step"] == 20)
    assert (server["consensus_gap"], gossip["bytes_down_per_agent"]) == (None, None)
    assert server["bytes_down_per_agent"] == 21 * 12 * 4


@pytest.mark.slow
def test_the_figures_on_a1a(real_data):
    path = PAPERS["cfgd-distributed"].path
    quick = ["eval_every=10000"]
    skipped = [f"method.{label}.steps=1" for label in ("DCFGD scalar", "det-CGD 2", "DCFGD 2", "DAG-GT", "DMFW")]
    last = {row["method"]: row for row in train_file(path, *quick, *skipped, case="a1a-40").rows}
    found = [last[label]["average_gradient"] for label in ("DCGD", "DCGD-mat", "det-CGD 1", "DCFGD 1")]
    assert found == pytest.approx([1.21, 0.35, 0.144, 0.145], rel=0.15)
    assert last["det-MARINA"]["grad_norm"] < 1e-4
