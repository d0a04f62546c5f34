"""FedAvg, and DiLoCo."""

import torch
from pydantic import Field
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.network import Network
from thinwire.exchange.uplink import Uplink
from thinwire.methods.base import Count, Decay, State
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective


class FedAvg(LocalMethod):
    """Steps of a local optimiser, which a server averages once every few.

    H is `local_steps`, μ is `outer_momentum` and ν is `outer_lr`. `S` starts at `X`, and `U` at zero.

        X = X - η u(g(X))
        every H steps:
            D = mean_i Q(S - X_i);   U = μ U + D
            X = S = S - ν (D + μ U)

    The defaults give FedAvg (McMahan et al., 2017). With local AdamW and μ > 0 it is DiLoCo (Douillard et al., 2023):

    >>> method = FedAvg(lr=1e-3, local="adamw", local_steps=25, outer_momentum=0.9, outer_lr=0.7)
    """

    name = "fedavg"
    family = "server"

    local_steps: Count = 10
    outer_lr: float = Field(default=1.0, gt=0)
    outer_momentum: Decay = 0.0
    compressor: Compressor = make_compressor("none")

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        uplink = Uplink(network, self.compressor, unbiased=False)
        return State(x=x, s=x[0].clone(), u=torch.zeros_like(x[0]), uplink=uplink, **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x -= self.lr(t) * self.local_update(s, objective.gradient(s.x, t), t)
        if t % self.local_steps == 0:
            d = s.uplink.average(s.s - s.x)
            s.u = self.outer_momentum * s.u + d
            s.s -= self.outer_lr * (d + self.outer_momentum * s.u)
            s.x[:] = s.s
