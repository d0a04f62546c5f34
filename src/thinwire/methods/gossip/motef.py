"""MoTEF."""

from typing import ClassVar

from torch import Tensor

from thinwire.methods.gossip.beer import BEER
from thinwire.methods.schedule import Schedule, Share


class MoTEF(BEER):
    """BEER with momentum. β is `beta`, and weighs the *new* gradient: a small value means long memory.

        V' = (1 - β) V + β g(X)

    Islamov, Gao and Stich, 2024.
    """

    name = "motef"
    setting_roles: ClassVar = {"one_minus_momentum": "beta"}

    beta: Share = Schedule(value=0.1)

    def estimate(self, v: Tensor, g: Tensor, t: int) -> Tensor:
        return v.lerp(g, self.beta(t))
