"""The agents' smoothness matrices `L_i`, as the server gets them.

`L_i` bounds the curvature of agent i's loss, and is made from that agent's rows. The server never sees the rows. It
asks for a matrix, its diagonal or its product with a vector. Every process answers for its own agents in `serve`, and
the server gets the sum of the answers.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.memory import require_memory
from thinwire.objectives.objective import Objective
from thinwire.objectives.smoothness import Smoothness, lowest
from thinwire.stepsizes.matrix import Matrix
from thinwire.transport.remote import Service

DENSE_UP_TO = 500
"""A block with more parameters than this is formed as a dense matrix only for the rules that need one."""
DENSE_COPIES = 12
"""About how many dense matrices the rules hold at once."""


class Gaps(NamedTuple):
    """Two differences of losses that the bounds for several agents depend on."""

    heterogeneity: float
    """`Δ = min f - mean_i min f_i`: how much better the agents could do apart than together."""
    initial: float
    """`f(x_0) - min f`: how far the loss has to fall."""


class Curvature:
    """The server's view of the `L_i` and of their mean `L`, each as a list of the blocks on its diagonal.

    Args:
        ask: sends a request to every process's `serve`, and returns the sum of the answers.
        smoothness: this process's own matrices, which tell the sizes of the blocks and whether they are diagonal.
        agents: the number of agents in all processes.
        start: the starting point `x_0`.
        dense: whether to form dense matrices even for large blocks.
    """

    def __init__(self, ask: Service, smoothness: Smoothness, agents: int, start: np.ndarray, dense: bool) -> None:
        self.agents = agents
        self._ask = ask
        self._smoothness = smoothness
        self._start = start
        self._dense = dense

    @cached_property
    def mean(self) -> list[Matrix]:
        """`L`, the mean of the `L_i`."""
        return [block * (1 / self.agents) for block in self.of(None)]

    def of(self, agent: int | None) -> list[Matrix]:
        """Return one agent's `L_i`, or for None, the sum over all agents."""
        return [self._block(agent, block, size) for block, size in enumerate(self._smoothness.sizes)]

    @cached_property
    def gaps(self) -> Gaps | None:
        """The gaps between the losses' minima and their start, or None for a model whose minima cannot be found."""
        mean_of_minima = float(self._request("minima")) / self.agents
        if np.isnan(mean_of_minima):
            return None
        minimum = lowest(self._mean_loss_and_gradient, self._start)
        first_loss, _ = self._mean_loss_and_gradient(self._start)
        return Gaps(heterogeneity=minimum - mean_of_minima, initial=first_loss - minimum)

    def _mean_loss_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        answer = self._request("loss", vector=x) / self.agents
        return answer[0], answer[1:]

    def _block(self, agent: int | None, block: int, size: int) -> Matrix:
        if self._smoothness.is_diagonal:
            return Matrix(self._request("diagonal", agent, block))
        if self._dense or size <= DENSE_UP_TO:
            remedy = 'Use preconditioner = "diagonal", which forms no matrix'
            require_memory(DENSE_COPIES * 8 * size**2, f"a dense step size of {size:,} x {size:,}", remedy)
            return Matrix.of(self._request("dense", agent, block))
        diagonal = self._request("diagonal", agent, block)
        return Matrix.implicit(diagonal, lambda vector: self._request("times", agent, block, vector))

    def _request(self, what: str, agent: int | None = None, block: int = 0, vector: Any = ()) -> np.ndarray:
        return self._ask([what, agent, block], torch.tensor(vector, dtype=torch.float64)).numpy()


class ScalarCurvature(Curvature):
    """The same, with each matrix replaced by its largest eigenvalue times `I`: all that a standard analysis knows."""

    def of(self, agent: int | None) -> list[Matrix]:
        blocks = super().of(agent)
        largest = max(block.largest_eigenvalue() for block in blocks)
        return [Matrix(np.full(len(block.diagonal), largest)) for block in blocks]


def serve(smoothness: Smoothness, local: range, request: Any, tensor: Tensor) -> Tensor:
    """Return this process's share of the answer to a request from `Curvature`. It holds the agents in `local`."""
    what, agent, block = request
    if agent is not None and agent not in local:
        return torch.zeros((), dtype=torch.float64)
    local_index = None if agent is None else agent - local.start
    vector = tensor.numpy()

    answer: np.ndarray | float
    if what == "diagonal":
        answer = smoothness.diagonal(local_index, block)
    elif what == "dense":
        answer = smoothness.dense(local_index, block)
    elif what == "times":
        answer = smoothness.times(local_index, block, vector[:, None])[:, 0]
    elif what == "minima":
        minima = smoothness.minima()
        answer = np.nan if minima is None else minima
    elif what == "loss":
        answer = np.hstack(smoothness.loss_and_gradient(vector))
    else:
        raise KeyError(what)
    return torch.tensor(answer, dtype=torch.float64)


def largest_smoothness(x: Tensor, objective: Objective, network: Network) -> float:
    """Return `max_i λmax(L_i)` over the agents of this process, without asking any other."""
    smoothness = objective.smoothness(x, layerwise=False)
    ask = partial(serve, smoothness, network.local)
    curvature = Curvature(ask, smoothness, network.agents, x.cpu().numpy(), dense=False)
    return max(curvature.of(agent)[0].largest_eigenvalue() for agent in network.local)


def require_invertible(matrix: Matrix, needed_by: str) -> Matrix:
    """Return a smoothness matrix, or refuse it if it is singular. An implicit one is judged by its diagonal."""
    values = matrix.diagonal if matrix.is_implicit else matrix.eigenvalues()
    if values.min() <= 1e-12 * values.max():
        empty = int((matrix.diagonal == 0).sum())
        cause = f"{empty} features are zero in every row" if empty else "the features are linearly dependent"
        raise InputError(
            f"the smoothness matrix L is singular, as {cause}, and {needed_by} needs its inverse. "
            "Add a penalty, such as l2 = 1e-4 under [model]"
        )
    return matrix
