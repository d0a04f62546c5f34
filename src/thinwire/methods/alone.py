"""Training with no help from the others, as a baseline."""

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.methods.base import State
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective


class Alone(LocalMethod):
    """Each agent trains its own model on its own rows, and sends nothing.

    It shows what an agent gains from training with others. There is no mean model: the result is each agent's own
    model on that agent's test rows.

    η is `lr`, and `local` picks the update `u`: `"sgd"`, `"momentum"` or `"adamw"`.

        X = X - η u(g(X))

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, Alone(lr=0.1), steps=100).points.round(decimals=2).tolist()
        [[1.0, 1.0], [5.0, 5.0]]
    """

    name = "alone"
    family = "alone"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(x=x, **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        self.local_step(s, objective.gradient(s.x, t), t)
