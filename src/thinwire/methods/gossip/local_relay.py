"""Local steps between sparse rounds, whose messages neighbours pass on to everyone."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.exchange.network import Network
from thinwire.exchange.relay import RelayedPoint
from thinwire.methods.base import Count, Facts, State
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.local import LocalMethod
from thinwire.objectives.objective import Objective
from thinwire.stepsizes.outer import outer_step

Fraction = Annotated[float, Field(ge=0, le=1)]


class LocalRelay(LocalMethod):
    """Steps of a local optimiser, with a round once every few in which each agent sends a little of its move to all.

    All agents share one point `S`. Each sends the largest entries of its move, and keeps the rest in `E` for later
    rounds. The messages are so small that neighbours can pass them on, so all agents average exactly, with no server.
    It has no tracking, so where the agents' data differs much, take `LocalGossip`.

    H is `local_steps`, η is `lr`, Q is `compressor`, and `local` picks the update `u`. ν is `outer_lr`, which makes up
    for what the compressor drops, and follows from it by default. λ is `error_decay`, by which old unsent moves fade.
    κ is `keep`: the share of its unsent moves that an agent trains on from. `n` counts all agents, present or not. `S`
    starts at `X`, and `E` at zero.

        X = X - η u(g(X))
        every H steps:
            E = λ E + (X - S - κ E)        the bracket is this round's own move
            q = Q(E);   E = E - q
            S = S + ν (sum of every agent's q) / n
            X = S + κ E

    A message that comes later is added to `S` and to `X` when it comes. `thinwire.Relay` puts `send` and `pull` around
    an optimizer of your own.

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0, 0.0])
        >>> method = LocalRelay(lr=0.005, compressor="top-k:1")
        >>> thinwire.run(problem, method, "ring", steps=1000).points.round().tolist()
        [[3.0, 3.0], [3.0, 3.0]]

    Reference:
        It varies Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025, whose mean is not
        linear, and so needs an all-gather.
    """

    name = "local-relay"
    copies = 10
    streams: ClassVar = 1
    """How many streams `start` makes."""

    local_steps: Count = 5
    compressor: Compressor = make_compressor("sign-top-k:1.5%")
    outer_lr: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    error_decay: Fraction = 0.95
    keep: Fraction = 0.3

    def prepare(self, x: Tensor, objective: Objective, network: Network) -> Self:
        super().prepare(x, objective, network)
        if self.outer_lr != "auto":
            return self
        return self.model_copy(update={"outer_lr": outer_step(self.compressor, network.context)})

    def init(self, x: Tensor, objective: Objective, network: Network) -> State:
        return State(**vars(self.start(x, network)), **self.moments(x))

    def step(self, s: State, t: int, objective: Objective, network: Network) -> None:
        self.local_step(s, objective.gradient(s.x, t), t)
        if t % self.local_steps == 0:
            self.send(s, share=1 / network.agents)
        self.pull(s)

    def start(self, x: Tensor, network: Network) -> State:
        """Return the first state of the rounds, which is all but the local optimiser's moments."""
        return State(x=x, e=torch.zeros_like(x), shared=RelayedPoint(network, self.compressor, x))

    def send(self, s: State, share: float) -> None:
        """Start a round, in which this agent's message counts with this share of all."""
        assert self.outer_lr != "auto"
        move = torch.sub(s.x, s.shared.point, out=s.x).sub_(s.e, alpha=self.keep)
        torch.add(move, s.e, alpha=self.error_decay, out=s.e)
        s.e -= s.shared.send(s.e, rate=self.outer_lr * share)
        torch.add(s.shared.point, s.e, alpha=self.keep, out=s.x)

    def pull(self, s: State) -> None:
        """Add the messages that are due to `S` and to `X`."""
        s.shared.pull(s.x)

    def inspection_facts(self, x: Tensor, objective: Objective, network: Network) -> Facts:
        """Show what `LocalGossip` would send. Its bytes do not grow with the number of agents, as ours do."""
        rival = LocalGossip(lr=self.lr)
        neighbours = 2 * len(network.graph.links) / network.agents
        stream = neighbours * rival.compressor.max_bytes(network.context) / rival.local_steps
        return {
            "outer_lr": str(self.outer_lr),
            "Bytes of local-gossip": f"{2 * stream:,.1f} with its defaults, and {stream:,.1f} without tracking",
        }
