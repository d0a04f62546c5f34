"""CHOCO-SGD."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.methods.base import Decay, State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.objectives.objective import Objective


class ChocoSGD(CompressedMethod):
    """A local update, then compressed gossip.

        X  = X - η u(g(X))
        Xh = Xh + Q(X - Xh);   X = X + γ M Xh

    `local` picks the update `u`: plain `"sgd"`, `"momentum"` (with `momentum`) or `"adamw"` (with `decays` and `eps`),
    each as PyTorch has it, `weight_decay` included. Moments stay with their agent.

    Koloskova, Stich and Jaggi, 2019.
    """

    name = "choco-sgd"

    local: Literal["sgd", "momentum", "adamw"] = "sgd"
    momentum: Decay = 0.9
    decays: tuple[Decay, Decay] = (0.9, 0.999)
    eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        moments = {"sgd": [], "momentum": ["first"], "adamw": ["first", "second"]}[self.local]
        x_hat = CompressedGossip(network, self.compressor, x, tracker=False)
        return State(x=x, x_hat=x_hat, **{moment: torch.zeros_like(x) for moment in moments})

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x -= self.lr(t) * self._update(s, objective.gradient(s.x, t), t)
        s.x_hat.send(s.x)
        s.x_hat.pull(s.x, self.consensus_step(t))

    def _update(self, s: State, g: Tensor, t: int) -> Tensor:
        if self.local != "adamw":
            g += self.weight_decay * s.x
            return g if self.local == "sgd" else s.first.mul_(self.momentum).add_(g)
        first = s.first.lerp_(g, 1 - self.decays[0]) / (1 - self.decays[0] ** t)
        second = s.second.lerp_(g.square_(), 1 - self.decays[1]) / (1 - self.decays[1] ** t)
        return first / (second.sqrt_() + self.eps) + self.weight_decay * s.x
