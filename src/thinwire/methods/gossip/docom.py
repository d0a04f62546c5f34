"""DoCoM."""

from typing import ClassVar

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import BatchSize, Facts, State
from thinwire.methods.gossip.compressed import TrackingMethod
from thinwire.methods.schedule import Schedule, Share
from thinwire.methods.theory import docom_theory
from thinwire.objectives.objective import Objective


class DoCoM(TrackingMethod):
    """Compressed gossip with gradient tracking and momentum-based variance reduction.

    β is `beta`, and weighs the *new* gradient: a small value means long memory, the reverse of Adam's. The first
    gradient is taken on `initial_batch_size` rows. Both gradients of a step use the same batch.

        X  = X - η Y
        Xh = Xh + Q(X - Xh);   X = X + γ M Xh
        V' = g(X) + (1 - β) (V - g(X_old))
        Y  = Y + V' - V
        Yh = Yh + Q(Y - Yh);   Y = Y + γ M Yh

    >>> method = DoCoM(lr=0.01, consensus_step=0.2, beta=0.01, batch_size=16, compressor="top-k:5%")

    Yau and Wai, "DoCoM: Compressed Decentralized Optimization with Near-Optimal Sample Complexity", equation 9.
    """

    name = "docom"
    setting_roles: ClassVar = {"one_minus_momentum": "beta"}

    beta: Share = Schedule(value=0.1)
    initial_batch_size: BatchSize = "full"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return self.start(x, objective.gradient(x, 0, self.initial_batch_size), network)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        old, s.x = s.x, combine(s.x, -self.lr(t), s.y)
        s.x_hat.send(s.x)
        g_old = objective.gradient(old, t)  # while the message travels
        s.x_hat.pull(s.x, self.consensus_step(t))
        g = objective.gradient(s.x, t)
        v = combine(g, 1 - self.beta(t), s.v, minus=g_old, out=g)
        s.y, s.v = combine(s.y, 1, v, minus=s.v, out=s.y), v
        s.y_hat.send(s.y)
        s.y_hat.pull(s.y, self.tracker_consensus_step(t))

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return docom_theory(self.compressor, self.beta.value, self.steps or 1, x, objective, network)
