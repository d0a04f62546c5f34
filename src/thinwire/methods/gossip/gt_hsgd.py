"""GT-HSGD: gradient tracking with variance reduction."""

from typing import ClassVar

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import BatchSize, Method, State
from thinwire.methods.schedule import Schedule, Share
from thinwire.objectives.objective import Objective


class GTHSGD(Method):
    """Gradient tracking with DoCoM's variance reduction, without compression.

    Each agent keeps a running estimate `V` of its gradient, and carries it to the new point by the difference of two
    gradients on the same batch. The tracker `Y` follows the agents' mean of `V`.

    η is `lr`. β is `beta`, and weighs the *new* gradient: a small value means long memory, the reverse of Adam's. The
    rows of `X` are the agents' points, `g` gives their gradients, and `W` is the mixing matrix. It starts from
    `V = g(X)` on `initial_batch_size` rows, and `Y = W V`.

        X  = W (X - η Y)
        V' = g(X) + (1 - β) (V - g(X_old))
        Y  = W (Y + V' - V)
        V  = V'

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, GTHSGD(lr=0.1, beta=0.1), "ring", steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Xin, Khan and Kar, "A Hybrid Variance-Reduced Method for Decentralized Stochastic Non-Convex Optimization",
        2021.
    """

    name = "gt-hsgd"
    setting_roles: ClassVar = {"one_minus_momentum": "beta"}

    lr: Schedule
    beta: Share = Schedule(value=0.1)
    initial_batch_size: BatchSize = "full"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = objective.gradient(x, 0, self.initial_batch_size)
        return State(x=x, v=g, y=network.mix(g, tracker=True))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        wait_for_new_x = network.mix_later(combine(s.x, -self.lr(t), s.y), tracker=False)
        carry = objective.carry_from(s.x, t)  # takes g(X_old) while the message travels
        s.x = wait_for_new_x()
        v = carry(s.v, to=s.x, beta=self.beta(t))  # g(X) + (1 - β) (V - g(X_old))
        s.y = network.mix(combine(s.y, 1, v, minus=s.v), tracker=True)
        s.v = v
