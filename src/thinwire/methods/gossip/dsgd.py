"""DSGD."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.objective import Objective


class DSGD(Method):
    """Decentralised SGD, without compression.

        X = W X - η g(X)

    Lian et al., 2017.
    """

    name = "dsgd"
    copies = 4

    lr: Schedule

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(x=x)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        mixed = network.mix_later(s.x, tracker=False)
        g = objective.gradient(s.x, t)
        s.x = combine(mixed(), -self.lr(t), g, out=g)
