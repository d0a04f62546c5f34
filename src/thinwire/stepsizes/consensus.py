"""Chooses the consensus step γ of compressed gossip, if the user gives none.

γ starts in proportion to the share of a vector that the compressor passes on. It is then lowered if it would overshoot.

Gossip overshoots because public copies are stale. Between two messages about an entry, an agent keeps pulling on the
same old value. With `w` the total weight that it gives its neighbours, it moves by `γ w` of the difference in each step
that the entry waits. So the limit on γ is set by the agent with the largest `w`, and by how seldom an entry is sent.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from thinwire.compressors import Compressor, Context
from thinwire.compressors.cosine import Cosine
from thinwire.compressors.per_tensor import PerTensor
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.kernels import random

MARGIN = 0.6
"""The share of the limit that a lowered γ takes. Just under the limit, gossip settles but magnifies noise in bursts."""


class Probe(NamedTuple):
    """What a compressor, as a contraction, does to a Gaussian vector. Neither share is below the worst case, δ."""

    energy: float
    """The share of the vector's energy, or squared norm, that it passes on."""
    entries: float
    """The share of the entries that it sends."""
    delta: float
    """The share of the energy that it promises to pass on, for any vector."""
    omega: float | None
    """The variance constant of its unbiased form, or None if it has no such form."""
    is_blind: bool
    """Whether it picks entries without regard to their size, as rand-k does."""


def consensus_step(compressor: Compressor, context: Context, graph: Graph, timetable: Timetable | None = None) -> float:
    """Return γ in proportion to the energy that the compressor passes on, or a lower one if that would overshoot.

    It goes by the measured energy, as the worst case δ is far too cautious. That gives the DoCoM paper's tuned steps
    for top-5% and top-10% on a ring.
    """
    if graph.agents == 1:
        return 1.0
    parts = probe_parts(compressor, context)
    whole = probe(compressor, context) if isinstance(compressor, Cosine | PerTensor) else parts[0]
    step = _rounded(0.9 * whole.energy / max(graph.spread, 0.9))

    # Each part that is compressed by itself can overshoot by itself, so the lowest limit holds.
    limit = _rounded(min(_stability_limit(part, graph) for part in set(parts)))
    is_sparse_and_biased = any(part.omega is None and part.entries < 1 for part in parts)
    usable_share = _usable_share_of_limit(graph) if is_sparse_and_biased else 1
    if step > usable_share * limit:
        step = MARGIN * limit

    if timetable and whole.delta < 1:  # links that take turns weigh more, so a stale copy pulls harder
        step *= min(1.0, _largest_weight(graph) / timetable.largest_weight)
    return _rounded(step)


def diffusion_step(compressor: Compressor, context: Context, graph: Graph, alpha: float) -> float:
    """Return γ for CEDAS: the usual one, or a lower one if the compressor's error would feed itself.

    In CEDAS, gossip changes a correction that moves the point at every step, so each message's error is summed twice.
    With an unbiased compressor that error grows from about `γ w = 2 α² / ω` on. For a biased one, `1 - δ` replaces ω.
    """
    error = max(1 - part.delta if part.omega is None else part.omega for part in probe_parts(compressor, context))
    limit = math.inf
    if error and graph.agents > 1:
        limit = 0.5 * alpha**2 / (error * _largest_weight(graph))
    return _rounded(min(limit, consensus_step(compressor, context, graph)))


def probe(compressor: Compressor, context: Context) -> Probe:
    """Measure a compressor on a few Gaussian vectors. They are fixed, so that every process and seed finds the same."""
    contraction = compressor.as_contraction(context)
    draws = max(1, min(16, 10_000 // context.size))  # one long vector averages as well as many short ones
    lost_shares = []
    sent_shares = []
    for key in random.make_keys(0, 0, draws, 0, random.PROBE):
        message = _first_message(contraction, context, key)
        x = torch.randn(context.size, generator=message.generator(), dtype=context.dtype)
        received = contraction.decode(contraction.encode(x, message), message)
        lost_shares.append(float((x - received).norm() / x.norm()) ** 2)
        sent_shares.append(int(received.count_nonzero()) / context.size)

    # With the same key, a blind compressor picks the same places of the last vector when that is reversed.
    message = _first_message(contraction, context, key)
    received_reversed = contraction.decode(contraction.encode(x.flip(0), message), message)

    delta = contraction.delta(context) or 0.0
    return Probe(
        energy=max(1 - sum(lost_shares) / draws, delta),
        entries=max(sum(sent_shares) / draws, delta),
        delta=delta,
        omega=compressor.omega(context),
        is_blind=torch.equal(received != 0, received_reversed != 0),
    )


def probe_parts(compressor: Compressor, context: Context) -> list[Probe]:
    """Measure each part of a row that is compressed by itself: each shape of tensor, or else the whole row."""
    return [probe(inner, part) for inner, part in _parts(compressor, context)]


def _first_message(compressor: Compressor, context: Context, key: np.ndarray) -> Context:
    """Return the context of a sender's first message, with its random draws set by `key`."""
    message = Context(context.shapes, context.dtype, keys=key[None])
    message.state = compressor.initial_state(message)
    return message


def _parts(compressor: Compressor, context: Context) -> Iterator[tuple[Compressor, Context]]:
    if isinstance(compressor, Cosine):  # an orthogonal change of basis, which gossip does not notice
        yield from _parts(compressor.inner, context)
    elif isinstance(compressor, PerTensor):
        one_of_each_shape = {part.shapes: (inner, part) for _, inner, part in compressor.parts(context)}
        for inner, part in one_of_each_shape.values():
            yield from _parts(inner, part)
    else:
        yield compressor, context


def _stability_limit(part: Probe, graph: Graph) -> float:
    """Return the γ above which gossip with this compressor diverges, even with no gradients."""
    if part.omega is not None:
        # Entries wait a random number of steps T, with mean 1 / p, and E (1 - γ w T)² < 1 up to γ w = 2 p / (2 - p).
        p = min(part.energy, part.entries) if part.is_blind else part.energy
        return 0.9 * 2 * p / (2 - p) / _largest_weight(graph)
    # The largest entries are sent in turn, so each waits about 1 / p steps, and the overshoot must stay below 2.
    # Rare messages bear a little more. The exponent is fitted to where pure gossip starts to diverge.
    return 2 * part.entries**0.94 / _largest_effective_weight(graph)


def _largest_weight(graph: Graph) -> float:
    """Return the largest `w`: the total weight that any one agent gives its neighbours."""
    return float(1 - graph.matrix.diagonal().min())


def _largest_effective_weight(graph: Graph) -> float:
    """Return the largest `w (1 - 1 / m²)`, where an agent has `m` neighbours, counted as at least 2.

    Neighbours that are few also move towards the agent, which softens its overshoot. The factor is a measured one.
    """
    own_weight = graph.matrix.diagonal()
    w = 1 - own_weight
    sum_of_squares = graph.matrix.power(2).sum(1) - own_weight**2
    neighbours = w**2 / sum_of_squares  # their number if the links weigh the same; a weak link counts for less
    return float((w * (1 - 1 / neighbours.clip(min=2) ** 2)).max())


def _usable_share_of_limit(graph: Graph) -> float:
    """Return the share of the limit up to which a sparse, biased compressor keeps its γ.

    The fitted limit is too high on some graphs: top-k diverges at 0.94 of it on a torus, and at 0.87 on a tree.
    """
    degrees = np.bincount(graph.links.ravel())
    if degrees.max() <= 2:  # a ring or a path
        return 1.0
    if degrees.min() == degrees.max():
        return 0.85
    return 0.75


def _rounded(step: float) -> float:
    """Return a step of at most 1, with two significant digits.

    It rounds to nine digits first, so that hosts whose eigenvalues differ by round-off break a tie in the same way.
    """
    nine_digits = float(f"{min(step, 1.0):.9g}")
    return float(f"{nine_digits:.2g}")
