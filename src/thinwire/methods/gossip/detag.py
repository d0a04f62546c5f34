"""DeTAG."""

from typing import Self

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.kernels.combine import combine
from thinwire.methods.base import Count, Decay, Facts, State
from thinwire.methods.gossip.gnsd import GNSD
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.acceleration import enough_rounds, safe_momentum


class DeTAG(GNSD):
    """Gradient tracking over accelerated gossip.

        X = AG(X - η Y);   V' = g(X);   Y = AG(Y + V' - V)

    `AG` repeats `Z_next = (1 + κ) W Z - κ Z_previous` for `rounds` rounds. κ is `kappa`. Left out, both follow from
    the spectral gap. κ is 0 if the given `rounds` are too few for that, and a given κ alone gets one round. On a
    network that changes, κ is 0.

    Lu and De Sa, 2021.
    """

    name = "detag"

    rounds: Count | None = None
    kappa: Decay | None = None

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        super().prepare(x, objective, network)
        if self.kappa:
            network.require_fixed("a kappa above 0 overshoots unless every round has the same weights")
        if network.timetable:
            return self.model_copy(update={"rounds": self.rounds or 1, "kappa": 0.0})
        rounds = self.rounds or (enough_rounds(network.graph) if self.kappa is None else 1)
        kappa = safe_momentum(network.graph, rounds) if self.kappa is None else self.kappa
        return self.model_copy(update={"rounds": rounds, "kappa": kappa})

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x = self._gossip(combine(s.x, -self.lr(t), s.y), network, tracker=False)
        v = objective.gradient(s.x, t)
        s.y, s.v = self._gossip(combine(s.y, 1, v, minus=s.v), network, tracker=True), v

    def _gossip(self, z: Tensor, network: Network, tracker: bool) -> Tensor:
        assert self.rounds is not None
        assert self.kappa is not None
        previous = z
        for _ in range(self.rounds):
            previous, z = z, previous.lerp(network.mix(z, tracker=tracker), 1 + self.kappa)
        return z

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return {"rounds": str(self.rounds), "kappa": f"{self.kappa:.4g}"}
