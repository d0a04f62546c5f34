"""det-MARINA: variance reduction under a matrix step size."""

from typing import Self

from pydantic import Field
from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import State
from thinwire.methods.server.matrix import MatrixMethod
from thinwire.objectives.objective import Objective


class DetMARINA(MatrixMethod):
    """Variance reduction under a matrix step size.

    The server keeps an estimate `G` of the mean gradient. Now and then the agents refresh it with whole gradients. In
    between they send sketches of how their gradients have changed, so the noise fades as the steps shrink. With an
    `order` below 1 the gradients are fractional, and it is a variance-reduced CFGD.

    S_i is `compressor`, and `D` is chosen by `preconditioner` as in `CFGD1`. `p` defaults to a message's length as a
    share of a whole gradient's, which is k / d for rand-k. It starts from `G = mean_i ∇f_i(x)`.

        x = x - D G
        G = mean_i ∇f_i(x)                            with probability p, by one coin for all
        G = G + mean_i S_i(∇f_i(x) - ∇f_i(x_old))     otherwise

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = DetMARINA(compressor="rand-k:1", D=0.1)
        >>> thinwire.run(problem, method, steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0]]

    Reference:
        Li, Karagulyan and Richtárik, "MARINA Meets Matrix Stepsizes: Variance Reduced Distributed Non-Convex
        Optimization", 2023.
    """

    name = "det-marina"

    p: float | None = Field(default=None, gt=0, le=1)

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        prepared = super().prepare(x, objective, network)
        return prepared.model_copy(update={"p": prepared.refresh_probability(network)})

    def refresh_probability(self, network: Network) -> float:
        if self.p:
            return self.p
        context = network.context
        whole_bytes = context.size * context.dtype.itemsize
        return min(1.0, self.compressor.max_bytes(context) / whole_bytes)

    def queries(self, steps: int) -> int:
        return 1 + 2 * steps

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = network.average(objective.fractional_gradient(x[0], 0, self.caputo))
        return State(x=x[0].clone(), g=g, uplink=Uplink(network, self.compressor), D=self.step_size)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        x_old = s.x
        s.x = x_old - self.rate(t) * (s.D @ s.g)
        if network.coin(self.refresh_probability(network)):
            s.g = network.average(objective.fractional_gradient(s.x, t, self.caputo))
        else:
            needed = s.uplink.positions()
            g_old = objective.fractional_gradient(x_old, t, self.caputo, only=needed)
            g_new = objective.fractional_gradient(s.x, t, self.caputo, only=needed)
            s.g += s.uplink.average(g_new - g_old)
