"""Rules that give each link of a graph a weight. `links` has one row (i, j) per link."""

import logging

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array

from thinwire.graphs.spectrum import extremes

log = logging.getLogger("thinwire")

MANY_LINKS = 20_000


def metropolis(links: np.ndarray, agents: int) -> np.ndarray:
    """1 / (1 + the larger degree of the link's two ends)."""
    degrees = np.bincount(links.ravel(), minlength=agents)
    return 1 / (1 + degrees[links].max(1))


def fastest(links: np.ndarray, agents: int, iterations: int = 300) -> np.ndarray:
    """Weights that widen the spectral gap (Boyd, Diaconis and Xiao, 2004), never below Metropolis's.

    The exact semidefinite program is dense, so this takes projected gradient steps on a smoothed spectral radius.
    """
    if MANY_LINKS < len(links) < agents * (agents - 1) / 2:  # on a complete graph the start is already the best
        log.warning(f'the fastest weights for {len(links):,} links may take many minutes; "metropolis" takes none')
    best = weights = metropolis(links, agents)
    best_radius, scale = 1.0, np.linalg.norm(weights)
    for iteration in range(1, iterations + 1):
        values, vectors = extremes(mixing_matrix(links, weights, agents), count=3)
        radius = abs(values).max()
        if radius < best_radius:
            best, best_radius = weights, radius
        softness = np.exp((abs(values) - radius) / (1e-12 + 0.1 * (1 - best_radius) / np.sqrt(iteration)))
        ascent = (vectors[links[:, 0]] - vectors[links[:, 1]]) ** 2 @ (np.sign(values) * softness)
        if radius < 1e-9 or not ascent.any():
            break
        weights = _feasible(weights + 0.3 * scale / iteration**0.75 * ascent / np.linalg.norm(ascent), links, agents)
    return best


def _feasible(weights: np.ndarray, links: np.ndarray, agents: int) -> np.ndarray:
    """Nearby weights that are not negative and sum to at most 1 at every agent."""
    ends, degrees = links.ravel(), np.bincount(links.ravel(), minlength=agents)
    for _ in range(10):
        excess = np.maximum(np.bincount(ends, weights.repeat(2), agents) - 1, 0) / degrees
        weights = np.maximum(weights - excess[links].sum(1) / 2, 0)
    return weights / np.maximum(np.bincount(ends, weights.repeat(2), agents)[links].max(1), 1)


def mixing_matrix(links: np.ndarray, weights: np.ndarray, agents: int) -> csr_array:
    upper = coo_array((weights, (links[:, 0], links[:, 1])), shape=(agents, agents))
    between = upper + upper.T
    return csr_array(between + diags_array(1 - between.sum(1)))


WEIGHTS = {"metropolis": metropolis, "fastest": fastest}
