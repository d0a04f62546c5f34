"""DAG-GT."""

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
    """GNSD along an Adam-like direction, with the rates a, b = `decays`.

        Z = a Z + (1 - a) Y;   S = clip(b S + (1 - b) Y², v_min, v_max);   X = W X - η Z / sqrt(S)

    Han et al., 2024.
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
        s.first, s.second = torch.zeros_like(x), s.y.square()
        return s

    def direction(self, s: State) -> Tensor:
        s.first.lerp_(s.y, 1 - self.decays[0])
        s.second.lerp_(s.y.square(), 1 - self.decays[1]).clamp_(self.v_min, self.v_max)
        return s.first / s.second.sqrt()
