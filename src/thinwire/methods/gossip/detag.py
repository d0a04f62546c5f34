"""DeTAG."""

import math
from typing import Self

from torch import Tensor

from thinwire.methods.base import Count, Decay, State
from thinwire.methods.gossip.gnsd import GNSD
from thinwire.network.network import Network
from thinwire.objectives.objective import Objective


class DeTAG(GNSD):
    """Gradient tracking over accelerated gossip.

        X = AG(X - η Y);   V' = g(X);   Y = AG(Y + V' - V)

    `AG` repeats `Z_next = (1 + κ) W Z - κ Z_previous` for `rounds` rounds. κ is `kappa`, which by default follows from
    the spectral gap.

    Lu and De Sa, 2021.
    """

    name = "detag"

    rounds: Count = 1
    kappa: Decay | None = None

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        if self.kappa is not None:
            return self
        s = math.sqrt(1 - (1 - network.graph.spectral_gap) ** 2)
        return self.model_copy(update={"kappa": (1 - s) / (1 + s)})

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x = self._gossip(s.x - self.lr(t) * s.y, network)
        v = objective.gradient(s.x, t)
        s.y, s.v = self._gossip(s.y + (v - s.v), network), v

    def _gossip(self, z: Tensor, network: Network) -> Tensor:
        assert self.kappa is not None
        previous = z
        for _ in range(self.rounds):
            previous, z = z, previous.lerp(network.mix(z), 1 + self.kappa)
        return z
