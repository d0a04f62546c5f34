"""Chooses the momentum κ and the number of rounds of accelerated gossip, `Z_next = (1 + κ) W Z - κ Z_previous`.

The κ that is best over many rounds overshoots in the first few. Gossip that stops there leaves the agents further apart
than they were, so κ and the number of rounds must be chosen together.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from thinwire.graphs.graph import Graph

MAX_OVERSHOOT = 0.8
"""The share of a disagreement that may be left with its sign reversed.

It is well below 1, as the lr that gradient tracking allows is in proportion to (1 - overshoot)².
"""


def best_momentum(graph: Graph) -> float:
    """Return the κ that brings the agents together fastest over many rounds."""
    s = math.sqrt(1 - (1 - graph.spectral_gap) ** 2)
    return (1 - s) / (1 + s)


def safe_momentum(graph: Graph, rounds: int) -> float:
    """Return the best κ if it has stopped overshooting after `rounds` rounds, and else 0, which is plain gossip."""
    has_settled = next(islice(_settled_after_each_round(graph), rounds - 1, None))
    return best_momentum(graph) if has_settled else 0.0


def enough_rounds(graph: Graph) -> int:
    """Return the DoCoM authors' `ln(n) / (2 sqrt(ρ))` rounds, or more if the best κ still overshoots then."""
    at_least = math.log(graph.agents) / (2 * math.sqrt(graph.spectral_gap))
    history = enumerate(_settled_after_each_round(graph), start=1)
    return next(rounds for rounds, has_settled in history if has_settled and rounds >= at_least)


def _settled_after_each_round(graph: Graph) -> Iterator[bool]:
    """Yield, for round 1, 2 and so on without end, whether the best κ has shrunk every kind of disagreement.

    Gossip acts on each eigenvector of `W` by itself, so this follows one number `z` for each possible eigenvalue: the
    share of the disagreement along that eigenvector that is left.
    """
    kappa = best_momentum(graph)
    highest = 1 - graph.spectral_gap
    lowest = min(1 - graph.spread, highest)
    eigenvalues = np.linspace(lowest, highest, 1000)
    z = np.ones_like(eigenvalues)
    z_previous = z
    while True:
        z_next = (1 + kappa) * eigenvalues * z - kappa * z_previous
        z_previous = z
        z = z_next
        yield bool(z.min() > -MAX_OVERSHOOT and z.max() < 1)
