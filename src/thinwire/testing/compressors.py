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
    taken over `draws` keys, and may be off by five standard errors. A compressor with state takes them twice: each
    as a sender's first message, and then all in turn from one sender.
    """
    compressor = make_compressor(compressor)
    keys = random.make_keys(0, 0, draws, 1, random.PROBE)
    for dtype in (torch.float32, torch.float64):
        context = Context(shapes, dtype)
        rows, constants = _rows(context), (compressor.delta(context), compressor.omega(context))
        require(constants != (None, None), "it states neither delta nor omega")
        for name, x in rows.items():
            decoded = [_Sender(compressor, context, key).round_trip(x, key) for key in keys]
            _check_constants(x, decoded, *constants, f"on the {name} row")
        if (sender := _Sender(compressor, context, keys[0])).state:
            for name in (*rows, "Gaussian"):  # a zero row can spoil the state for what follows
                decoded = [sender.round_trip(rows[name], key) for key in keys]
                _check_constants(rows[name], decoded, *constants, f"with its state carried, on the {name} row")


def _check_constants(x: Tensor, draws: list[Tensor], delta: float | None, omega: float | None, where: str) -> None:
    decoded = torch.stack(draws).double()
    errors, energy = (decoded - x).square().sum(1), float(x.double().square().sum())
    least = float(errors.mean() - 5 * errors.std() / len(draws) ** 0.5) - 1e-6 * energy
    if delta is not None:
        require(least <= (1 - delta) * energy, f"{where} its error is above what delta allows")
    if omega is not None:
        require(least <= omega * energy, f"{where} its error is above what omega allows")
        bias = (decoded.mean(0) - x).square().sum()
        require(bias <= (25 * omega / len(draws) + 1e-12) * energy, f"{where} it is biased")


def _rows(context: Context) -> dict[str, Tensor]:
    noise = torch.randn(context.size, generator=context.generator(), dtype=context.dtype)
    spike = noise * (torch.arange(context.size) == context.size // 2)
    return {"Gaussian": noise, "heavy-tailed": noise**5, "tied": noise.sign(), "spike": spike, "zero": 0 * noise}


class _Sender:
    """Keeps its state as a run does: as a block of one row, which each packet moves on."""

    def __init__(self, compressor: Compressor, layout: Context, key: np.uint64) -> None:
        self._compressor, self._layout, self._step = compressor, layout, 0
        first = compressor.initial_state(replace(layout, step=1, keys=np.array([key])))
        self.state = {name: value[None].clone() for name, value in first.items()}

    def round_trip(self, x: Tensor, key: np.uint64) -> Tensor:
        self._step += 1
        compressor, context = self._compressor, replace(self._layout, step=self._step, keys=np.array([key]), state={})
        given, limit = x.clone(), compressor.max_bytes(self._layout)
        data = self._encode(given, context)
        require(torch.equal(given, x), "encode changed its input")
        require(data == self._encode(x, context), "it draws from something other than context.generator()")
        fits = len(data) == limit if compressor.fixed_length else len(data) <= limit
        require(fits, f"at message {self._step} it packed {len(data)} bytes, and max_bytes is {limit}")
        decoded = compressor.decode(data, context)
        is_alike = (decoded.shape, decoded.dtype) == (x.shape, x.dtype)
        require(is_alike, "decode returns another shape or type than it was given")
        require(decoded.isfinite().all(), f"at message {self._step} decode returns values that are not finite")
        applied = codec_of(compressor).packet(x[None], None, replace(context, state=self.state)).rows
        require(torch.equal(applied.dense(len(x))[0], decoded), "its packet differs from the round trip")
        return decoded

    def _encode(self, x: Tensor, context: Context) -> bytes:
        state = {name: rows[0].clone() for name, rows in self.state.items()}
        return self._compressor.encode(x, replace(context, state=state))
