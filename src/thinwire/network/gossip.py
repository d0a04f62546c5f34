"""Compressed gossip with error feedback (Koloskova, Stich and Jaggi, 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context, make_compressor
from thinwire.kernels import random
from thinwire.kernels.mixing import add_scaled
from thinwire.kernels.rows import Entries
from thinwire.network.channel import Channel
from thinwire.network.network import Network

FEW_NEIGHBOURS = 4


class CompressedGossip:
    """A public copy `Xh` that trails each agent's row, and the running sum `M Xh` over its neighbours, `M = W - I`.

        gossip.send(x)       Xh += Q(x - Xh)
        gossip.pull(x, γ)    x += γ M Xh

    `start` is the first public copy, which must be the same at every agent. `send` does not wait for the neighbours,
    so work placed between the two calls overlaps the exchange.
    """

    def __init__(self, network: Network, compressor: Compressor | str, start: Tensor) -> None:
        self._network = network
        self._channel = Channel(network, make_compressor(compressor).as_contraction(network.context))
        self.public = start.clone(memory_format=torch.contiguous_format)
        # A simulator has the neighbours' copies at hand, and reading a few of them is quicker than keeping a sum. In
        # float64 it keeps the sum all the same, so as to round as real processes do.
        is_sparse = 2 * len(network.graph.links) <= FEW_NEIGHBOURS * network.agents
        at_hand = network.team.size == 1 and is_sparse and start.dtype != torch.float64
        # Rounding error never leaves a running sum, and in float32 it makes long runs drift.
        self._sum = None if at_hand else torch.zeros_like(self.public, dtype=torch.float64)
        self._wait: Callable[[], object] = lambda: None
        self._sent = self._heard = Entries(self.public.new_zeros(()).expand_as(start))

    def send(self, x: Tensor, rate: float = 1.0) -> None:
        """`Xh += rate * Q(x - Xh)`, at every agent and in its neighbours' sums."""

        def add_to_sum(rows: Entries) -> None:
            self._heard = rows
            if self._sum is not None:
                self._network.mixer.accumulate(self._sum, rows.scaled(rate))

        self._wait()
        message = self._channel.compress(x, self.public)
        self._sent, self._wait = message.rows, self._network.to_neighbours(self._channel, message, add_to_sum)
        self._sent.scaled(rate).add_to(self.public)

    def pull(self, x: Tensor, step: float) -> None:
        """`x += step * M Xh`, in place."""
        self._wait()
        if self._sum is None:
            self._network.mixer.add_mixed(x, self.public, step)
        else:
            add_scaled(x, self._sum, step)

    @property
    def mixed(self) -> Tensor:
        """`M Xh`, in float64."""
        self._wait()
        return self._times_m(Entries(self.public)) if self._sum is None else self._sum

    @property
    def increment(self) -> Tensor:
        """This step's `Q(x - Xh)`."""
        return self._sent.dense(self.public.shape[1])

    @property
    def mixed_increment(self) -> Tensor:
        """`M` times this step's `Q(x - Xh)`, in float64."""
        self._wait()
        return self._times_m(self._heard)

    def state_dict(self) -> dict[str, object]:
        self._network.settle()
        total = self._times_m(Entries(self.public)) if self._sum is None else self._sum
        return {"public": self.public, "sum": total, "compressor": self._channel.state}

    def _times_m(self, rows: Entries) -> Tensor:
        total = torch.zeros_like(self.public, dtype=torch.float64)
        self._network.mixer.accumulate(total, rows)
        return total


def safe_consensus_step(network: Network, compressor: Compressor) -> float:
    """A consensus step in proportion to the share of a Gaussian vector's energy that the compressor passes on.

    The worst-case δ is far too cautious. This gives the DoCoM paper's tuned steps for top-5% and top-10% on a ring.
    """
    context = network.context
    contraction = compressor.as_contraction(context)
    errors = []
    for key in random.make_keys(0, 0, max(1, min(16, 10_000 // context.size)), 0, random.PROBE):
        probe = Context(context.shapes, context.dtype, keys=key[None])
        probe.state = contraction.initial_state(probe)
        x = torch.randn(context.size, generator=probe.generator(), dtype=context.dtype)
        errors.append(float((x - contraction.decode(contraction.encode(x, probe), probe)).norm() / x.norm()) ** 2)
    passed = max(1 - sum(errors) / len(errors), contraction.delta(context) or 0.0)
    return float(f"{min(1.0, 0.9 * passed / max(network.graph.spread, 0.9)):.2g}")
