"""The exact smoothness of the logistic models, and their minima."""

from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array

from thinwire.kernels import linear
from thinwire.objectives.smoothness import Smoothness, lowest


class LogisticSmoothness(Smoothness):
    """`L_i = A_iᵀ A_i / (4 m_i) + (2 nonconvex + l2) I`, kept as the rows `A_i`.

    In the two-layer model every pair of layers has that first term, and twice the diagonal blocks bound the whole.
    """

    def __init__(self, design: linear.Design, terms: linear.Terms, start: np.ndarray, layerwise: bool) -> None:
        self._design, self._terms, self._start = design._replace(values=design.values.astype(float)), terms, start
        counts = np.diff(terms.bounds)
        scales = np.repeat(np.sqrt(terms.weights / (4 * counts)), counts)
        values = self._design.values * np.repeat(scales, np.diff(design.starts))
        is_sparse = len(design.columns) == len(values)
        shape = (len(scales), design.width)
        self._rows = csr_array((values, design.columns, design.starts), shape) if is_sparse else values.reshape(shape)
        self._factor, self._copies = (design.blocks, 1) if layerwise else (1, design.blocks)
        self.sizes = [design.width * self._copies] * self._factor

    def diagonal(self, agent: int | None, block: int) -> np.ndarray:
        rows, ridge = self._of(agent)
        return self._factor * (np.tile((rows * rows).sum(0), self._copies) + ridge)

    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        rows, ridge = self._of(agent)
        product = rows.T @ (rows @ vectors.reshape(self._copies, rows.shape[1], -1).sum(0))
        return self._factor * (np.tile(product, (self._copies, 1)) + ridge * vectors)

    def dense(self, agent: int | None, block: int) -> np.ndarray:
        rows, ridge = self._of(agent)
        gram = rows.T @ rows
        gram = np.tile(gram if isinstance(gram, np.ndarray) else gram.toarray(), (self._copies, self._copies))
        return self._factor * (gram + ridge * np.eye(len(gram)))

    def minima(self) -> float:
        return self._minima

    def loss_and_gradient(self, x: np.ndarray, agents: slice = slice(None)) -> tuple[float, np.ndarray]:
        first, last, _ = agents.indices(len(self._terms.weights))
        terms = self._terms._replace(bounds=self._terms.bounds[first : last + 1], weights=self._terms.weights[agents])
        losses = linear.losses(self._design, terms, x[None])[:, 0] * terms.weights / np.diff(terms.bounds)
        penalty = np.sum(terms.l2 / 2 * x**2 + terms.nonconvex * x**2 / (1 + x**2))
        return float(np.sum(losses + penalty)), linear.gradients(self._design, terms, x[None]).sum(0)

    @cached_property
    def _minima(self) -> float:
        agents = (slice(i, i + 1) for i in range(len(self._terms.weights)))
        return sum(lowest(partial(self.loss_and_gradient, agents=agent), self._start) for agent in agents)

    def _of(self, agent: int | None) -> tuple[np.ndarray | csr_array, float]:
        ridge, bounds = 2 * self._terms.nonconvex + self._terms.l2, self._terms.bounds
        if agent is None:
            return self._rows, ridge * (len(bounds) - 1)
        return self._rows[bounds[agent] : bounds[agent + 1]], ridge
