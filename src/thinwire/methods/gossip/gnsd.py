"""GNSD: the simplest method with gradient tracking."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class GNSD(Method):
    """Gradient tracking, without compression.

    Beside its point, each agent gossips a tracker `Y` of the mean gradient of all agents, and steps along that. So all
    reach the common optimum even if their data differs, for twice the bytes of `DSGD`.

    η is `lr`. The rows of `X` are the agents' points, `g` gives their gradients, and `W` is the mixing matrix. It
    starts from `V = Y = g(X)`.

        X  = W X - η Y
        V' = g(X)
        Y  = W Y + V' - V
        V  = V'

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, GNSD(lr=0.1), "ring", steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Lu, Zhang, Sun and Hong, "GNSD: A Gradient-Tracking Based Nonconvex Stochastic Algorithm for Decentralized
        Optimization", 2019.
    """

    name = "gnsd"

    lr: Schedule

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = objective.gradient(x, 0)
        return State(x=x, v=g, y=g.clone())

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        wait_for_mixed_y = network.mix_later(s.y, tracker=True)
        s.x = combine(network.mix(s.x, tracker=False), -self.lr(t), self.direction(s))
        v = objective.gradient(s.x, t)
        s.y = combine(wait_for_mixed_y(), 1, v, minus=s.v)
        s.v = v

    def direction(self, s: State) -> Tensor:
        """Return what the agents step along. Here that is the tracker itself."""
        return s.y
