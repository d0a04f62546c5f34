"""DMFW: a gossip method whose points stay within a ball."""

from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.methods.base import Method, State
from thinwire.objectives.objective import Objective


class DMFW(Method):
    """Distributed momentum Frank-Wolfe, within a `ball` of the given `radius`.

    Each agent moves part of the way to the point of the ball that looks best by its tracker `Y` of the mean gradient.
    So it needs no projection to stay within the ball, and has no step size to set.

    The ball is centred at zero, and is `"l2"` or `"l1"`. The rows of `X` are the agents' points, `g` gives their
    gradients, and `W` is the mixing matrix. It starts from `V = Y = g(X)` and `P = X`.

        P  = W X
        V' = g(P) + (1 - 2/(t+1)) (V - g(P_old))
        Y  = W Y + V' - V
        V  = V'
        T  = the point of the ball that minimises <W Y, T>
        X  = P + 2/(t+2) (T - P)

    Example:
        The optimum (3, 3) lies outside the ball, so the agents end at the nearest point within it.

        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, DMFW(radius=2**0.5), "ring", steps=50).points.round(decimals=2).tolist()
        [[1.0, 1.0], [1.0, 1.0]]

    Reference:
        Hou, Zeng, Wang, Sun and Chen, "Distributed Momentum-Based Frank-Wolfe Algorithm for Stochastic Optimization",
        2022.
    """

    name = "dmfw"

    radius: float = Field(gt=0)
    ball: Literal["l2", "l1"] = "l2"

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        if network.timetable and network.timetable.delays.any():
            raise InputError("it cannot run with delay, as a flow that comes late can push a point out of the ball")
        return super().prepare(x, objective, network)

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = objective.gradient(x, 0)
        # The state holds W Y and not Y. Each W Y serves two steps, and this way it is sent only once.
        return State(x=x, p=x.clone(), v=g, mixed_y=network.mix(g, tracker=True))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        wait_for_mixed_x = network.mix_later(s.x, tracker=False)
        carry = objective.carry_from(s.p, t)  # takes g(P_old) while the message travels
        s.p = wait_for_mixed_x()
        v = carry(s.v, to=s.p, beta=2 / (t + 1))
        s.mixed_y = network.mix(s.mixed_y + (v - s.v), tracker=True)
        s.v = v
        s.x = s.p.lerp(self._best_point_of_ball(s.mixed_y), 2 / (t + 2))

    def _best_point_of_ball(self, y: Tensor) -> Tensor:
        """Return, for each row of `y`, the point `T` of the ball that minimises `<y, T>`."""
        if self.ball == "l2":
            return -self.radius * torch.nn.functional.normalize(y, dim=1, eps=1e-30)
        # In the l1 ball it is the corner that points against the row's largest entry.
        largest = y.abs().argmax(1, keepdim=True)
        corner = -self.radius * y.gather(1, largest).sign()
        return torch.zeros_like(y).scatter_(1, largest, corner)
