"""BEER: compressed gossip with gradient tracking."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import State
from thinwire.methods.gossip.compressed import TrackingMethod
from thinwire.objectives.objective import Objective


class BEER(TrackingMethod):
    """Compressed gossip with gradient tracking.

    Each agent gossips its point `X` and a tracker `Y` of the mean gradient, as compressed corrections to the public
    copies `Xh` and `Yh` that its neighbours hold. Neither message is needed before the next step, so the two travel
    together in one round.

    η is `lr`, γ is `consensus_step` and Q is `compressor`. `g` gives the agents' gradients, and `M = W - I` for the
    mixing matrix `W`. It starts from `V = Y = g(X)`, `Xh = X` and `Yh = 0`.

        X  = X + γ M Xh - η Y
        Xh = Xh + Q(X - Xh)
        V' = g(X)
        Y  = Y + γ M Yh + V' - V
        V  = V'
        Yh = Yh + Q(Y - Yh)

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = BEER(lr=0.1, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Zhao, Li, Li, Richtárik and Chi, "BEER: Fast O(1/T) Rate for Decentralized Nonconvex Optimization with
        Communication Compression", 2022.
    """

    name = "beer"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return self.start(x, objective.gradient(x, 0), network)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x_hat.pull(s.x, self.consensus_step(t))
        combine(s.x, -self.lr(t), s.y, out=s.x)
        s.x_hat.send(s.x)

        v = self.estimate(s.v, objective.gradient(s.x, t), t)
        combine(s.y, 1, v, minus=s.v, out=s.y)
        s.v = v
        s.y_hat.pull(s.y, self.tracker_consensus_step(t))
        s.y_hat.send(s.y)

    def estimate(self, v: Tensor, g: Tensor, t: int) -> Tensor:
        """Return the new estimate `V'`, from the last one and the new gradient. Here it is that gradient."""
        return g
