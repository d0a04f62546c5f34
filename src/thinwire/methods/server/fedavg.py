"""FedAvg, and DiLoCo, which is FedAvg with local AdamW and momentum at the server."""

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

    The agents set out from the server's point `S`. The server treats their mean move as a gradient, and takes one step
    of Nesterov momentum with it. The defaults give FedAvg, in which `S` simply becomes the mean of the agents' points.
    With `local="adamw"` and μ > 0 it is DiLoCo, whose authors use `outer_momentum=0.9` and `outer_lr=0.7`.

    H is `local_steps`, η is `lr`, μ is `outer_momentum`, ν is `outer_lr` and Q is `compressor`. `local` picks the
    update `u`. The rows of `X` are the agents' points, and `g` gives their gradients. `S` starts at `X`, and `U` at
    zero.

        X = X - η u(g(X))
        every H steps:
            D = mean_i Q(S - X_i)
            U = μ U + D
            S = S - ν (D + μ U)
            X = S

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, FedAvg(lr=0.1, local_steps=5), steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    References:
        McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
        For DiLoCo, Douillard et al., 2023.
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
        self.local_step(s, objective.gradient(s.x, t), t)
        if t % self.local_steps == 0:
            d = s.uplink.average(s.s - s.x)
            s.u = self.outer_momentum * s.u + d
            s.s -= self.outer_lr * (d + self.outer_momentum * s.u)
            s.x[:] = s.s
