"""DMFW."""

from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.methods.base import Method, State
from thinwire.objectives.objective import Objective


class DMFW(Method):
    """Distributed momentum Frank-Wolfe, within a `ball` of the given `radius`. It has no step size to set.

        P  = W X
        V' = g(P) + (1 - 2/(t+1)) (V - g(P_old));   Y = W Y + V' - V
        T  = the point of the ball that minimises <W Y, T>
        X  = P + 2/(t+2) (T - P)

    Hou et al., 2022.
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
        # Each step's W Y serves the next step too, so it is sent once.
        return State(x=x, p=x.clone(), v=g, mixed_y=network.mix(g, tracker=True))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        mixed = network.mix_later(s.x, tracker=False)
        memory = s.v - objective.gradient(s.p, t)
        s.p = mixed()
        v = objective.gradient(s.p, t) + (1 - 2 / (t + 1)) * memory
        s.mixed_y, s.v = network.mix(s.mixed_y + (v - s.v), tracker=True), v
        s.x = s.p.lerp(self._corner(s.mixed_y), 2 / (t + 2))

    def _corner(self, y: Tensor) -> Tensor:
        if self.ball == "l2":
            return -self.radius * torch.nn.functional.normalize(y, dim=1, eps=1e-30)
        largest = y.abs().argmax(1, keepdim=True)
        return torch.zeros_like(y).scatter_(1, largest, -self.radius * y.gather(1, largest).sign())
