"""Smoothness matrices `L_i`, which bound each agent's curvature."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from thinwire.errors import InputError
from thinwire.kernels import random
from thinwire.kernels.rows import norms

log = logging.getLogger("thinwire")


class Smoothness(ABC):
    """The local agents' matrices, in float64, as diagonal blocks: one per layer, or one in all.

    `agent` is a place in the local block, or None for the sum over the local agents.
    """

    sizes: list[int]
    is_diagonal = False

    @abstractmethod
    def diagonal(self, agent: int | None, block: int) -> np.ndarray: ...

    @abstractmethod
    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        """The block times `[size, count]` vectors."""

    def dense(self, agent: int | None, block: int) -> np.ndarray:
        return self.times(agent, block, np.eye(self.sizes[block]))

    def minima(self) -> float | None:
        """The sum of the local agents' `min f_i`, where that can be found."""
        return None

    def loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Sums over the local agents. Needed only where `minima` is known."""
        raise NotImplementedError


class GivenSmoothness(Smoothness):
    """Matrices that are written out: `values[i]` is agent i's diagonal, or all of its matrix."""

    def __init__(self, values: np.ndarray, sizes: list[int]) -> None:
        self._values, self.sizes, self.is_diagonal = values, sizes, values.ndim == 2

    def diagonal(self, agent: int | None, block: int) -> np.ndarray:
        values = self._block(agent, block)
        return values if self.is_diagonal else values.diagonal()

    def times(self, agent: int | None, block: int, vectors: np.ndarray) -> np.ndarray:
        values = self._block(agent, block)
        return values[:, None] * vectors if self.is_diagonal else values @ vectors

    def _block(self, agent: int | None, block: int) -> np.ndarray:
        values = self._values.sum(0) if agent is None else self._values[agent]
        span = slice(sum(self.sizes[:block]), sum(self.sizes[: block + 1]))
        # As many times the diagonal blocks as there are blocks bounds the whole matrix.
        return values[span] if self.is_diagonal else len(self.sizes) * values[span, span]


def lowest(loss_and_gradient: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray) -> float:
    """The minimum that L-BFGS finds from `start`."""
    options = {"maxiter": 500, "ftol": 1e-15, "gtol": 1e-10}
    return float(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).fun)


def estimate_curvature(
    gradient: Callable[[Tensor], Tensor], x: Tensor, shapes: tuple[tuple[int, ...], ...], precision: float
) -> np.ndarray:
    """Each agent's diagonal `L_i`, with one value per layer, by power iteration on that layer's Hessian at `x`.

    Hessian-vector products are central differences of the gradient, so a model needs no second derivative.
    """
    log.warning("smoothness is an estimate from Hessian-vector products at the starting point, and not a bound")
    sizes, start, layers = [math.prod(shape) for shape in shapes], 0, []
    for layer, size in enumerate(sizes):
        span = slice(start, start := start + size)
        reach = precision ** (1 / 3) * max(float(x[0, span].norm()), 0.01 * math.sqrt(size))
        noise = random.uniform(random.make_keys(0, layer, 1, 0, random.PROBE), size) - 0.5
        product = torch.from_numpy(noise).to(x).expand(len(x), -1)
        for _ in range(20):
            move = torch.zeros_like(x)
            move[:, span] = reach * product / norms(product, 2).clamp(min=1e-30).to(x.dtype)
            product = (gradient(x + move) - gradient(x - move))[:, span] / (2 * reach)
        layers.append(norms(product, 2)[:, 0].cpu().numpy())
    curvature = np.column_stack(layers)
    if not np.isfinite(curvature).all():
        raise InputError("the gradient is not finite near the starting point. Check the data and the model")
    # As many times the diagonal blocks as there are layers bounds the whole Hessian. The floor keeps a layer that is
    # flat here, or unused, from getting an endless step.
    return np.repeat(len(sizes) * np.maximum(curvature, 1e-3 * curvature.max(1, keepdims=True)), sizes, axis=1)
