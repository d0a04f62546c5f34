"""Smoothness matrices `L_i`, which bound each agent's curvature. Theory sets the server methods' step sizes by them.

`f_i` is `L_i`-smooth if `f_i(y) ≤ f_i(x) + ⟨∇f_i(x), y - x⟩ + (y - x)ᵀ L_i (y - x) / 2` for all points. The matrices
are exact for the logistic models, given by the user for a closure, and estimated for everything else.

A layer-wise method needs a bound that is block-diagonal. A positive semi-definite matrix with `k` blocks on its
diagonal is at most `k` times those blocks, so all forms here multiply their blocks by the number of layers.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import scipy  # which loads each of its packages only when that is used
import torch
from scipy.sparse import csr_array
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import linear, random
from thinwire.kernels.rows import norms

log = logging.getLogger("thinwire")

POWER_ITERATIONS = 20


class Smoothness(ABC):
    """The local agents' matrices, in float64, as diagonal blocks: one for each layer, or one in all.

    In every method, `agent` is a place among the local agents, or None for the sum over them.
    """

    sizes: list[int]
    """The side of each block."""
    is_diagonal = False

    @abstractmethod
    def diagonal(self, agent: int | None, block: int) -> np.ndarray:
        """Return the block's diagonal."""

    @abstractmethod
    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        """Return the block times `[size, count]` vectors."""

    def dense(self, agent: int | None, block: int) -> np.ndarray:
        """Return the block as a full matrix."""
        return self.times(agent, block, np.eye(self.sizes[block]))

    def minima(self) -> float | None:
        """Return the sum of the local agents' `min f_i`, or None if that cannot be found."""
        return None

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the sums of `f_i` and `∇f_i` over the local agents. It is needed only where `minima` is known."""
        raise NotImplementedError


class GivenSmoothness(Smoothness):
    """Matrices that are written out: `values[i]` is agent i's diagonal, or all of its matrix."""

    def __init__(self, values: np.ndarray, sizes: list[int]) -> None:
        self._values = values
        self.sizes = sizes
        self.is_diagonal = values.ndim == 2

    def diagonal(self, agent: int | None, block: int) -> np.ndarray:
        values = self._block(agent, block)
        return values if self.is_diagonal else values.diagonal()

    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        values = self._block(agent, block)
        return values[:, None] * vectors if self.is_diagonal else values @ vectors

    def _block(self, agent: int | None, block: int) -> np.ndarray:
        values = self._values.sum(0) if agent is None else self._values[agent]
        start = sum(self.sizes[:block])
        span = slice(start, start + self.sizes[block])
        if self.is_diagonal:  # which has nothing outside its blocks, and needs no factor
            return values[span]
        return len(self.sizes) * values[span, span]


class LogisticSmoothness(Smoothness):
    """The exact `L_i = A_iᵀ A_i / (4 m_i) + (2 nonconvex + l2) I`, for agent i's `m_i` rows `A_i`.

    It keeps the scaled rows and not their product, so that wide sparse data stays small. In the two-layer model, every
    pair of layers has the first term as its block.

    Args:
        start: where the search for the minima begins.
    """

    def __init__(self, design: linear.Design, terms: linear.Terms, start: np.ndarray, layerwise: bool) -> None:
        self._design = design._replace(values=design.values.astype(float))
        self._terms = terms
        self._start = start
        self._rows = _scaled_rows(self._design, terms)
        self._blocks = design.blocks if layerwise else 1
        self._layers_per_block = 1 if layerwise else design.blocks
        self.sizes = [design.width * self._layers_per_block] * self._blocks

    def diagonal(self, agent: int | None, block: int) -> np.ndarray:
        rows, ridge = self._rows_and_ridge(agent)
        return self._blocks * (np.tile((rows * rows).sum(0), self._layers_per_block) + ridge)

    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        rows, ridge = self._rows_and_ridge(agent)
        summed_over_layers = vectors.reshape(self._layers_per_block, rows.shape[1], -1).sum(0)
        product = rows.T @ (rows @ summed_over_layers)
        return self._blocks * (np.tile(product, (self._layers_per_block, 1)) + ridge * vectors)

    def dense(self, agent: int | None, block: int) -> np.ndarray:
        rows, ridge = self._rows_and_ridge(agent)
        gram = rows.T @ rows
        if not isinstance(gram, np.ndarray):
            gram = gram.toarray()
        gram = np.tile(gram, (self._layers_per_block, self._layers_per_block))
        return self._blocks * (gram + ridge * np.eye(len(gram)))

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
        agents = len(self._terms.weights)
        functions = [partial(self.loss_and_gradient, agents=slice(i, i + 1)) for i in range(agents)]
        return sum(lowest(function, self._start) for function in functions)

    def _rows_and_ridge(self, agent: int | None) -> tuple[np.ndarray | csr_array, float]:
        """Return `B` and `r` such that one layer's matrix is `Bᵀ B + r I`."""
        ridge = 2 * self._terms.nonconvex + self._terms.l2
        bounds = self._terms.bounds
        if agent is None:
            return self._rows, ridge * (len(bounds) - 1)
        return self._rows[bounds[agent] : bounds[agent + 1]], ridge


def _scaled_rows(design: linear.Design, terms: linear.Terms) -> np.ndarray | csr_array:
    """Return all rows as a matrix, with agent i's times `sqrt(weight_i / (4 m_i))`."""
    counts = np.diff(terms.bounds)
    row_scales = np.repeat(np.sqrt(terms.weights / (4 * counts)), counts)
    values = design.values * np.repeat(row_scales, np.diff(design.starts))
    shape = (len(row_scales), design.width)
    is_sparse = len(design.columns) == len(values)
    if is_sparse:
        return csr_array((values, design.columns, design.starts), shape)
    return values.reshape(shape)


def lowest(loss_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray) -> float:
    """Return the least value that L-BFGS finds from `start`."""
    options = {"maxiter": 500, "ftol": 1e-15, "gtol": 1e-10}
    return float(scipy.optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).fun)


def estimate_curvature(
    gradient: Callable[[Tensor], Tensor], x: Tensor, shapes: tuple[tuple[int, ...], ...], epsilon: float
) -> np.ndarray:
    """Estimate each agent's `L_i` as a diagonal with one value for each layer, from the Hessian at `x`.

    Args:
        epsilon: the relative round-off of the gradient.
    """
    log.warning("smoothness is an estimate from Hessian-vector products at the starting point, and not a bound")
    sizes = [math.prod(shape) for shape in shapes]
    layers = []
    start = 0
    for layer, size in enumerate(sizes):
        layers.append(_largest_eigenvalues(gradient, x, layer, slice(start, start + size), epsilon))
        start += size
    curvature = np.column_stack(layers)
    if not np.isfinite(curvature).all():
        raise InputError("the gradient is not finite near the starting point. Check the data and the model")
    # The floor keeps a layer that is flat here, or unused, from getting an endless step.
    floor = 1e-3 * curvature.max(1, keepdims=True)
    return np.repeat(len(sizes) * np.maximum(curvature, floor), sizes, axis=1)


def _largest_eigenvalues(
    gradient: Callable[[Tensor], Tensor], x: Tensor, layer: int, span: slice, epsilon: float
) -> np.ndarray:
    """Return, for each agent, the largest absolute eigenvalue of one layer's Hessian, by power iteration.

    Hessian-vector products are central differences of the gradient, so a model needs no second derivative.
    """
    size = span.stop - span.start
    distance = epsilon ** (1 / 3) * max(float(x[0, span].norm()), 0.01 * math.sqrt(size))
    noise = random.uniform(random.make_keys(0, layer, 1, 0, random.PROBE), size) - 0.5
    product = torch.from_numpy(noise).to(x).expand(len(x), -1)
    for _ in range(POWER_ITERATIONS):
        move = torch.zeros_like(x)
        move[:, span] = distance * product / norms(product, 2).clamp(min=1e-30).to(x.dtype)
        product = (gradient(x + move) - gradient(x - move))[:, span] / (2 * distance)
    return norms(product, 2)[:, 0].cpu().numpy()
