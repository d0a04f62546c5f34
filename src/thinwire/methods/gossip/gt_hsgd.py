"""GT-HSGD."""

from typing import ClassVar

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import BatchSize, Method, State
from thinwire.methods.schedule import Schedule, Share
from thinwire.objectives.objective import Objective


class GTHSGD(Method):
    """Gradient tracking with DoCoM's variance reduction, without compression.

    β is `beta`, and weighs the *new* gradient: a small value means long memory.

        X = W (X - η Y);   V' = g(X) + (1 - β) (V - g(X_old));   Y = W (Y + V' - V)

    Xin, Khan and Kar, 2021.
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
        mixed = network.mix_later(combine(s.x, -self.lr(t), s.y), tracker=False)
        g_old = objective.gradient(s.x, t)
        s.x = mixed()
        v = combine(objective.gradient(s.x, t), 1 - self.beta(t), s.v, minus=g_old)
        s.y, s.v = network.mix(combine(s.y, 1, v, minus=s.v), tracker=True), v
