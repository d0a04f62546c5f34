"""DSGD: the simplest gossip method."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class DSGD(Method):
    """Decentralised SGD, without compression.

    Each agent averages its point with its neighbours', and steps along its own gradient. Where the agents' data
    differs, each is drawn towards its own optimum, so a constant step size ends only near the common one.

    η is `lr`. The rows of `X` are the agents' points, `g` gives their gradients, and `W` is the mixing matrix.

        X = W X - η g(X)

    Example:
        The optimum is at 3, and each agent stops a little to its own side of it.

        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, DSGD(lr=1 / 30), "ring", steps=150).points.round(decimals=3).tolist()
        [[2.875, 2.875], [3.125, 3.125]]

    Reference:
        Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms? A Case Study for Decentralized
        Parallel Stochastic Gradient Descent", 2017.
    """

    name = "dsgd"
    copies = 4

    lr: Schedule

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(x=x)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        wait_for_mixed_x = network.mix_later(s.x, tracker=False)
        g = objective.gradient(s.x, t)  # while the message travels
        s.x = combine(wait_for_mixed_x(), -self.lr(t), g, out=g)
