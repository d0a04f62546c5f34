"""BEER."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import State
from thinwire.methods.gossip.compressed import TrackingMethod
from thinwire.objectives.objective import Objective


class BEER(TrackingMethod):
    """Compressed gossip with gradient tracking. Its two messages travel together.

        X  = X + γ M Xh - η Y;        Xh = Xh + Q(X - Xh)
        V' = g(X)
        Y  = Y + γ M Yh + V' - V;     Yh = Yh + Q(Y - Yh)

    Zhao et al., 2022.
    """

    name = "beer"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return self.start(x, objective.gradient(x, 0), network)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x_hat.pull(s.x, self.consensus_step(t))
        combine(s.x, -self.lr(t), s.y, out=s.x)
        s.x_hat.send(s.x)
        v = self.estimate(s.v, objective.gradient(s.x, t), t)
        s.y, s.v = combine(s.y, 1, v, minus=s.v, out=s.y), v
        s.y_hat.pull(s.y, self.tracker_consensus_step(t))
        s.y_hat.send(s.y)

    def estimate(self, v: Tensor, g: Tensor, t: int) -> Tensor:
        """`V'`."""
        return g
