"""The compiled loops against the plain PyTorch path, which serves CUDA."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods.cases import CONTRACT
from scipy.stats import chisquare
from support import make_instance, start_run

import thinwire as tw
from thinwire import kernels
from thinwire.kernels import random
from thinwire.kernels.select import top_k
from thinwire.testing.problem import shards
from thinwire.testing.processes import require_same_metrics

METHODS = [method for method, _ in CONTRACT.values()]
METHODS += [tw.DoCoM(lr=0.05, compressor=name, label=name) for name in ("top-k:3", "sign-top-k:3,per-tensor", "none")]


ROW_KINDS = {
    "normal": lambda x: x,
    "ties": torch.round,
    "sorted": lambda x: x.sort().values,
    "sparse": lambda x: x * (x > 2.5),
    "nan": lambda x: x.where(x < 3, torch.nan),
}


@given(st.integers(1, 30_000), st.floats(0, 1), st.sampled_from(list(ROW_KINDS)), st.booleans())
def test_top_k_is_a_stable_sort(d, share, kind, double):
    generator = torch.Generator().manual_seed(d)
    k = max(1, int(d * share**3))
    x, base = torch.randn(2, 2, d, generator=generator, dtype=torch.float64 if double else torch.float32)
    x = ROW_KINDS[kind](x)
    for minus in (None, base):
        rows = x if minus is None else x - minus
        expected = rows.abs().sort(descending=True, stable=True).indices[:, :k].sort().values
        positions, values = top_k(x, k, minus)
        assert torch.equal(positions, expected)
        torch.testing.assert_close(values, rows.gather(1, expected), rtol=0, atol=0, equal_nan=True)


def test_draws_depend_on_the_key_alone():
    keys = random.make_keys(7, 0, 6, 3, random.BATCH)
    assert np.array_equal(keys[4:], random.make_keys(7, 4, 2, 3, random.BATCH))
    others = [random.make_keys(*key) for key in ((8, 0, 6, 3, 0), (7, 0, 6, 4, 0), (7, 0, 6, 3, 1))]
    assert len(set(np.concatenate([keys, *others, random.split_keys(keys, 0)]))) == 30
    # SplitMix64's first output from the seed 0. Stored runs resume only while these bits stay the same.
    assert random.uniform(np.zeros(1, np.uint64), 1)[0, 0] == (0xE220A8397B1DCDAF >> 11) * 2.0**-53


def test_draws_are_uniform():
    keys = random.make_keys(0, 0, 20_000, 0, 0)
    subsets = random.subsets(keys, 6, 3)
    as_bit_masks = (1 << subsets).sum(1)
    _, counts = np.unique(as_bit_masks, return_counts=True)
    assert len(counts) == 20  # 6 choose 3
    assert chisquare(counts).pvalue > 0.001
    integers = random.integers(keys, np.full(len(keys), 7), 3)
    assert chisquare(np.bincount(integers.ravel())).pvalue > 0.001


@pytest.mark.parametrize("graph", ["star", "complete"])
def test_the_plain_path_gives_the_same_run(graph, monkeypatch):
    problem = tw.Problem("logistic", None, shards(6), l2=0.1)
    settings = {"steps": 6, "eval_every": 6, "dtype": "float64"}
    compiled = tw.run(problem, METHODS, graph, **settings).metrics
    monkeypatch.setattr(kernels, "is_compiled", lambda tensor: False)
    plain = tw.run(problem, METHODS, graph, **settings).metrics
    for row in (*compiled, *plain):
        del row["samples_per_agent"]  # through autograd, each moved point costs a gradient
    require_same_metrics(compiled, plain, "on the plain path")


@pytest.mark.parametrize("model", ["logistic", "mlp"])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.label or method.name)
def test_a_step_never_reads_from_its_device(method, model, monkeypatch):
    """A meta tensor holds no values, so whatever would make a GPU synchronise raises here."""
    monkeypatch.setattr("thinwire.training.instance.choose_device", lambda name: torch.device("meta"))
    monkeypatch.setattr("thinwire.objectives.equivalence.agree", lambda *_: True)  # the probes come before the steps
    instance = make_instance(tw.Problem(model, None, shards(6), nonconvex=0.1), "complete", torch.float32)
    changes = {"D": 0.1, "batch_size": 4} if hasattr(method, "D") else {}
    run = start_run(method.model_copy(update=changes), instance)
    for _ in range(2):
        run.driver.take_step()
    assert run.x.is_meta


@pytest.mark.parametrize("factor", [0.3, 1, torch.linspace(0, 1, 37)])
@pytest.mark.parametrize("target", [None, "x", "y", "minus"])
@pytest.mark.parametrize("layout", ["plain", "strided", "shared"])
@pytest.mark.parametrize("has_minus", [True, False])
def test_combine_is_its_formula(factor, target, layout, has_minus):
    terms = {name: torch.randn(37, 3).T if layout == "strided" else torch.randn(3, 37) for name in ("x", "y", "minus")}
    if layout == "shared" and target != "y":
        terms["y"] = torch.randn(37)
    before = [term.clone() for term in terms.values()]
    x, y, minus = before
    out = terms.get(target)
    found = tw.combine(terms["x"], factor, terms["y"], minus=terms["minus"] if has_minus else None, out=out)
    difference = y - minus if has_minus else y
    torch.testing.assert_close(found, x + factor * difference)
    assert out is None or (found is out and out._version > 0)
    assert all(torch.equal(now, was) for now, was in zip(terms.values(), before, strict=True) if now is not out)


def test_combine_rounds_a_finer_term_only_at_the_end():
    x = torch.ones(2, 9)
    y = torch.full((2, 9), -1 + 1e-10, dtype=torch.float64)
    torch.testing.assert_close(tw.combine(x, 1, y), torch.full((2, 9), 1e-10), rtol=1e-5, atol=0)
