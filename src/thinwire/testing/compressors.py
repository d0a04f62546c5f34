"""Checks that a compressor keeps to the length and the error that it states."""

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
    """Check that a compressor's messages are within its `max_bytes`, and its error within its `delta` or `omega`.

    The rows are Gaussian, heavy-tailed, all ties, a single spike and zero, in float32 and float64. Each is sent as a
    sender's first message. If the compressor has state, one sender then also sends all of them in turn.

    Args:
        shapes: the shapes of the parameter tensors that make up a row.
        draws: how often each row is sent, with other random draws. The mean error may be off by five standard errors.

    Example:
        >>> check_compressor("top-k:25%", draws=5)
    """
    compressor = make_compressor(compressor)
    keys = random.make_keys(0, 0, draws, 1, random.PROBE)
    for dtype in (torch.float32, torch.float64):
        context = Context(shapes, dtype)
        rows = _test_rows(context)
        delta = compressor.delta(context)
        omega = compressor.omega(context)
        require(delta is not None or omega is not None, "it states neither delta nor omega")

        for name, x in rows.items():
            decoded = [_Sender(compressor, context, key).round_trip(x, key) for key in keys]
            _check_error(x, decoded, delta, omega, f"on the {name} row")

        sender = _Sender(compressor, context, keys[0])
        if sender.state:
            # The zero row can spoil the state for what follows, so an ordinary one comes again after it.
            for name in (*rows, "Gaussian"):
                decoded = [sender.round_trip(rows[name], key) for key in keys]
                _check_error(rows[name], decoded, delta, omega, f"with its state carried, on the {name} row")


def _check_error(x: Tensor, draws: list[Tensor], delta: float | None, omega: float | None, where: str) -> None:
    """Check the mean squared error of the round trips of `x`, and with `omega`, that their mean is `x`."""
    decoded = torch.stack(draws).double()
    errors = (decoded - x).square().sum(1)
    energy = float(x.double().square().sum())
    # The true mean error is almost surely above this, which allows for both sampling and round-off.
    error_at_least = float(errors.mean() - 5 * errors.std() / len(draws) ** 0.5) - 1e-6 * energy
    if delta is not None:
        require(error_at_least <= (1 - delta) * energy, f"{where} its error is above what delta allows")
    if omega is not None:
        require(error_at_least <= omega * energy, f"{where} its error is above what omega allows")
        squared_bias = (decoded.mean(0) - x).square().sum()
        require(squared_bias <= (25 * omega / len(draws) + 1e-12) * energy, f"{where} it is biased")


def _test_rows(context: Context) -> dict[str, Tensor]:
    noise = torch.randn(context.size, generator=context.generator(), dtype=context.dtype)
    spike = noise * (torch.arange(context.size) == context.size // 2)
    return {"Gaussian": noise, "heavy-tailed": noise**5, "tied": noise.sign(), "spike": spike, "zero": 0 * noise}


class _Sender:
    """One agent that sends messages through the compressor, and checks each of them.

    It keeps the compressor's state as a run does: with a row for each agent, which making a packet updates.
    """

    def __init__(self, compressor: Compressor, layout: Context, key: np.uint64) -> None:
        self._compressor = compressor
        self._layout = layout
        self._step = 0
        first_state = compressor.initial_state(replace(layout, step=1, keys=np.array([key])))
        self.state = {name: value[None].clone() for name, value in first_state.items()}

    def round_trip(self, x: Tensor, key: np.uint64) -> Tensor:
        """Send `x` as the next message, with the random draws of `key`, and return what arrives."""
        self._step += 1
        context = replace(self._layout, step=self._step, keys=np.array([key]), state={})
        data = self._checked_encode(x, context)
        decoded = self._checked_decode(data, x, context)
        # A run makes packets for all its agents at once, perhaps by a faster path, which must give the same.
        packet = codec_of(self._compressor).packet(x[None], None, replace(context, state=self.state))
        require(torch.equal(packet.rows.dense(len(x))[0], decoded), "its packet differs from the round trip")
        return decoded

    def _checked_encode(self, x: Tensor, context: Context) -> bytes:
        limit = self._compressor.max_bytes(self._layout)
        given = x.clone()
        data = self._encode(given, context)
        require(torch.equal(given, x), "encode changed its input")
        require(data == self._encode(x, context), "it draws from something other than context.generator()")
        fits = len(data) == limit if self._compressor.fixed_length else len(data) <= limit
        require(fits, f"at message {self._step} it packed {len(data)} bytes, and max_bytes is {limit}")
        return data

    def _checked_decode(self, data: bytes, x: Tensor, context: Context) -> Tensor:
        decoded = self._compressor.decode(data, context)
        is_alike = decoded.shape == x.shape and decoded.dtype == x.dtype
        require(is_alike, "decode returns another shape or type than it was given")
        require(decoded.isfinite().all(), f"at message {self._step} decode returns values that are not finite")
        return decoded

    def _encode(self, x: Tensor, context: Context) -> bytes:
        """Encode with a copy of the state, so that doing it again must give the same bytes."""
        state = {name: rows[0].clone() for name, rows in self.state.items()}
        return self._compressor.encode(x, replace(context, state=state))
