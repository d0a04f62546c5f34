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

FINE = 0.8
"""Compressors that pass on this share of the energy, as `bits:2` does, bear γ = 1."""


class LocalGossip(LocalMethod, CompressedMethod):
    """Steps of a local optimiser, with DoCoM's two compressed streams once every few.

    H is `local_steps` and μ is `outer_momentum`. With `tracking`, C corrects an agent's gradient towards the mean of
    all agents'. `C`, `A` and `U` start at zero, and `S` at `X`.

        G = g(X) + C;   A = A + G / H
        X = X - η u(G)
        every H steps:
            X  = X + μ U;   U = X - S;   S = X
            Xh = Xh + Q(X - Xh);   Ah = Ah + Q(A - Ah);   A = 0
        when that round is due:
            F = γ M Xh;   X = X + F;   U = U + F;   S = S + F
            C = C + γ M Ah

    >>> method = LocalGossip(lr=1e-3, local="adamw", local_steps=10)

    `thinwire.Gossip` puts `correct`, `send` and `pull` around an optimizer of your own.
    """

    name = "local-gossip"
    copies = 18

    local_steps: Count = 10
    compressor: Compressor = make_compressor("bits:2")
    tracking: StrictBool = True
    outer_momentum: Decay = 0.0

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(**vars(self.start(x, network)), **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        g = objective.gradient(s.x, t)
        if self.tracking:
            self.correct(g, s.c, s.a)
        s.x -= self.lr(t) * self.local_update(s, g, t)
        if t % self.local_steps == 0:
            self.send(s)
        self.pull(s, t)

    def start(self, x: Tensor, network: Network) -> State:
        s = State(x=x, x_hat=CompressedGossip(network, self.compressor, x, tracker=False))
        if self.outer_momentum:
            s.u, s.s = torch.zeros_like(x), x.clone()
        if self.tracking:
            s.c, s.a = torch.zeros_like(x), torch.zeros_like(x)
            s.a_hat = CompressedGossip(network, self.compressor, s.a, tracker=True)
        return s

    def correct(self, g: Tensor, c: Tensor, a: Tensor) -> None:
        g += c
        a.add_(g, alpha=1 / self.local_steps)

    def send(self, s: State) -> None:
        if self.outer_momentum:
            s.x.add_(s.u, alpha=self.outer_momentum)
            torch.sub(s.x, s.s, out=s.u)
            s.s.copy_(s.x)
        s.x_hat.send(s.x)
        if self.tracking:
            s.a_hat.send(s.a)
            s.a.zero_()

    def pull(self, s: State, t: int) -> None:
        if (flow := s.x_hat.due_flow(self.consensus_step(t))) is not None:
            for rows in (s.x, s.u, s.s) if self.outer_momentum else (s.x,):
                rows += flow
        if self.tracking and (flow := s.a_hat.due_flow(self.consensus_step(t))) is not None:
            s.c += flow

    def automatic_step(self, compressor: Compressor, network: Network) -> float:
        """Rounds are few, so each does all that it can."""
        is_fine = probe(compressor, network.context).energy >= FINE
        return 1.0 if is_fine else super().automatic_step(compressor, network)
