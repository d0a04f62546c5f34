"""Compressed gossip with error feedback (Koloskova, Stich and Jaggi, 2019)."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.network import Network


class CompressedGossip:
    """Lets agents approach their neighbours while sending only compressed corrections.

    Each agent has a public copy `Xh` of its row, which its neighbours hold too. It sends what that copy still lacks, so
    whatever the compressor `Q` drops is sent in a later round. With the graph's weights `W` and `M = W - I`:

        gossip.send(x)       Xh += Q(x - Xh)
        gossip.pull(x, γ)    x += γ M Xh

    `send` does not wait for the neighbours, so work placed between the two calls overlaps the exchange. The properties
    need a fixed graph. `public` is `Xh` itself, and the others give new tensors.

    Args:
        compressor: `Q`, which is scaled to be a contraction.
        start: the first `Xh`, which must be the same at every agent.
        unbiased: scale `Q` to be unbiased instead.
        tracker: whether the rows' sum over the agents must survive a link that closes.

    Example:
        >>> class Choco(thinwire.Method):
        ...     name = "choco"
        ...
        ...     def init(self, x, objective, network):
        ...         return thinwire.State(x=x, gossip=thinwire.CompressedGossip(network, "top-k:1", x, tracker=False))
        ...
        ...     def step(self, state, t, objective, network):
        ...         state.x -= 0.1 * objective.gradient(state.x, t)
        ...         state.gossip.send(state.x)
        ...         state.gossip.pull(state.x, 0.5)
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0])
        >>> round(thinwire.run(problem, Choco(), "ring", steps=100).points.mean().item(), 3)
        3.0
    """

    def __init__(
        self,
        network: Network,
        compressor: Compressor | str,
        start: Tensor,
        *,
        unbiased: bool = False,
        tracker: bool | None = None,
    ) -> None:
        compressor = make_compressor(compressor)
        context = network.context_of(start)
        scaled = compressor.as_unbiased(context) if unbiased else compressor.as_contraction(context)
        self._stream = network.links.stream(scaled, context, start, tracker)
        self._shape = start.shape
        self._dtype = start.dtype
        self._device = start.device
        self._network = network
        self._tracker = tracker

    def send(self, x: Tensor, rate: float = 1.0) -> None:
        """Start a round: `Xh += rate * Q(x - Xh)`, at every agent and at its neighbours."""
        self._require_shape(x)
        self._network.measure(x, self._tracker)
        self._stream.send(x.to(self._dtype), rate)

    def pull(self, x: Tensor, step: float) -> None:
        """Wait for the round, and move towards the neighbours: `x += step * M Xh`, in place."""
        self._require_shape(x)
        if gauge := self._network.gauge_of_point(x, self._tracker):
            with gauge.gossiping([x]):
                self._stream.pull(x, step)
        else:
            self._stream.pull(x, step)
        increment_version(x)  # PyTorch does not see what a compiled loop writes

    def due_flow(self, step: float) -> Tensor | None:
        """Return what `pull` would add, as a new tensor. This is for a method that does not send at every step.

        Call it at every step, in place of `pull`. It gives each round once, when that is due, and else None at no cost.
        """
        if not self._stream.is_due:
            return None
        flow = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        self._stream.pull(flow, step)
        if gauge := self._network.gauge_of_point(flow, self._tracker):
            gauge.note_flow([flow])
        return flow

    @property
    def public(self) -> Tensor:
        return self._stream.public

    @public.setter
    def public(self, value: Tensor) -> None:
        self._stream.public.copy_(value)

    @property
    def mixed(self) -> Tensor:
        """`M Xh`, in float64."""
        return self._stream.mixed()

    @property
    def increment(self) -> Tensor:
        """This step's `Q(x - Xh)`."""
        return self._stream.increment()

    @property
    def mixed_increment(self) -> Tensor:
        """`M` times this step's `Q(x - Xh)`, in float64."""
        return self._stream.mixed_increment()

    def state_dict(self) -> dict[str, object]:
        return self._stream.state_dict()

    def _require_shape(self, x: Tensor) -> None:
        if x.shape != self._shape:
            raise InputError(
                f"this CompressedGossip started from the shape {list(self._shape)}, and cannot take {list(x.shape)}. "
                "Make one for each tensor"
            )
