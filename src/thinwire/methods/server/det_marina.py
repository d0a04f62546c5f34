"""det-MARINA."""

from typing import Self

from pydantic import Field
from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import State
from thinwire.methods.server.matrix import MatrixMethod
from thinwire.objectives.objective import Objective


class DetMARINA(MatrixMethod):
    """Variance reduction under a matrix step size. With an `order` below 1 it is a variance-reduced CFGD.

        x' = x - D G
        G  = mean_i ∇f_i(x')                          with probability p, by one coin for all
        G  = G + mean_i S_i(∇f_i(x') - ∇f_i(x))       otherwise

    `p` defaults to a message's length as a share of a whole gradient's, which is k / d for rand-k.

    Li, Karagulyan and Richtárik, 2023.
    """

    name = "det-marina"

    p: float | None = Field(default=None, gt=0, le=1)

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        ready = super().prepare(x, objective, network)
        return ready.model_copy(update={"p": ready.whole_chance(network)})

    def whole_chance(self, network: Network) -> float:
        context = network.context
        return self.p or min(1.0, self.compressor.max_bytes(context) / (context.size * context.dtype.itemsize))

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = network.average(objective.fractional_gradient(x[0], 0, self.caputo))
        return State(x=x[0].clone(), g=g, uplink=Uplink(network, self.compressor), D=self.step_size)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        old, s.x = s.x, s.x - self.rate(t) * (s.D @ s.g)
        if network.coin(self.whole_chance(network)):
            s.g = network.average(objective.fractional_gradient(s.x, t, self.caputo))
        else:
            sent = s.uplink.positions()
            before, after = (objective.fractional_gradient(x, t, self.caputo, only=sent) for x in (old, s.x))
            s.g += s.uplink.average(after - before)
