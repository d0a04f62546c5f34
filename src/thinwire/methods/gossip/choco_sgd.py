"""CHOCO-SGD."""

from torch import Tensor

from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective


class ChocoSGD(LocalMethod, CompressedMethod):
    """A local update, then compressed gossip.

        X  = X - η u(g(X))
        Xh = Xh + Q(X - Xh);   X = X + γ M Xh

    `local` picks the update `u`: `"sgd"`, `"momentum"` or `"adamw"`.

    Koloskova, Stich and Jaggi, 2019.
    """

    name = "choco-sgd"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(x=x, x_hat=CompressedGossip(network, self.compressor, x, tracker=False), **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        combine(s.x, -self.lr(t), self.local_update(s, objective.gradient(s.x, t), t), out=s.x)
        s.x_hat.send(s.x)
        s.x_hat.pull(s.x, self.consensus_step(t))
