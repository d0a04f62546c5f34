"""The compressor "bits:B" against its formula, in the compiled loops and in plain PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinwire as tw
from thinwire import kernels
from thinwire.compressors import make_compressor
from thinwire.kernels.quantise import dequantise, quantise

KINDS = {
    "normal": lambda x: x,
    "heavy": lambda x: x**5,
    "flat": torch.sign,
    "sparse": lambda x: x * (x > 2.5),
    "tiny": lambda x: x * 1e-30,
    "huge": lambda x: x * 1e30,
}


def round_trip(rows, bits):
    codes, scales = quantise(rows, bits)
    return dequantise(codes, scales, bits)


def by_the_formula(block, bits):
    top = 2 ** (bits - 1) - 0.5
    if not block.any():
        return block
    step = min(abs(block).max(), (bits + 1) / 2 * np.sqrt(np.mean(block**2))) / top
    level = np.clip(np.floor(block / step) + 0.5, -top, top)
    return level * (block @ level) / (level @ level)


@pytest.mark.parametrize("is_compiled", [True, False])
@given(st.integers(1, 700), st.integers(1, 8), st.sampled_from(list(KINDS)))
def test_both_paths_follow_the_formula(is_compiled, d, bits, kind):
    normal = torch.randn(2, d, generator=torch.Generator().manual_seed(d), dtype=torch.float64)
    rows = KINDS[kind](normal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "is_compiled", lambda _: is_compiled)
        found = round_trip(rows, bits)
        single = round_trip(rows.float(), bits)
    expected = [np.concatenate([by_the_formula(block.numpy(), bits) for block in row.split(256)]) for row in rows]
    torch.testing.assert_close(found, torch.tensor(np.array(expected)), rtol=1e-12, atol=0)
    assert (single - found).norm() <= 0.01 * found.norm()  # a value at the edge of a level may fall either way
    delta = 1 / min(d, 256)
    assert (rows - found).square().sum() <= (1 - delta + 1e-12) * rows.square().sum()


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows(is_compiled, value, monkeypatch):
    monkeypatch.setattr(kernels, "is_compiled", lambda _: is_compiled)
    rows = torch.ones(2, 300)
    rows[1, 7] = value
    assert round_trip(rows, 2).isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize(("bits", "d", "length"), [(1, 1, 5), (2, 256, 68), (3, 257, 105), (8, 1000, 1016)])
def test_a_message_has_the_documented_length(bits, d, length):
    context = tw.Context(((d,),), torch.float32)
    assert len(make_compressor(f"bits:{bits}").encode(torch.ones(d), context)) == length
