"""DAG-GT: gradient tracking with Adam-like steps."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.methods.base import Decay, State
from thinwire.methods.gossip.gnsd import GNSD
from thinwire.objectives.objective import Objective


class DAGGT(GNSD):
    """Gradient tracking along an Adam-like direction, without compression.

    It is `GNSD`, except that each agent keeps running means of its tracker `Y` and of its square, and steps along their
    ratio. The square is clipped, which bounds each coordinate's step size from both sides.

    η is `lr`, and a and b are `decays`. The rows of `X` are the agents' points, `g` gives their gradients, and `W` is
    the mixing matrix. It starts from `V = Y = g(X)`, `Z = 0` and `S = Y²`.

        Z  = a Z + (1 - a) Y
        S  = clip(b S + (1 - b) Y², v_min, v_max)
        X  = W X - η Z / sqrt(S)
        V' = g(X)
        Y  = W Y + V' - V
        V  = V'

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = DAGGT(lr=0.3, decays=(0.5, 0.999))
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Han, Liu, Lin and Xia, "Distributed Adaptive Gradient Algorithm With Gradient Tracking for Stochastic Nonconvex
        Optimization", 2024.
    """

    name = "dag-gt"

    decays: tuple[Decay, Decay] = (0.9, 0.999)
    v_min: float = Field(default=1e-8, gt=0)
    v_max: float = Field(default=100.0, gt=0)

    @model_validator(mode="after")
    def _clip_is_in_order(self) -> Self:
        if self.v_min > self.v_max:
            raise InputError(f"v_min = {self.v_min} is above v_max = {self.v_max}")
        return self

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        s = super().init(x, objective, network)
        s.first = torch.zeros_like(x)  # Z, the first moment
        s.second = s.y.square()  # S, the second moment
        return s

    def direction(self, s: State) -> Tensor:
        """Update the two moments, and return `Z / sqrt(S)`."""
        a, b = self.decays
        s.first.lerp_(s.y, 1 - a)
        s.second.lerp_(s.y.square(), 1 - b)
        s.second.clamp_(self.v_min, self.v_max)
        return s.first / s.second.sqrt()
