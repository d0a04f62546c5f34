"""Compressed gossip with error feedback (Koloskova, Stich and Jaggi, 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel, dense_copy
from thinwire.exchange.network import Network
from thinwire.kernels.mixing import add_scaled
from thinwire.kernels.rows import Entries

FEW_NEIGHBOURS = 4


class CompressedGossip:
    """A public copy `Xh` that trails each agent's row, and the running sum `M Xh` over its neighbours, `M = W - I`.

        gossip.send(x)       Xh += Q(x - Xh)
        gossip.pull(x, γ)    x += γ M Xh

    `start` is the first public copy, which must be the same at every agent. `send` does not wait for the neighbours,
    so work placed between the two calls overlaps the exchange. Q is the compressor as a contraction, or else in its
    `unbiased` form. `public` is `Xh` itself, and the other properties give new tensors.
    """

    def __init__(
        self, network: Network, compressor: Compressor | str, start: Tensor, *, unbiased: bool = False
    ) -> None:
        compressor, context = make_compressor(compressor), network.context_of(start)
        form = compressor.as_unbiased if unbiased else compressor.as_contraction
        self._network, self._channel = network, Channel(network, form(context), context)
        self.public = start.clone(memory_format=torch.contiguous_format)
        # A simulator has the neighbours' copies at hand, and reading a few of them is quicker than keeping a sum. In
        # float64 it keeps the sum all the same, so as to round as real processes do.
        is_sparse = 2 * len(network.graph.links) <= FEW_NEIGHBOURS * network.agents
        at_hand = network.team.size == 1 and is_sparse and start.dtype != torch.float64
        # Rounding error never leaves a running sum, and in float32 it makes long runs drift.
        self._sum = None if at_hand else torch.zeros_like(self.public, dtype=torch.float64)
        self._wait: Callable[[], object] = lambda: None
        self._sent = Entries(self.public.new_zeros(()).expand_as(start))
        self._heard: Entries | None = None

    def send(self, x: Tensor, rate: float = 1.0) -> None:
        """`Xh += rate * Q(x - Xh)`, at every agent and in its neighbours' sums."""

        def add_to_sum(rows: Entries) -> None:
            self._heard = rows
            if self._sum is not None:
                self._network.mixer.accumulate(self._sum, rows.scaled(rate))

        self._require_shape(x)
        self._wait()
        message = self._channel.compress(x.to(self.public.dtype), self.public)
        self._sent, self._wait = message.rows, self._network.to_neighbours(self._channel, message, add_to_sum)
        self._sent.scaled(rate).add_to(self.public)

    def pull(self, x: Tensor, step: float) -> None:
        """`x += step * M Xh`, in place."""
        self._require_shape(x)
        self._wait()
        if self._sum is None:
            self._network.mixer.add_mixed(x, self.public, step)
        else:
            add_scaled(x, self._sum, step)

    @property
    def mixed(self) -> Tensor:
        """`M Xh`, in float64."""
        self._wait()
        return self._times_m(Entries(self.public)) if self._sum is None else self._sum.clone()

    @property
    def increment(self) -> Tensor:
        """This step's `Q(x - Xh)`."""
        return dense_copy(self._sent, self.public.shape[1])

    @property
    def mixed_increment(self) -> Tensor:
        """`M` times this step's `Q(x - Xh)`, in float64."""
        self._wait()
        return self._times_m(self._heard)

    def state_dict(self) -> dict[str, object]:
        self._network.settle()
        total = self._times_m(Entries(self.public)) if self._sum is None else self._sum
        return {"public": self.public, "sum": total, "compressor": self._channel.state}

    def _require_shape(self, x: Tensor) -> None:
        if x.shape != self.public.shape:
            raise InputError(
                f"this CompressedGossip started from the shape {list(self.public.shape)}, and cannot take "
                f"{list(x.shape)}. Make one for each tensor"
            )

    def _times_m(self, rows: Entries | None) -> Tensor:
        total = torch.zeros_like(self.public, dtype=torch.float64)
        if rows is not None:
            self._network.mixer.accumulate(total, rows)
        return total
