"""DeTAG: gradient tracking over accelerated gossip."""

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

    Where `GNSD` gossips once, this gossips several times with momentum. It spends more bytes on a step, and keeps the
    agents close together even on a poorly connected graph.

    η is `lr` and κ is `kappa`. The rows of `X` are the agents' points, `g` gives their gradients, and `W` is the mixing
    matrix. `AG` repeats `Z_next = (1 + κ) W Z - κ Z_previous` for `rounds` rounds. It starts from `V = Y = g(X)`.

        X  = AG(X - η Y)
        V' = g(X)
        Y  = AG(Y + V' - V)
        V  = V'

    If `rounds` and `kappa` are both left out, they follow from the graph's spectral gap. With `rounds` alone, κ is the
    same, or 0 if it would overshoot in so few rounds. With `kappa` alone there is one round. On a network that changes,
    κ is 0.

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> thinwire.run(problem, DeTAG(lr=0.1, rounds=2), "ring", steps=50).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        Lu and De Sa, "Optimal Complexity in Decentralized Training", 2021.
    """

    name = "detag"

    rounds: Count | None = None
    kappa: Decay | None = None

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        super().prepare(x, objective, network)
        if self.kappa:
            network.require_fixed("a kappa above 0 overshoots unless every round has the same weights")
        if network.timetable:
            rounds = self.rounds or 1
            kappa = 0.0
        elif self.kappa is None:
            rounds = self.rounds or enough_rounds(network.graph)
            kappa = safe_momentum(network.graph, rounds)
        else:
            rounds = self.rounds or 1
            kappa = self.kappa
        return self.model_copy(update={"rounds": rounds, "kappa": kappa})

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        s.x = self._accelerated_gossip(combine(s.x, -self.lr(t), s.y), network, tracker=False)
        v = objective.gradient(s.x, t)
        s.y = self._accelerated_gossip(combine(s.y, 1, v, minus=s.v), network, tracker=True)
        s.v = v

    def _accelerated_gossip(self, z: Tensor, network: Network, tracker: bool) -> Tensor:
        assert self.rounds is not None
        assert self.kappa is not None
        z_previous = z
        for _ in range(self.rounds):
            z_next = z_previous.lerp(network.mix(z, tracker=tracker), 1 + self.kappa)
            z_previous = z
            z = z_next
        return z

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        return {"rounds": str(self.rounds), "kappa": f"{self.kappa:.4g}"}
