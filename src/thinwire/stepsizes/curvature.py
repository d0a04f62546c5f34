"""The server's view of the agents' smoothness. It asks for matrices and products, and never for rows."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.memory import require_memory
from thinwire.objectives.smoothness import Smoothness, lowest
from thinwire.stepsizes.matrix import Matrix
from thinwire.transport.remote import Service

DENSE_UP_TO = 500  # beyond this size, matrices are formed only for the rules that need them
DENSE_COPIES = 12


def serve(smoothness: Smoothness, local: range, request: Any, tensor: Tensor) -> Tensor:
    """One process's part of the answer to a request of `Curvature`."""
    what, agent, block = request
    if agent is not None and agent not in local:
        return torch.zeros((), dtype=torch.float64)
    place, vector = None if agent is None else agent - local.start, tensor.numpy()
    answers = {
        "diagonal": lambda: smoothness.diagonal(place, block),
        "dense": lambda: smoothness.dense(place, block),
        "times": lambda: smoothness.times(place, block, vector[:, None])[:, 0],
        "minima": lambda: np.nan if (minima := smoothness.minima()) is None else minima,
        "loss": lambda: np.hstack(smoothness.loss_and_gradient(vector)),
    }
    return torch.tensor(answers[what](), dtype=torch.float64)


class Curvature:
    """`L_i` and their mean `L`, as lists of diagonal blocks."""

    def __init__(self, ask: Service, smoothness: Smoothness, agents: int, start: np.ndarray, dense: bool) -> None:
        self._ask, self._smoothness, self.agents, self._start, self._dense = ask, smoothness, agents, start, dense

    @cached_property
    def mean(self) -> list[Matrix]:
        return [block * (1 / self.agents) for block in self.of(None)]

    def of(self, agent: int | None) -> list[Matrix]:
        return [self._block(agent, block, size) for block, size in enumerate(self._smoothness.sizes)]

    @cached_property
    def gaps(self) -> tuple[float, float] | None:
        """`Δ = min f - mean_i min f_i` and `f(x_0) - min f`, where the minima can be found."""
        minima = float(self._request("minima")) / self.agents
        if np.isnan(minima):
            return None

        def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            answer = self._request("loss", vector=x) / self.agents
            return answer[0], answer[1:]

        minimum = lowest(loss_and_gradient, self._start)
        return minimum - minima, loss_and_gradient(self._start)[0] - minimum

    def _block(self, agent: int | None, block: int, size: int) -> Matrix:
        if self._smoothness.is_diagonal:
            return Matrix(self._request("diagonal", agent, block))
        if self._dense or size <= DENSE_UP_TO:
            remedy = 'Use preconditioner = "diagonal", which forms no matrix'
            require_memory(DENSE_COPIES * 8 * size**2, f"a dense step size of {size:,} x {size:,}", remedy)
            return Matrix.of(self._request("dense", agent, block))
        return Matrix.implicit(
            self._request("diagonal", agent, block), lambda v: self._request("times", agent, block, v)
        )

    def _request(self, what: str, agent: int | None = None, block: int = 0, vector: Any = ()) -> np.ndarray:
        return self._ask([what, agent, block], torch.tensor(vector, dtype=torch.float64)).numpy()


class ScalarCurvature(Curvature):
    """Each matrix replaced by its largest eigenvalue times `I`: all that a standard analysis knows."""

    def of(self, agent: int | None) -> list[Matrix]:
        blocks = super().of(agent)
        top = max(block.top() for block in blocks)
        return [Matrix(np.full(len(block.diagonal), top)) for block in blocks]


def require_invertible(matrix: Matrix, needed_by: str) -> Matrix:
    formed = matrix.whole is None or isinstance(matrix.whole, np.ndarray)
    values = matrix.eigenvalues() if formed else matrix.diagonal
    if values.min() <= 1e-12 * values.max():
        empty = int((matrix.diagonal == 0).sum())
        cause = f"{empty} features are zero in every row" if empty else "the features are linearly dependent"
        raise InputError(
            f"the smoothness matrix L is singular, as {cause}, and {needed_by} needs its inverse. "
            "Add a penalty, such as l2 = 1e-4 under [model]"
        )
    return matrix
