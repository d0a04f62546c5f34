"""The momentum κ and the rounds of accelerated gossip, `Z_next = (1 + κ) W Z - κ Z_previous`.

The best κ for many rounds overshoots in the first few, and gossip that stops there widens the disagreement.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from thinwire.graphs.graph import Graph

MOST_OVERSHOOT = 0.8  # gradient tracking allows an lr in proportion to (1 - overshoot)²


def best_momentum(graph: Graph) -> float:
    s = math.sqrt(1 - (1 - graph.spectral_gap) ** 2)
    return (1 - s) / (1 + s)


def safe_momentum(graph: Graph, rounds: int) -> float:
    """The best κ if it has settled after `rounds`, and else plain gossip."""
    return best_momentum(graph) if next(islice(_settled(graph), rounds - 1, None)) else 0.0


def enough_rounds(graph: Graph) -> int:
    """The DoCoM authors' `ln(n) / (2 sqrt(ρ))`, or as many more as the best κ needs to settle."""
    least = math.log(graph.agents) / (2 * math.sqrt(graph.spectral_gap))
    return next(rounds for rounds, settled in enumerate(_settled(graph), 1) if settled and rounds >= least)


def _settled(graph: Graph) -> Iterator[bool]:
    """After each round, whether every disagreement has shrunk. `z` is what is left, by eigenvalue of `W`."""
    kappa, highest = best_momentum(graph), 1 - graph.spectral_gap
    eigenvalues = np.linspace(min(1 - graph.spread, highest), highest, 1000)
    previous = z = np.ones_like(eigenvalues)
    while True:
        previous, z = z, (1 + kappa) * eigenvalues * z - kappa * previous
        yield bool(z.min() > -MOST_OVERSHOOT and z.max() < 1)
