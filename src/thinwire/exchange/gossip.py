"""Compressed gossip with error feedback (Koloskova, Stich and Jaggi, 2019)."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.network import Network


class CompressedGossip:
    """A public copy `Xh` that trails each agent's row, and gossip on it. `M = W - I`.

        gossip.send(x)       Xh += Q(x - Xh)
        gossip.pull(x, γ)    x += γ M Xh

    `start` is the first public copy, which must be the same at every agent. `send` does not wait for the neighbours,
    so work placed between the two calls overlaps the exchange. Q is the compressor as a contraction, or else in its
    `unbiased` form. `tracker` says whether the rows' sum over the agents must survive a link that closes.

    The properties are for a fixed graph. `public` is `Xh` itself, and the others give new tensors.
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
        compressor, context = make_compressor(compressor), network.context_of(start)
        form = compressor.as_unbiased if unbiased else compressor.as_contraction
        self._stream = network.links.stream(form(context), context, start, tracker)
        self._shape, self._dtype, self._device = start.shape, start.dtype, start.device
        self._network = network
        self._tracker = tracker

    def send(self, x: Tensor, rate: float = 1.0) -> None:
        """`Xh += rate * Q(x - Xh)`, at every agent and at its neighbours."""
        self._require_shape(x)
        self._network.measure(x, self._tracker)
        self._stream.send(x.to(self._dtype), rate)

    def pull(self, x: Tensor, step: float) -> None:
        """`x += step * M Xh`, in place."""
        self._require_shape(x)
        if gauge := self._network.gauge_of_point(x, self._tracker):
            with gauge.gossiping([x]):
                self._stream.pull(x, step)
        else:
            self._stream.pull(x, step)
        increment_version(x)  # PyTorch does not see what a compiled loop writes

    def due_flow(self, step: float) -> Tensor | None:
        """In place of `pull`, for a method that does not send at every step: what that would add, as a new tensor.

        Call it at every step. It gives each round once, in the step in which it is due, and else None at no cost.
        """
        if not self._stream.is_due:
            return None
        self._stream.pull(flow := torch.zeros(self._shape, dtype=self._dtype, device=self._device), step)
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
