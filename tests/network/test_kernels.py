"""The compiled loops against the plain PyTorch path, which serves CUDA."""

from types import SimpleNamespace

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
from thinwire.compressors.packing import PositionCode
from thinwire.kernels import random
from thinwire.kernels.coding import codes_in, planes_of
from thinwire.kernels.combine import rescaled
from thinwire.kernels.measure import length_of, sketch_of
from thinwire.kernels.quantise import dequantise, quantise
from thinwire.kernels.rows import Entries, picked
from thinwire.kernels.select import plain_top_k, top_k, top_k_added
from thinwire.testing.problem import shards
from thinwire.testing.processes import require_same_metrics
from thinwire.training.instance import require_room
from thinwire.transport.collectives import Collectives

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
        for positions, values in (top_k(x, k, minus), plain_top_k(rows, k)):
            assert torch.equal(positions, expected)
            torch.testing.assert_close(values, rows.gather(1, expected), rtol=0, atol=0, equal_nan=True)


def test_top_k_adds_only_finite_rows_to_the_copy():
    x, copy = torch.randn(2, 3, 500, generator=torch.Generator().manual_seed(0))
    x[1, 7] = torch.inf
    positions, values = top_k(x, 20, copy)
    expected = copy.scatter_add(1, positions, values)
    expected[1] = copy[1]
    assert all(map(torch.equal, top_k_added(x, 20, copy), (positions, values)))
    assert torch.equal(copy, expected)


def on_both_paths(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "is_compiled", lambda tensor: False)
        plain = work()
    return work(), plain


@given(st.integers(1, 700), st.integers(1, 8))
def test_bits_are_packed_on_the_device_as_on_the_cpu(count, width):
    codes = torch.randint(2**width, (count,), generator=torch.Generator().manual_seed(count), dtype=torch.uint8)
    planes, plain = on_both_paths(lambda: planes_of(codes, width))
    assert torch.equal(planes, plain)
    assert all(torch.equal(read, codes) for read in on_both_paths(lambda: codes_in(planes, width, count)))


@pytest.mark.parametrize("sizes", [[14], [3, 0, 2000, 1], [2**18 + 5000, 40]])
def test_sketches_and_lengths_are_the_same_on_both_paths(sizes):
    tensors = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    torch.testing.assert_close(*on_both_paths(lambda: sketch_of(tensors)), rtol=1e-12, atol=1e-12)
    compiled, plain = on_both_paths(lambda: list(map(length_of, tensors)))
    assert compiled == pytest.approx(plain, rel=1e-12)


def test_small_loops_give_the_bits_of_pytorch():
    x, y = torch.randn(2, 4, 2**14)
    pixels = torch.randint(256, (5, 1, 6, 6), dtype=torch.uint8)
    positions = np.array([[3, 0], [1, 9], [7, 7], [2, 5]])
    assert torch.equal(*on_both_paths(lambda: rescaled(pixels, 1 / 78.5, -0.42, torch.float32)))
    assert torch.equal(*on_both_paths(lambda: picked(x, y, positions, 119 / 7)[1].values))
    assert torch.equal(*on_both_paths(lambda: Entries(x[:3, :2], torch.tensor([[0, 1], [2, 3], [4, 5]])).mean(6)))
    torch.testing.assert_close(*on_both_paths(lambda: tw.combine(x, -0.03, y)))


CODE = PositionCode(30, 600)
PLAIN_FORMS = {
    "top-k": lambda x: top_k(x, 30, x.flip(1)),
    "bits": lambda x: dequantise(*quantise(x, 2), 2),
    "packing": lambda x: codes_in(planes_of((x[0] > 0).byte(), 3), 3, x.shape[1]),
    "positions": lambda x: torch.cat(CODE.pieces(top_k(x, 30)[0][0])),
    "combine": lambda x: tw.combine(x, 0.3, x.square(), minus=x.flip(0)),
}


@pytest.mark.parametrize("name", PLAIN_FORMS)
def test_torch_compile_takes_the_plain_forms_in_one_graph(name, monkeypatch):
    monkeypatch.setattr(kernels, "is_compiled", lambda tensor: False)
    x = torch.randn(3, 600)
    whole = torch.compile(PLAIN_FORMS[name], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(whole(x), PLAIN_FORMS[name](x))


def test_a_state_is_checked_against_the_memory_of_its_card(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: SimpleNamespace(total_memory=10**6))
    arguments = (torch.nn.Linear(100, 100), 10, [tw.DoCoM(lr=0.1)], Collectives())
    require_room(*arguments, "cpu")
    with pytest.raises(tw.InputError, match=r"needs about 5\.66 MB of memory, of 1 MB on cuda:0"):
        require_room(*arguments, "cuda")


def test_batches_that_are_drawn_ahead_are_those_of_their_steps():
    objective = make_instance(tw.Problem("logistic", None, shards(6))).objective
    for t, size in [(1, 4), (2, 4), (2, 7), (3, 4), (500, 4), (2, 4), (2, 5000)]:
        expected = random.integers(objective.keys(t, random.BATCH), objective.sizes, size)
        assert np.array_equal(objective.rows_at(t, size), expected)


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
