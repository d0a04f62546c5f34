"""The rules that give each link of a graph a weight, the mixing matrix `W` that follows, and its extreme eigenvalues.

`links` has one row (i, j) for each link, and `weights` one number. What an agent does not give to its links is its
weight on itself, so the rows of `W` sum to 1.
"""

import logging

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

log = logging.getLogger("thinwire")

MANY_LINKS = 20_000
"""Above this, `fastest` warns that it is slow."""


def metropolis(links: np.ndarray, agents: int) -> np.ndarray:
    """Give each link the weight 1 / (1 + the larger degree of its two ends)."""
    degrees = np.bincount(links.ravel(), minlength=agents)
    return 1 / (1 + degrees[links].max(1))


def fastest(links: np.ndarray, agents: int, iterations: int = 300) -> np.ndarray:
    """Find weights that widen the spectral gap (Boyd, Diaconis and Xiao, 2004), never below that of Metropolis's.

    The exact semidefinite program is dense, so this takes projected gradient steps on a smoothed spectral radius,
    from the Metropolis weights, and returns the best that it has seen.
    """
    is_complete = len(links) >= agents * (agents - 1) / 2  # then the start is already the best
    if len(links) > MANY_LINKS and not is_complete:
        log.warning(f'the fastest weights for {len(links):,} links may take many minutes; "metropolis" takes none')
    weights = metropolis(links, agents)
    scale = np.linalg.norm(weights)
    best = weights
    best_radius = 1.0
    for iteration in range(1, iterations + 1):
        values, vectors = extreme_eigenpairs(mixing_matrix(links, weights, agents), count=3)
        radius = abs(values).max()
        if radius < best_radius:
            best = weights
            best_radius = radius

        # A soft maximum, which sharpens over the iterations, lets all eigenvalues near the radius count.
        temperature = 1e-12 + 0.1 * (1 - best_radius) / np.sqrt(iteration)
        importance = np.exp((abs(values) - radius) / temperature)
        # More weight on the link (i, j) lowers the eigenvalue of the vector v at the rate (v[i] - v[j])².
        rates = (vectors[links[:, 0]] - vectors[links[:, 1]]) ** 2
        direction = rates @ (np.sign(values) * importance)
        if radius < 1e-9 or not direction.any():
            break
        step = 0.3 * scale / iteration**0.75
        weights = _feasible(weights + step * direction / np.linalg.norm(direction), links, agents)
    return best


WEIGHTS = {"metropolis": metropolis, "fastest": fastest}


def _feasible(weights: np.ndarray, links: np.ndarray, agents: int) -> np.ndarray:
    """Return nearby weights that are not negative and sum to at most 1 at every agent."""
    degrees = np.bincount(links.ravel(), minlength=agents)
    for _ in range(10):
        excess_per_link = np.maximum(sums_by_agent(links, weights, agents) - 1, 0) / degrees
        weights = np.maximum(weights - excess_per_link[links].sum(1) / 2, 0)
    # Whatever excess is left goes by scaling.
    larger_sum = sums_by_agent(links, weights, agents)[links].max(1)
    return weights / np.maximum(larger_sum, 1)


def sums_by_agent(links: np.ndarray, weights: np.ndarray, agents: int) -> np.ndarray:
    """Return the sum of the weights of each agent's links."""
    return np.bincount(links.ravel(), weights.repeat(2), agents)


def mixing_matrix(links: np.ndarray, weights: np.ndarray, agents: int) -> csr_array:
    """Return the symmetric matrix with these weights on the links, whose rows sum to 1."""
    upper = coo_array((weights, (links[:, 0], links[:, 1])), shape=(agents, agents))
    off_diagonal = upper + upper.T
    return csr_array(off_diagonal + diags_array(1 - off_diagonal.sum(1)))


def extreme_eigenpairs(matrix: csr_array, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return at least `count` eigenvalues from each end of a mixing matrix's spectrum, ascending, and their vectors.

    The largest is left out. It is always 1, and belongs to the state in which all agents agree.
    """
    if matrix.shape[0] <= 4 * count + 4:  # ARPACK needs more rows than it keeps vectors
        values, vectors = np.linalg.eigh(matrix.toarray())
        return values[:-1], vectors[:, :-1]
    lower_bound = 2 * matrix.diagonal().min() - 1  # Gershgorin's
    low_values, low_vectors = _one_end(matrix, count, "SA", beyond=lower_bound - 1e-9)
    high_values, high_vectors = _one_end(matrix, count + 1, "LA", beyond=1 + 1e-9)
    values = np.concatenate([low_values, high_values])
    vectors = np.hstack([low_vectors, high_vectors])
    order = np.argsort(values)[:-1]
    return values[order], vectors[:, order]


def _one_end(matrix: csr_array, count: int, which: str, beyond: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest ("SA") or the largest ("LA") eigenpairs. `beyond` is a number just past that end."""
    start = np.random.default_rng(0).normal(size=matrix.shape[0])  # fixed, so that every process finds the same
    try:
        return eigsh(matrix, count, which=which, v0=start, maxiter=50, tol=1e-13)
    except ArpackNoConvergence:
        # Crowded eigenvalues mean a thin graph, such as a long ring, and thin graphs are cheap to factorise.
        return eigsh(matrix.tocsc(), count, sigma=beyond, v0=start, tol=1e-13)
