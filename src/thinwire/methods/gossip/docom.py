"""DoCoM: compressed gossip with gradient tracking and variance reduction."""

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

    Each agent keeps a running estimate `V` of its own gradient, and a tracker `Y` of the agents' mean of `V`. It steps
    along the tracker, so all reach the common optimum even if their data differs. It gossips its point `X` and its
    tracker, as compressed corrections to the public copies `Xh` and `Yh` that its neighbours hold.

    η is `lr`, γ is `consensus_step` and Q is `compressor`. β is `beta`, and weighs the *new* gradient: a small value
    means long memory, the reverse of Adam's. `g` gives the agents' gradients, and both calls of a step use the same
    batch. `M = W - I` for the mixing matrix `W`. It starts from `V = Y = g(X)` on `initial_batch_size` rows, `Xh = X`
    and `Yh = 0`.

        X  = X - η Y
        Xh = Xh + Q(X - Xh)
        X  = X + γ M Xh
        V' = g(X) + (1 - β) (V - g(X_old))
        Y  = Y + V' - V
        V  = V'
        Yh = Yh + Q(Y - Yh)
        Y  = Y + γ M Yh

    Example:
        Two agents would each prefer 1 and 5. They agree on 3, though each message holds one of their two values.

        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = DoCoM(lr=0.1, beta=0.1, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Yau and Wai, "DoCoM: Compressed Decentralized Optimization with Near-Optimal Sample Complexity", equation 9.
    """

    name = "docom"
    setting_roles: ClassVar = {"one_minus_momentum": "beta"}

    beta: Share = Schedule(value=0.1)
    initial_batch_size: BatchSize = "full"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return self.start(x, objective.gradient(x, 0, self.initial_batch_size), network)

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        x_old = s.x
        s.x = combine(x_old, -self.lr(t), s.y)
        s.x_hat.send(s.x)
        carry = objective.carry_from(x_old, t)  # takes g(X_old) while the message travels
        s.x_hat.pull(s.x, self.consensus_step(t))

        v = carry(s.v, to=s.x, beta=self.beta(t))  # g(X) + (1 - β) (V - g(X_old))

        combine(s.y, 1, v, minus=s.v, out=s.y)
        s.v = v
        s.y_hat.send(s.y)
        s.y_hat.pull(s.y, self.tracker_consensus_step(t))

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return docom_theory(self.compressor, self.beta.value, self.steps or 1, x, objective, network)
