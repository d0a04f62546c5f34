"""The contract of a compressor."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context, make_compressor
from thinwire.compressors.base import codec_of
from thinwire.kernels import random
from thinwire.testing.problem import require


def check_compressor(
    compressor: Compressor | str, shapes: tuple[tuple[int, ...], ...] = ((6, 5), (10,)), draws: int = 300
) -> None:
    """Hold a compressor to its length and its constant, on rows with the given parameter shapes.

    The rows are Gaussian, heavy-tailed, all ties, a single spike and zero, in float32 and float64. Expectations are
    taken over `draws` keys, and may be off by five standard errors.
    """
    compressor = make_compressor(compressor)
    for dtype in (torch.float32, torch.float64):
        context = Context(shapes, dtype)
        delta, omega = compressor.delta(context), compressor.omega(context)
        require(delta is not None or omega is not None, "it states neither delta nor omega")
        for name, x in _rows(context).items():
            keys = random.make_keys(0, 0, draws, 1, random.PROBE)
            decoded = torch.stack([_round_trip(compressor, x, context, key) for key in keys]).double()
            errors, energy = (decoded - x).square().sum(1), float(x.double().square().sum())
            least = float(errors.mean() - 5 * errors.std() / draws**0.5) - 1e-6 * energy
            if delta is not None:
                require(least <= (1 - delta) * energy, f"on the {name} row its error is above what delta allows")
            if omega is not None:
                require(least <= omega * energy, f"on the {name} row its error is above what omega allows")
                bias = (decoded.mean(0) - x).square().sum()
                require(bias <= (25 * omega / draws + 1e-12) * energy, f"on the {name} row it is biased")


def _rows(context: Context) -> dict[str, Tensor]:
    noise = torch.randn(context.size, generator=context.generator(), dtype=context.dtype)
    spike = noise * (torch.arange(context.size) == context.size // 2)
    return {"Gaussian": noise, "heavy-tailed": noise**5, "tied": noise.sign(), "spike": spike, "zero": 0 * noise}


def _round_trip(compressor: Compressor, x: Tensor, layout: Context, key: np.uint64) -> Tensor:
    def context(sender: bool) -> Context:
        made = Context(layout.shapes, layout.dtype, 1, np.array([key]))
        made.state = compressor.initial_state(made) if sender else {}
        return made

    given, limit = x.clone(), compressor.max_bytes(layout)
    data = compressor.encode(given, context(sender=True))
    require(torch.equal(given, x), "encode changed its input")
    require(
        data == compressor.encode(x, context(sender=True)), "it draws from something other than context.generator()"
    )
    fits = len(data) == limit if compressor.fixed_length else len(data) <= limit
    require(fits, f"it packed {len(data)} bytes, and max_bytes is {limit}")
    decoded = compressor.decode(data, context(sender=False))
    require(
        (decoded.shape, decoded.dtype) == (x.shape, x.dtype), "decode returns another shape or type than it was given"
    )
    require(decoded.isfinite().all(), "decode returns values that are not finite")
    applied = (
        codec_of(compressor)
        .packet(
            x[None], None, replace(sender := context(sender=True), state={k: v[None] for k, v in sender.state.items()})
        )
        .rows
    )
    require(torch.equal(applied.dense(len(x))[0], decoded), "its packet differs from the round trip")
    return decoded
