"""CHOCO-SGD: the simplest method with compressed gossip."""

from torch import Tensor

from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective


class ChocoSGD(LocalMethod, CompressedMethod):
    """A local update, then compressed gossip.

    Each agent's neighbours hold a public copy `Xh` of its point. The agent sends only a compressed correction to that
    copy, so what the compressor drops now is sent later. It has no tracker: where the agents' data differs, a constant
    step size ends only near the optimum.

    η is `lr`, γ is `consensus_step` and Q is `compressor`. `local` picks the update `u`: `"sgd"`, `"momentum"` or
    `"adamw"`. The rows of `X` are the agents' points, `g` gives their gradients, and `M = W - I` for the mixing matrix
    `W`. It starts from `Xh = X`.

        X  = X - η u(g(X))
        Xh = Xh + Q(X - Xh)
        X  = X + γ M Xh

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = ChocoSGD(lr=0.02, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round().tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Koloskova, Stich and Jaggi, "Decentralized Stochastic Optimization and Gossip Algorithms with Compressed
        Communication", 2019.
    """

    name = "choco-sgd"

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        x_hat = CompressedGossip(network, self.compressor, x, tracker=False)
        return State(x=x, x_hat=x_hat, **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        update = self.local_update(s, objective.gradient(s.x, t), t)
        combine(s.x, -self.lr(t), update, out=s.x)
        del update  # as large as the model, so free it before the exchange
        s.x_hat.send(s.x)
        s.x_hat.pull(s.x, self.consensus_step(t))
