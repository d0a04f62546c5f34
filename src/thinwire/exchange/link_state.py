"""What a stream keeps on links that can change, and what a round does to it.

**On such links, simulated or real, a round is applied here.** On a fixed graph that is done in `FixedStream.pull`.

Each link has a public copy for either end, and both ends hold both.

    send      copy_i += Q(x_i - copy_i), at both ends
    apply     x_i += γ w (copy_j - copy_i), and the round is over

What `apply` adds is a *flow*. Flows cancel in pairs, so the agents' mean is kept however links come and go. But an
agent that leaves takes its share of a tracker along. So each end of a tracker's link sums its flows in a *ledger*. If
the link closes, the ledger becomes a *debt*, which the agent pays back bit by bit.

Nothing here says when a round is sent or applied. That is up to a scheduler: `timetabled.py` for simulated links, and
`sites/streams.py` for real ones.
"""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.exchange.channel import Channel, Message
from thinwire.exchange.ends import LinkEnds
from thinwire.exchange.streams import StreamSpec
from thinwire.exchange.traffic import Traffic
from thinwire.kernels.links import add_flows, add_rows, differences
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import Entries

NEGLIGIBLE = 1e-30
"""A smaller debt counts as paid. One that went on shrinking would become subnormal, and slow."""


class Debt:
    """What each local agent owes a tracker for its links that have closed."""

    def __init__(self, traffic: Traffic, context: Context) -> None:
        self._shape = (len(traffic.placement.local), context.size)
        self._dtype = context.dtype
        self._device = traffic.device
        self.rows: Tensor | None = None
        """A row for each local agent. It is None until a link closes, as most runs never need it."""

    def rows_or_zeros(self) -> Tensor:
        if self.rows is None:
            return torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        return self.rows

    def add(self, places: np.ndarray, ledgers: Tensor) -> None:
        """Add each ledger to the debt of the agent at that place in the local block."""
        self.rows = self.rows_or_zeros().index_add_(0, to_device(places, self._device), ledgers)

    def forgive(self, places: np.ndarray) -> None:
        if self.rows is not None:
            self.rows[to_device(places, self._device)] = 0

    def repay(self, x: Tensor, share: Tensor | float) -> None:
        """Take this share of the debt out of the tracker `x`."""
        if self.rows is not None:
            paid = self.rows * share
            x -= paid
            self.rows.copy_(torch.nn.functional.hardshrink(self.rows - paid, NEGLIGIBLE))


class LinkState:
    """One stream's public copies, ledgers and compressor state, at some ends of links.

    Each method takes `chosen`, the numbers of the local ends that it is to act on, in rising order.

    Args:
        start: the first public copy, if both ends of every link know it. Without it the links begin as new ones.
        can_close: whether a link may ever close. If none can, a tracker needs no ledgers.
    """

    def __init__(
        self, traffic: Traffic, spec: StreamSpec, ends: LinkEnds, start: Tensor | None, can_close: bool
    ) -> None:
        self._spec = spec
        self._ends = ends
        self._device = traffic.device
        self.channel = Channel(traffic, spec.name, spec.compressor, spec.context, ends.places)
        zero = torch.zeros(spec.context.size, dtype=spec.context.dtype, device=traffic.device)
        self._copies = (zero if start is None else start[0]).repeat(ends.with_remote, 1)
        self.ledgers = zero.repeat(ends.count, 1) if spec.is_tracker and can_close else None
        self.needs_opening = np.full(ends.count, start is None and self._new_links_need_opening)
        """Set at each end whose copies still wait for their first value."""

    def open(self, chosen: np.ndarray, rows: Tensor) -> None:
        """Start both copies of each link at its row."""
        self._set_copies(chosen, rows)
        self.needs_opening[chosen] = False

    def begin_round(self, chosen: np.ndarray) -> None:
        """Clear the copies of a stream whose rows travel whole, so that its messages replace them."""
        if self._spec.is_whole:
            self._set_copies(chosen, 0)

    def compress(self, x: Tensor, chosen: np.ndarray, purpose: int | None = None) -> Message:
        """Return `Q(x_i - copy_i)`, with a row for each chosen end."""
        gaps = differences(x, self._ends.places[chosen], self._copies, chosen)
        return self.channel.compress(gaps, senders=chosen, purpose=purpose)

    def add_to_copies(self, ends: np.ndarray, rows: Entries) -> None:
        """Add a message's rows to the copies of these ends: local ones if we sent it, and far ones if we heard it."""
        add_rows(self._copies, ends, rows)

    def apply(self, x: Tensor, chosen: np.ndarray, factors: np.ndarray) -> None:
        """Add each chosen link's flow to its agent's row of `x`, and to its ledger. `factors` are their `γ w`."""
        ends = self._ends
        add_flows(x, self.ledgers, self._copies, ends.places[chosen], chosen, ends.far[chosen], factors)

    def close(self, chosen: np.ndarray, debt: Debt) -> None:
        """Turn the links' ledgers into debt. If such a link opens again, it is a new one."""
        self._set_copies(chosen, 0)
        self.needs_opening[chosen] = self._new_links_need_opening
        self.channel.restart(chosen)
        if self.ledgers is not None:
            rows = to_device(chosen, self._device)
            debt.add(self._ends.places[chosen], self.ledgers[rows])
            self.ledgers[rows] = 0

    def state_dict(self) -> dict[str, Tensor]:
        """Return tensors with a row for each local end."""
        saved = {"copy": self._copies[: self._ends.count], "far copy": self._copies[self._far_rows]}
        saved |= {f"compressor.{name}": rows for name, rows in self.channel.state.items()}
        if self.ledgers is not None:
            saved["ledger"] = self.ledgers
        return saved

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, rows in self.state_dict().items():
            rows.copy_(saved[name])
        self._copies[self._far_rows] = saved["far copy"].to(self._device)

    @property
    def _new_links_need_opening(self) -> bool:
        """A tracker's copies start at zero, and whole rows need none. Zero would be too far from a point."""
        return not (self._spec.is_tracker or self._spec.is_whole)

    @property
    def _far_rows(self) -> Tensor | slice:
        """Where the far ends' copies are. For a single link this is a slice, which copies nothing."""
        if self._ends.count == 1:
            return slice(1, 2)
        return to_device(self._ends.far, self._device)

    def _set_copies(self, chosen: np.ndarray, rows: Tensor | float) -> None:
        self._copies[to_device(chosen, self._device)] = rows
        self._copies[to_device(self._ends.far[chosen], self._device)] = rows
