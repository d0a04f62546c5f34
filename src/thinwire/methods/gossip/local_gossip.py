"""Local steps between rounds of compressed gossip."""

import torch
from pydantic import StrictBool
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.methods.base import Count, Decay, State
from thinwire.methods.gossip.compressed import CompressedMethod
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.consensus import probe

ENERGY_FOR_FULL_STEP = 0.8
"""Gossip is stable at γ = 1 with a compressor that passes on this share of a vector's energy, as `bits:2` does."""


class LocalGossip(LocalMethod, CompressedMethod):
    """Steps of a local optimiser, with a round of compressed gossip once every few.

    A round sends two streams, as a step of `DoCoM` does. One holds the points `X`. The other holds each agent's mean
    gradient `A` since the last round, and builds up a correction `C` that turns the agent's gradient towards the mean
    of all agents'. Without `tracking` there is no `A` or `C`, which halves the bytes.

    H is `local_steps`, η is `lr`, γ is `consensus_step`, Q is `compressor`, and `local` picks the update `u`. μ is
    `outer_momentum`, which repeats a share of `U`: the whole move since `S`, the point at the last round. `Xh` and `Ah`
    are the public copies that neighbours hold, and `M = W - I` for the mixing matrix `W`. `S` and `Xh` start at `X`,
    and the rest at zero.

        G = g(X) + C
        A = A + G / H
        X = X - η u(G)
        every H steps:
            X  = X + μ U;   U = X - S;   S = X
            Xh = Xh + Q(X - Xh)
            Ah = Ah + Q(A - Ah);   A = 0
        when that round is due, which is later if the links are slow:
            F = γ M Xh;   X = X + F;   U = U + F;   S = S + F
            C = C + γ M Ah

    `thinwire.Gossip` puts `correct`, `send` and `pull` around an optimizer of your own.

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = LocalGossip(lr=0.05, local_steps=5, compressor="bits:2")
        >>> thinwire.run(problem, method, "ring", steps=100).points.round(decimals=2).tolist()
        [[3.0, 3.0], [3.0, 3.0]]
    """

    name = "local-gossip"
    copies = 18

    local_steps: Count = 10
    compressor: Compressor = make_compressor("bits:2")
    tracking: StrictBool = True
    outer_momentum: Decay = 0.0

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        gossip_state = self.start(x, network)
        return State(**vars(gossip_state), **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        g = objective.gradient(s.x, t)
        if self.tracking:
            self.correct(g, s.c, s.a)
        self.local_step(s, g, t)
        if t % self.local_steps == 0:
            self.send(s)
        self.pull(s, t)

    @property
    def streams(self) -> int:
        """How many streams `start` makes."""
        return 2 if self.tracking else 1

    def start(self, x: Tensor, network: Network) -> State:
        """Return the first state of the rounds, which is all but the local optimiser's moments."""
        s = State(x=x, x_hat=CompressedGossip(network, self.compressor, x, tracker=False))
        if self.outer_momentum:
            s.u = torch.zeros_like(x)
            s.s = x.clone()
        if self.tracking:
            s.c = torch.zeros_like(x)
            s.a = torch.zeros_like(x)
            s.a_hat = CompressedGossip(network, self.compressor, s.a, tracker=True)
        return s

    def correct(self, g: Tensor, c: Tensor, a: Tensor) -> None:
        """Add the correction `c` to the gradient `g`, and count the result into the mean `a`, both in place."""
        g += c
        a.add_(g, alpha=1 / self.local_steps)

    def send(self, s: State) -> None:
        """Start a round: apply the outer momentum, and send the point and the mean gradient."""
        if self.outer_momentum:
            s.x.add_(s.u, alpha=self.outer_momentum)
            torch.sub(s.x, s.s, out=s.u)
            s.s.copy_(s.x)
        s.x_hat.send(s.x)
        if self.tracking:
            s.a_hat.send(s.a)
            s.a.zero_()

    def pull(self, s: State, t: int) -> None:
        """Apply the neighbours' messages, if a round is due at this step."""
        flow = s.x_hat.due_flow(self.consensus_step(t))
        if flow is not None:
            s.x += flow
            if self.outer_momentum:
                s.u += flow
                s.s += flow
        if self.tracking:
            flow = s.a_hat.due_flow(self.consensus_step(t))
            if flow is not None:
                s.c += flow

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        """Return γ = 1 if the compressor allows it. Rounds are few, so each should do all that it can."""
        if probe(compressor, network.context).energy >= ENERGY_FOR_FULL_STEP:
            return 1.0
        return super().automatic_step(compressor, network)
