"""MoTEF: BEER with momentum."""

from typing import ClassVar

from torch import Tensor

from thinwire.methods.gossip.beer import BEER
from thinwire.methods.schedule import Schedule, Share


class MoTEF(BEER):
    """BEER with momentum.

    The tracker follows a running mean of each agent's gradients, which damps the noise of small batches.

    β is `beta`, and weighs the *new* gradient: a small value means long memory, the reverse of Adam's. The other
    settings and lines are those of `BEER`, with this in place of `V' = g(X)`:

        V' = (1 - β) V + β g(X)

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = MoTEF(lr=0.1, beta=0.5, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Islamov, Gao and Stich, 2024.
    """

    name = "motef"
    setting_roles: ClassVar = {"one_minus_momentum": "beta"}

    beta: Share = Schedule(value=0.1)

    def estimate(self, v: Tensor, g: Tensor, t: int) -> Tensor:
        return v.lerp(g, self.beta(t))
