"""CFGD, and det-CGD, which is CFGD with the ordinary gradient."""

import math

from pydantic import StrictBool
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.kernels.combine import combine
from thinwire.methods.base import Count, State
from thinwire.methods.server.matrix import MatrixMethod
from thinwire.objectives.objective import Objective


class CFGD1(MatrixMethod):
    """Compressed fractional gradient descent: each agent compresses, then the server applies `D`.

        x = x - D mean_i S_i(∂^β f_i(x))

    β is `order` and S_i is `compressor`. Only the coordinates that are sent get computed.

    With `adaptive`, which is the paper's future work, agents also send their losses at every `loss_every`-th step. For
    their mean f and the mean sketch g,

        w = min(w, f / gᵀ D g);   D becomes max(1, w / √t) D

    >>> method = CFGD1(order=0.2, compressor="rand-k:1", preconditioner="diagonal")

    Mazumder, Vyas and Rathore, "(Distributed) Fractional Gradient Descent with Matrix Stepsizes for Non-Convex
    Optimisation".
    """

    name = "cfgd-1"

    order: float = 0.2
    adaptive: StrictBool = False
    loss_every: Count = 1

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        adaptive = {"w": x.new_full((1,), math.inf)} if self.adaptive else {}
        return State(x=x[0].clone(), uplink=Uplink(network, self.compressor), D=self.step_size, **adaptive)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        move = self.move(s, t, objective)
        if self.adaptive and (t - 1) % self.loss_every == 0:
            f = network.average(objective.loss(s.x, t)[:, None])
            if t == 1 and f < 0:
                raise InputError(f"adaptive needs a loss that is never negative, and it is {float(f):.3g}. Raise it")
            s.w = s.w.fmin(f / s.D.inverse_square(move))  # fmin passes over 0 / 0
        if self.adaptive:
            move = move * (self.step_scale.value * s.w / math.sqrt(t)).nan_to_num(posinf=1).clamp(min=1)
        combine(s.x, -self.rate(t), move, out=s.x)

    def move(self, s: State, t: int, objective: Objective) -> Tensor:
        g = objective.fractional_gradient(s.x, t, self.caputo, only=s.uplink.positions())
        return s.D @ s.uplink.average(g)


class CFGD2(CFGD1):
    """Compressed fractional gradient descent: each agent applies `D`, then compresses.

    x = x - mean_i S_i(D ∂^β f_i(x))
    """

    name = "cfgd-2"
    variant = 2

    def move(self, s: State, t: int, objective: Objective) -> Tensor:
        g = objective.fractional_gradient(s.x, t, self.caputo, only=s.uplink.positions() if s.D.is_diagonal else None)
        return s.uplink.average(s.D @ g)


class DetCGD1(CFGD1):
    """CFGD-1 with the ordinary gradient (Li, Karagulyan and Richtárik, 2023)."""

    name = "det-cgd-1"

    order: float = 1.0


class DetCGD2(CFGD2):
    """CFGD-2 with the ordinary gradient (Li, Karagulyan and Richtárik, 2023)."""

    name = "det-cgd-2"

    order: float = 1.0
