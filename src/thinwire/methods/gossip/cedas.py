"""CEDAS."""

import torch
from pydantic import Field
from torch import Tensor

from thinwire.methods.base import State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.network.gossip import CompressedGossip
from thinwire.network.network import Network
from thinwire.objectives.objective import Objective


class CEDAS(CompressedMethod):
    """Compressed exact diffusion. α is `alpha`. It starts from `X = X0 - η g(X0)` and `Z = 0`.

        H  = X - η g(X)
        P  = Xh + Q(H - Z - Xh);   Xh = Xh + α (P - Xh)
        Z  = Z - γ/2 M P
        X  = H - Z

    Huang and Pu, 2023.
    """

    name = "cedas"

    alpha: float = Field(gt=0, le=1)

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        x_hat = CompressedGossip(network, self.compressor, x)
        return State(x=x - self.lr(0) * objective.gradient(x, 0), z=torch.zeros_like(x), x_hat=x_hat)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        h = s.x - self.lr(t) * objective.gradient(s.x, t)
        s.x_hat.send(h - s.z, rate=self.alpha)
        mixed_p = s.x_hat.mixed + (1 - self.alpha) * s.x_hat.mixed_increment
        s.z -= self.consensus_step(t) / 2 * mixed_p
        s.x = h - s.z
