"""CFGD, and det-CGD, which is CFGD with the ordinary gradient."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import State
from thinwire.methods.server.matrix import MatrixMethod
from thinwire.objectives.objective import Objective


class CFGD1(MatrixMethod):
    """Compressed fractional gradient descent: each agent compresses, then the server applies `D`.

        x = x - D mean_i S_i(∂^β f_i(x))

    β is `order` and S_i is `compressor`. Only the coordinates that are sent get computed.

    >>> method = CFGD1(order=0.2, compressor="rand-k:1", preconditioner="diagonal")

    Mazumder, Vyas and Rathore, "(Distributed) Fractional Gradient Descent with Matrix Stepsizes for Non-Convex
    Optimisation".
    """

    name = "cfgd-1"

    order: float = 0.2

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(x=x[0].clone(), uplink=Uplink(network, self.compressor), D=self.step_size)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        g = objective.fractional_gradient(s.x, t, self.caputo, only=s.uplink.positions())
        s.x -= self.rate(t) * (s.D @ s.uplink.average(g))


class CFGD2(CFGD1):
    """Compressed fractional gradient descent: each agent applies `D`, then compresses.

    x = x - mean_i S_i(D ∂^β f_i(x))
    """

    name = "cfgd-2"
    variant = 2

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        g = objective.fractional_gradient(s.x, t, self.caputo, only=s.uplink.positions() if s.D.is_diagonal else None)
        s.x -= self.rate(t) * s.uplink.average(s.D @ g)


class DetCGD1(CFGD1):
    """CFGD-1 with the ordinary gradient (Li, Karagulyan and Richtárik, 2023)."""

    name = "det-cgd-1"

    order: float = 1.0


class DetCGD2(CFGD2):
    """CFGD-2 with the ordinary gradient (Li, Karagulyan and Richtárik, 2023)."""

    name = "det-cgd-2"

    order: float = 1.0
