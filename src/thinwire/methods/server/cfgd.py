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

    A matrix step size `D` gives each direction the step that the loss's curvature allows there. Each agent sends an
    unbiased sketch of its fractional gradient, and computes only the coordinates that are sent.

    β is `order` and S_i is `compressor`. `mu`, `delta` and `nodes` shape the fractional gradient `∂^β`, as in
    `thinwire.fractional_gradient`. `D = ω P`, where `preconditioner` picks the shape `P`, and `ω` is the largest that
    theory allows, or else `lr`. You may also give `D` itself.

        x = x - D mean_i S_i(∂^β f_i(x))

    Theory's `ω` is very cautious. `adaptive`, which is the paper's future work, lengthens the steps by a decreasing
    Polyak rule. For that, agents also send their losses at every `loss_every`-th step. With their mean f and the mean
    sketch g, and from `w = ∞`,

        w = min(w, f / gᵀ D g)
        x = x - max(1, w / √t) D g

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = CFGD1(order=0.2, compressor="rand-k:1", D=0.02)
        >>> thinwire.run(problem, method, steps=100).points.round().tolist()
        [[3.0, 3.0]]

    Reference:
        Mazumder, Vyas and Rathore, "(Distributed) Fractional Gradient Descent with Matrix Stepsizes for Non-Convex
        Optimisation".
    """

    name = "cfgd-1"

    order: float = 0.2
    adaptive: StrictBool = False
    loss_every: Count = 1

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        s = State(x=x[0].clone(), uplink=Uplink(network, self.compressor), D=self.step_size)
        if self.adaptive:
            s.w = x.new_full((1,), math.inf)
        return s

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        move = self.move(s, t, objective)
        if self.adaptive:
            if (t - 1) % self.loss_every == 0:
                self._update_polyak_step(s, move, t, objective, network)
            move = move * self._adaptive_factor(s, t)
        combine(s.x, -self.rate(t), move, out=s.x)

    def move(self, s: State, t: int, objective: Objective) -> Tensor:
        """Return what the step subtracts from `x`, before schedules and the adaptive rule scale it."""
        g = objective.fractional_gradient(s.x, t, self.caputo, only=s.uplink.positions())
        return s.D @ s.uplink.average(g)

    def _update_polyak_step(self, s: State, move: Tensor, t: int, objective: Objective, network: Network) -> None:
        """Gather the agents' losses, and set `w = min(w, f / gᵀ D g)`."""
        f = network.average(objective.loss(s.x, t)[:, None])
        if t == 1 and f < 0:
            raise InputError(f"adaptive needs a loss that is never negative, and it is {float(f):.3g}. Raise it")
        s.w = s.w.fmin(f / s.D.inverse_square(move))  # unlike min, fmin ignores the NaN of 0 / 0

    def _adaptive_factor(self, s: State, t: int) -> Tensor:
        """Return `max(1, w / √t)`, or 1 while `w` is still infinite."""
        # D includes step_scale, which divides w by it. Undo that, so that step_scale scales adaptive steps too.
        factor = self.step_scale.value * s.w / math.sqrt(t)
        return factor.nan_to_num(posinf=1).clamp(min=1)


class CFGD2(CFGD1):
    """Compressed fractional gradient descent: each agent applies `D`, then compresses.

    The settings are those of `CFGD1`. With a diagonal `D` and rand-k, so are the steps. With a dense `D`, an agent must
    compute all coordinates of its gradient, as each one that it sends depends on all of them.

        x = x - mean_i S_i(D ∂^β f_i(x))

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = CFGD2(order=0.2, compressor="rand-k:1", D=[[0.02, 0.005], [0.005, 0.02]])
        >>> thinwire.run(problem, method, steps=100).points.round().tolist()
        [[3.0, 3.0]]

    Reference:
        Mazumder, Vyas and Rathore, "(Distributed) Fractional Gradient Descent with Matrix Stepsizes for Non-Convex
        Optimisation".
    """

    name = "cfgd-2"
    variant = 2

    def move(self, s: State, t: int, objective: Objective) -> Tensor:
        needed = s.uplink.positions() if s.D.is_diagonal else None
        g = objective.fractional_gradient(s.x, t, self.caputo, only=needed)
        return s.uplink.average(s.D @ g)


class DetCGD1(CFGD1):
    """CFGD-1 with the ordinary gradient.

    The settings are those of `CFGD1`, with `order = 1`.

        x = x - D mean_i S_i(∇f_i(x))

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, DetCGD1(compressor="rand-k:1", D=0.02), steps=100).points.round().tolist()
        [[3.0, 3.0]]

    Reference:
        Li, Karagulyan and Richtárik, "Det-CGD: Compressed Gradient Descent with Matrix Stepsizes for Non-Convex
        Optimization", 2023.
    """

    name = "det-cgd-1"

    order: float = 1.0


class DetCGD2(CFGD2):
    """CFGD-2 with the ordinary gradient.

    The settings are those of `CFGD1`, with `order = 1`.

        x = x - mean_i S_i(D ∇f_i(x))

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, DetCGD2(compressor="rand-k:1", D=0.02), steps=100).points.round().tolist()
        [[3.0, 3.0]]

    Reference:
        Li, Karagulyan and Richtárik, "Det-CGD: Compressed Gradient Descent with Matrix Stepsizes for Non-Convex
        Optimization", 2023.
    """

    name = "det-cgd-2"

    order: float = 1.0
