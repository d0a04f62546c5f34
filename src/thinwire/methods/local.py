"""The update that an agent makes by itself."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from thinwire.methods.base import Decay, Method, State
from thinwire.methods.schedule import Schedule


class LocalMethod(Method):
    """`local` picks the update `u`: plain `"sgd"`, `"momentum"` (with `momentum`) or `"adamw"` (with `decays` and
    `eps`), each as PyTorch has it, `weight_decay` included. Moments stay with their agent.
    """

    lr: Schedule
    local: Literal["sgd", "momentum", "adamw"] = "sgd"
    momentum: Decay = 0.9
    decays: tuple[Decay, Decay] = (0.9, 0.999)
    eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)

    def moments(self, x: Tensor) -> dict[str, Tensor]:
        names = {"sgd": [], "momentum": ["first"], "adamw": ["first", "second"]}[self.local]
        return {name: torch.zeros_like(x) for name in names}

    def local_update(self, s: State, g: Tensor, t: int) -> Tensor:
        """`u(g)`. It moves the moments in `s`, and overwrites `g`."""
        if self.local != "adamw":
            g += self.weight_decay * s.x
            return g if self.local == "sgd" else s.first.mul_(self.momentum).add_(g)
        first = s.first.lerp_(g, 1 - self.decays[0]) / (1 - self.decays[0] ** t)
        second = s.second.lerp_(g.square_(), 1 - self.decays[1]) / (1 - self.decays[1] ** t)
        return first / (second.sqrt_() + self.eps) + self.weight_decay * s.x
