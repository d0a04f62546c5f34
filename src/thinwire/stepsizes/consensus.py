"""The automatic consensus step γ of compressed gossip.

Between two messages about an entry, an agent keeps pulling on the same stale public copy. With `w` the weight that it
gives its neighbours, it overshoots by `γ w` for each step that the entry waits. So the limit on γ is set by the agent
with the largest `w`, and by how seldom an entry is sent.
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
    """What a compressor's contraction form does to a Gaussian vector. Neither share is below the worst case, δ."""

    energy: float
    """The share of the energy that it passes on."""
    entries: float
    """The share of the entries that it sends."""
    delta: float
    omega: float | None
    is_blind: bool
    """Whether it picks entries without regard to their size."""


def consensus_step(compressor: Compressor, context: Context, graph: Graph, timetable: Timetable | None = None) -> float:
    """In proportion to the energy that is passed on, unless that is above the limit of a part compressed by itself.

    The worst-case δ is far too cautious. This gives the DoCoM paper's tuned steps for top-5% and top-10% on a ring.
    """
    if graph.agents == 1:
        return 1.0
    parts = probe_parts(compressor, context)
    whole = probe(compressor, context) if isinstance(compressor, Cosine | PerTensor) else parts[0]
    step = _rounded(0.9 * whole.energy / max(graph.spread, 0.9))
    limit = _rounded(min(_limit(part, graph) for part in set(parts)))
    is_sparse = any(part.omega is None and part.entries < 1 for part in parts)
    step = step if step <= (_headroom(graph) if is_sparse else 1) * limit else MARGIN * limit
    if timetable and whole.delta < 1:  # links that take turns weigh more, so a stale copy pulls harder
        step *= min(1.0, _largest_weight(graph) / timetable.largest_weight)
    return _rounded(step)


def diffusion_step(compressor: Compressor, context: Context, graph: Graph, alpha: float) -> float:
    """γ for CEDAS, where gossip drives the velocity of `X`, so that the error of each message is summed twice.

    With an unbiased compressor that error feeds itself from about `γ w = 2 α² / ω` on. A biased one has `1 - δ` for ω.
    """
    error = max(1 - part.delta if part.omega is None else part.omega for part in probe_parts(compressor, context))
    limit = 0.5 * alpha**2 / (error * _largest_weight(graph)) if error and graph.agents > 1 else math.inf
    return _rounded(min(limit, consensus_step(compressor, context, graph)))


def probe(compressor: Compressor, context: Context) -> Probe:
    """The draws are fixed, so that every process and every seed finds the same."""
    contraction, errors, entries = compressor.as_contraction(context), [], []
    for key in random.make_keys(0, 0, max(1, min(16, 10_000 // context.size)), 0, random.PROBE):
        message = _message(contraction, context, key)
        x = torch.randn(context.size, generator=message.generator(), dtype=context.dtype)
        received = contraction.decode(contraction.encode(x, message), message)
        errors.append(float((x - received).norm() / x.norm()) ** 2)
        entries.append(int(received.count_nonzero()) / context.size)
    again = _message(contraction, context, key)
    is_blind = torch.equal(received != 0, contraction.decode(contraction.encode(x.flip(0), again), again) != 0)
    delta = contraction.delta(context) or 0.0
    energy, sent = 1 - sum(errors) / len(errors), sum(entries) / len(entries)
    return Probe(max(energy, delta), max(sent, delta), delta, compressor.omega(context), is_blind)


def probe_parts(compressor: Compressor, context: Context) -> list[Probe]:
    return [probe(*part) for part in _parts(compressor, context)]


def _message(compressor: Compressor, context: Context, key: np.ndarray) -> Context:
    message = Context(context.shapes, context.dtype, keys=key[None])
    message.state = compressor.initial_state(message)
    return message


def _parts(compressor: Compressor, context: Context) -> Iterator[tuple[Compressor, Context]]:
    if isinstance(compressor, Cosine):  # an orthogonal change of basis, which gossip does not notice
        yield from _parts(compressor.inner, context)
    elif isinstance(compressor, PerTensor):
        for inner, part in {part.shapes: (inner, part) for _, inner, part in compressor.parts(context)}.values():
            yield from _parts(inner, part)
    else:
        yield compressor, context


def _limit(part: Probe, graph: Graph) -> float:
    if part.omega is not None:
        # Entries wait a random number of steps T, with mean 1 / p, and E (1 - γ w T)² < 1 up to γ w = 2 p / (2 - p).
        p = min(part.energy, part.entries) if part.is_blind else part.energy
        return 0.9 * 2 * p / (2 - p) / _largest_weight(graph)
    # The largest entries are sent in turn, so each waits about 1 / p steps, and the overshoot must stay below 2.
    # Rare messages bear a little more. The exponent is fitted to where pure gossip starts to diverge.
    return 2 * part.entries**0.94 / _stiffness(graph)


def _largest_weight(graph: Graph) -> float:
    return float(1 - graph.matrix.diagonal().min())


def _headroom(graph: Graph) -> float:
    """The share of the limit up to which γ is kept. Top-k diverged at 0.94 of it on a torus, and at 0.87 on a tree."""
    degrees = np.bincount(graph.links.ravel())
    return 1.0 if degrees.max() <= 2 else 0.85 if degrees.min() == degrees.max() else 0.75


def _stiffness(graph: Graph) -> float:
    """The largest `w (1 - 1 / m²)`, for an agent with `m` neighbours, at least 2. A few give way to it, as measured."""
    own = graph.matrix.diagonal()
    neighbours = (1 - own) ** 2 / (graph.matrix.power(2).sum(1) - own**2)  # a weak link counts for less than one
    return float(((1 - own) * (1 - 1 / neighbours.clip(min=2) ** 2)).max())


def _rounded(step: float) -> float:
    """To two digits, by way of nine, so that hosts whose eigenvalues differ by round-off agree on a tie."""
    return float(f"{float(f'{min(step, 1.0):.9g}'):.2g}")
