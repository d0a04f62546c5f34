"""The extreme eigenvalues of a sparse mixing matrix."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import ArpackNoConvergence, eigsh


def extremes(weights: csr_array, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Ascending eigenvalues, with their vectors, from both ends of the spectrum. The 1 of consensus is left out."""
    n = weights.shape[0]
    if n <= 4 * count + 4:  # ARPACK needs more rows than it keeps vectors
        values, vectors = np.linalg.eigh(weights.toarray())
        return values[:-1], vectors[:, :-1]
    floor = 2 * weights.diagonal().min() - 1  # Gershgorin's bound
    low, high = _end(weights, count, "SA", floor - 1e-9), _end(weights, count + 1, "LA", 1 + 1e-9)
    values, vectors = np.concatenate([low[0], high[0]]), np.hstack([low[1], high[1]])
    order = np.argsort(values)[:-1]
    return values[order], vectors[:, order]


def _end(weights: csr_array, count: int, which: str, beyond: float) -> tuple[np.ndarray, np.ndarray]:
    start = np.random.default_rng(0).normal(size=weights.shape[0])
    try:
        return eigsh(weights, count, which=which, v0=start, maxiter=50, tol=1e-13)
    except ArpackNoConvergence:
        # Crowded eigenvalues mean a thin graph, such as a long ring, and thin graphs are cheap to factorise.
        return eigsh(weights.tocsc(), count, sigma=beyond, v0=start, tol=1e-13)
