"""GNSD."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class GNSD(Method):
    """Gradient tracking, without compression.

        X = W X - η Y;   V' = g(X);   Y = W Y + V' - V

    Lu et al., 2019.
    """

    name = "gnsd"

    lr: Schedule

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        g = objective.gradient(x, 0)
        return State(x=x, v=g, y=g.clone())

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        mixed_y = network.mix_later(s.y, tracker=True)
        s.x = combine(network.mix(s.x, tracker=False), -self.lr(t), self.direction(s))
        v = objective.gradient(s.x, t)
        s.y, s.v = combine(mixed_y(), 1, v, minus=s.v), v

    def direction(self, s: State) -> Tensor:
        return s.y
