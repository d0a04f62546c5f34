"""The built-in compressors: their contract, their lengths, their names, and the examples in their docstrings."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_example_runs

import thinwire as tw
from thinwire.compressors import COMPRESSORS, make_compressor
from thinwire.compressors.cosine import Cosine
from thinwire.compressors.per_tensor import PerTensor
from thinwire.compressors.rand_k import RandK
from thinwire.kernels.random import make_keys
from thinwire.testing import check_compressor

NAMES = ["none", "top-k:{k}", "top-k:{k},16-bit", "sign-top-k:{k}", "rand-k:{k}", "qsgd:1", "qsgd:5", "qsgd:16", "sign"]
NAMES += ["bits:1", "bits:2", "bits:8"]
NAMES_WITH_COUNTS = list(dict.fromkeys(name.format(k=k) for name in NAMES for k in (1, "30%", "100%")))

values = st.one_of(st.sampled_from([0.0, -0.0, 1.0, -1.0]), st.floats(-1e6, 1e6, width=32))


@st.composite
def rows_and_k(draw):
    x = torch.tensor(draw(st.lists(values, min_size=1, max_size=70)))
    return x, draw(st.sampled_from([1, len(x)]) | st.integers(1, len(x)))


def context_for(x, keys=1):
    return tw.Context(((len(x),),), x.dtype, 1, make_keys(0, 0, keys, 1, 16))


def round_trip(name, x):
    compressor = make_compressor(name)
    context = context_for(x)
    return compressor.decode(compressor.encode(x, context), context)


@pytest.mark.parametrize("name", [*NAMES_WITH_COUNTS, "top-k:2%", "sign-top-k:90%", "top-k:10%,per-tensor"])
def test_a_message_is_packed_on_its_device_into_the_bytes_that_the_cpu_gives(name, monkeypatch):
    compressor = make_compressor(name)
    x = torch.randn(333, generator=torch.Generator().manual_seed(0))
    context = context_for(x)
    packet = compressor.packet(x[None], None, context)
    expected = compressor.pack(packet, 0, context)
    on_device = compressor.packet(x[None].to("meta"), None, context)  # which has no values that could be read back
    pieces = compressor.pieces(on_device, 0, context)
    assert all(piece.is_meta for piece in pieces)
    assert sum(map(len, pieces)) == len(expected)
    monkeypatch.setattr("thinwire.kernels.is_compiled", lambda tensor: False)
    assert compressor.pack(packet, 0, context) == expected


def test_every_built_in_compressor_is_among_the_names():
    assert {type(make_compressor(name)) for name in NAMES_WITH_COUNTS} == set(COMPRESSORS.values())


@pytest.mark.parametrize("kind", [*COMPRESSORS.values(), PerTensor, Cosine])
def test_the_example_in_the_docstring_runs(kind):
    names = {kind.__name__: kind, "Context": tw.Context, "make_compressor": make_compressor, "torch": torch}
    assert_example_runs(kind, names)


@pytest.mark.parametrize("option", ["", ",per-tensor"])
@pytest.mark.parametrize("name", NAMES_WITH_COUNTS)
def test_contract(name, option):
    check_compressor(name + option, draws=100 if name.startswith(("rand", "qsgd")) else 2)
    assert str(make_compressor(name + option)) == name + option


@pytest.mark.parametrize("name", ["rand-k:3", "qsgd:1", "rand-k:2,per-tensor"])
def test_the_contraction_form_of_an_unbiased_compressor(name):
    compressor = make_compressor(name)
    context = tw.Context(((6, 5), (10,)), torch.float32)
    contraction = compressor.as_contraction(context)
    assert contraction.delta(context) == pytest.approx(1 / (1 + compressor.omega(context)))
    check_compressor(contraction, draws=100)


@pytest.mark.parametrize("name", ["none,dct", "sign-top-k:30%,dct", "rand-k:3,per-tensor,dct"])
def test_the_cosine_transform_keeps_the_contract(name):
    check_compressor(name, draws=30)
    assert str(make_compressor(name)) == name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["sign-top-k:30%,dct", "qsgd:2,dct", "rand-k:3,per-tensor,dct"])
def test_the_cosine_transform_of_a_block_is_that_of_its_rows(name, dtype):
    compressor = make_compressor(name)
    context = tw.Context(((3, 49), (3,)), dtype, 1, make_keys(0, 0, 7, 1, 16))
    block = torch.randn(7, 150, generator=context.generator(), dtype=dtype)
    decoded = compressor.packet(block, None, context).rows.dense(150)
    for row, key, found in zip(block, context.keys, decoded, strict=True):
        own = tw.Context(context.shapes, dtype, 1, key[None])
        assert torch.equal(found, compressor.decode(compressor.encode(row, own), own))


def test_the_cosine_transform_sends_a_smooth_matrix_in_few_values():
    wave = torch.cos(torch.pi * 3 * (torch.arange(50) + 0.5) / 50)
    x = torch.cat([wave, 2 * wave + 1, torch.tensor([0, 7])])
    context = tw.Context(((2, 50), (2,)), torch.float32)
    compressor = make_compressor("top-k:4,dct")
    assert torch.allclose(compressor.decode(compressor.encode(x, context), context), x, atol=1e-5)


def test_per_tensor_sends_a_small_tensor_whole():
    context = tw.Context(((6, 5), (2,)), torch.float32)
    assert make_compressor("rand-k:3,per-tensor").max_bytes(context) == 4 * (3 + 2)
    with pytest.raises(tw.InputError, match="k = 33 is above the 32"):
        make_compressor("rand-k:33,per-tensor").max_bytes(context)


def test_the_contract_catches_a_bias():
    class Biased(RandK):
        def packet(self, rows, base, context):
            return super().packet(0.4 * rows, base, context)

    with pytest.raises(AssertionError, match="biased"):
        check_compressor(Biased(20))


@given(rows_and_k(), st.sampled_from(NAMES), st.sampled_from([torch.float32, torch.float64]))
def test_a_packet_is_the_round_trip(case, name, dtype):
    x, k = case
    x = x.to(dtype)
    compressor = make_compressor(name.format(k=k))
    block = torch.stack([x, x.flip(0), 0 * x])
    context = context_for(x, keys=3)
    packet = compressor.packet(block, torch.zeros_like(block), context)
    direct = packet.rows.dense(len(x))
    for i, (row, key, expected) in enumerate(zip(block, context.keys, direct, strict=True)):
        own = tw.Context(context.shapes, dtype, 1, key[None])
        data = compressor.encode(row, own)
        assert len(data) == compressor.max_bytes(own)
        assert data == compressor.pack(packet, i, context)
        assert torch.equal(compressor.decode(data, own), expected)
    assert not direct[2].any()


@given(rows_and_k())
def test_top_k_keeps_the_largest_and_ties_go_to_the_lower_index(case):
    x, k = case
    kept = torch.zeros(len(x), dtype=torch.bool)
    kept[sorted(range(len(x)), key=lambda j: -abs(x[j]))[:k]] = True
    assert torch.equal(round_trip(f"top-k:{k}", x), x * kept)
    signs = torch.where(x < 0, -1, 1) * kept
    assert torch.allclose(round_trip(f"sign-top-k:{k}", x), signs * x[kept].abs().mean())


@given(rows_and_k(), st.sampled_from(["top-k:{k}", "top-k:{k},16-bit", "sign-top-k:{k}", "sign"]))
def test_deterministic_compressors_contract(case, name):
    x, k = case
    name = name.format(k=k)
    error = (x - round_trip(name, x)).double().square().sum()
    delta = make_compressor(name).delta(context_for(x))
    assert error <= (1 - delta + 1e-6) * x.double().square().sum() + 1e-70


@given(st.integers(1, 10**9), st.floats(0, 1))
def test_lengths_meet_their_formulas(d, share):
    k = max(1, int(d * share**8))
    context = tw.Context(((d,),), torch.float32)
    positions = min(d, k * (2 + math.log2(d / k)))
    bits = {
        "none": 32 * d,
        f"top-k:{k}": 32 * k + positions,
        f"sign-top-k:{k}": k + positions + 32,
        f"rand-k:{k}": 32 * k,
        "qsgd:4": 5 * d + 32,
        "sign": d + 32,
    }
    for name, limit in bits.items():
        assert make_compressor(name).max_bytes(context) <= limit / 8 + 8


@pytest.mark.parametrize("name", ["top-k:3", "sign-top-k:3", "rand-k:100000"])
def test_positions_beyond_what_a_float_can_count(name):
    d = 2**24 + 5
    if name.startswith("rand"):
        kept = round_trip(name, torch.ones(d)).nonzero()[:, 0]
        assert len(kept) == 100_000
        assert (kept % 2).float().mean() == pytest.approx(0.5, abs=0.01)
    else:
        x = torch.zeros(d).index_fill_(0, torch.tensor([1, d - 4, d - 2]), -2.0)
        assert torch.equal(round_trip(name, x), x)


@pytest.mark.parametrize(("share", "d", "k"), [("5%", 79_510, 3975), ("29%", 100, 29), ("0.1%", 10, 1)])
def test_a_share_rounds_down_exactly(share, d, k):
    assert make_compressor(f"rand-k:{share}").max_bytes(tw.Context(((d,),), torch.float32)) == 4 * k


@given(st.sampled_from(NAMES), st.integers(0, 2**32), st.integers(-2, 2))
def test_a_decoder_refuses_or_reads_any_bytes(name, seed, extra):
    compressor = make_compressor(name.format(k=5))
    context = tw.Context(((90,),), torch.float32)
    data = np.random.default_rng(seed).bytes(compressor.max_bytes(context) + extra)
    try:
        outcome = compressor.decode(data, context).shape
    except ValueError:
        outcome = "refused"
    assert outcome in (["refused"] if extra else ["refused", (90,)])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("topk:5", "Did you mean 'top-k'"),
        ("top-k", "top-k:K"),
        ("top-k:0", "k must be"),
        ("top-k:0.05", "k must be"),
        ("top-k:101%", "k must be"),
        ("qsgd:0", "1 to 16 bits"),
        ("sign,16-bit", "only top-k"),
        ("sign,per-layer", "per-tensor"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(tw.InputError, match=message):
        make_compressor(name)
