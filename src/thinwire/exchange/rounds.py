"""One stream on links that change. Each link has a public copy for either end, and works in rounds.

    send(x)       on a link that is on and has no round under way:  copy += Q(x - copy) at both ends
    pull(x, γ)    on a link whose round is due:  x_i += γ w (copy_j - copy_i), and the round is over

Flows cancel in pairs, so the agents' mean is kept however links come and go. But an agent that leaves takes its share
of a tracker along. So each end of a tracker's link sums its flows in a ledger, and pays that back if the link closes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import Ends, hand_over
from thinwire.exchange.wire import Exchange, Wire
from thinwire.graphs.timetable import Moment, Timetable
from thinwire.kernels.links import add_flows, add_rows, differences
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import stacked

NEVER = 2**62
NEGLIGIBLE = 1e-30  # a debt that went on shrinking would become subnormal, and slow


def repay(x: Tensor, debt: Tensor, share: Tensor | float) -> None:
    paid = debt * share
    x -= paid
    debt.copy_(torch.nn.functional.hardshrink(debt - paid, NEGLIGIBLE))


class Rounds:
    """With no `start`, rows travel whole and replace the copies."""

    def __init__(
        self, wire: Wire, timetable: Timetable, ends: Ends, channel: Channel, start: Tensor | None, tracker: bool
    ) -> None:
        self._wire, self._timetable, self._ends, self._channel = wire, timetable, ends, channel
        self._is_whole, self._is_tracker = start is None, tracker
        self._wait: Callable[[], object] = lambda: None
        zero = torch.zeros(channel.context.size, dtype=channel.context.dtype, device=wire.device)
        self._copies = (zero if start is None else start[0]).repeat(ends.with_remote, 1)
        self._due, self._weights = np.full(ends.count, NEVER), np.zeros(ends.count)
        self._is_new = np.zeros(ends.count, bool)
        """Set where a link has reopened, and its copies wait for their first value."""
        keeps_ledger = tracker and timetable.can_close
        self._ledger = zero.repeat(ends.count, 1) if keeps_ledger else None
        self._debt = zero.repeat(len(wire.placement.local), 1) if keeps_ledger else None
        self._may_owe = False

    def send(self, x: Tensor, moment: Moment, rate: float = 1.0) -> None:
        self._wait()
        wire, channel, links = self._wire, self._channel, self._ends.links
        ends = np.flatnonzero((moment.weights[links] > 0) & (self._due == NEVER))
        self._due[ends] = wire.step + self._timetable.delays[links[ends]]
        self._weights[ends] = moment.weights[links[ends]]
        if self._is_new[ends].any():
            self._open(ends[self._is_new[ends]], x)
        (routes, far), places = self._ends.routes(ends), self._ends.places[ends]
        if self._is_whole:
            self._copies[self._on_device(np.concatenate([ends, far]))] = 0
        message = channel.compress(differences(x, places, self._copies, ends), senders=ends)
        wire.bytes_sent += channel.cost(message)
        arrive = channel.carry(message, routes)
        add_rows(self._copies, ends, message.rows.scaled(rate))

        def hear() -> None:
            if heard := arrive():
                add_rows(self._copies, far, stacked(heard).scaled(rate))

        self._wait = Exchange(wire, hear)

    def pull(self, x: Tensor, moment: Moment, step: float) -> None:
        self._wait()
        ends = self._due_ends(moment)
        places, far = self._ends.places[ends], self._ends.far[ends]
        add_flows(x, self._ledger, self._copies, places, ends, far, step * self._weights[ends])
        self._due[ends] = NEVER
        if self._debt is not None and self._may_owe:
            shares = moment.active[self._wire.placement.local, None] / self._timetable.conditions.forget
            repay(x, self._debt, self._on_device(shares).to(self._debt.dtype))

    def is_due(self, moment: Moment) -> bool:
        """Whether `pull` has anything to add. It waits for no message."""
        return len(self._due_ends(moment)) > 0 or (self._debt is not None and self._may_owe)

    def close(self, links: np.ndarray) -> None:
        """A round under way is dropped. If a link opens again, it is a new one."""
        ends = np.flatnonzero(links[self._ends.links])
        own = self._on_device(ends)
        self._due[ends], self._is_new[ends] = NEVER, not (self._is_tracker or self._is_whole)
        self._copies[own] = self._copies[self._on_device(self._ends.far[ends])] = 0
        self._channel.restart(ends)
        if self._ledger is not None and self._debt is not None:
            self._debt.index_add_(0, self._on_device(self._ends.places[ends]), self._ledger[own])
            self._ledger[own], self._may_owe = 0, True

    def forgive(self, places: np.ndarray) -> None:
        """An agent that joins has no debt."""
        if self._debt is not None:
            self._debt[self._on_device(places)] = 0

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Tensors with a row for each local end, and those with one for each local agent."""
        by_end = {"copy": self._copies[: self._ends.count], "far copy": self._copies[self._on_device(self._ends.far)]}
        arrays = {"due": self._due, "weight": self._weights, "is new": self._is_new}
        by_end |= {name: torch.from_numpy(values) for name, values in arrays.items()}
        by_end |= {f"compressor.{name}": rows for name, rows in self._channel.state.items()}
        if self._ledger is None or self._debt is None:
            return by_end, {}
        return by_end | {"ledger": self._ledger}, {"debt": self._debt}

    def load_state_dict(self, by_end: dict[str, Tensor], by_agent: dict[str, Tensor]) -> None:
        for ours, saved in zip(self.state_dict(), (by_end, by_agent), strict=True):
            for name, rows in ours.items():
                rows.copy_(saved[name])
        self._copies[self._on_device(self._ends.far)] = by_end["far copy"].to(self._copies.device)
        self._may_owe = True

    def _due_ends(self, moment: Moment) -> np.ndarray:
        return np.flatnonzero((self._due <= self._wire.step) & moment.live[self._ends.links])

    def _open(self, ends: np.ndarray, x: Tensor) -> None:
        """Both copies start at the row of the lower-numbered agent."""
        pairs = np.column_stack([self._ends.agents[ends], self._ends.neighbours[ends]])
        is_low, channel = pairs[:, 0] < pairs[:, 1], self._channel
        all_pairs, pair_of = np.unique(np.sort(pairs, 1), axis=0, return_inverse=True)
        rows = x[self._on_device(self._ends.places[ends])]
        handed = hand_over(self._wire, f"{channel.name}/opening", channel.round, x, all_pairs)
        place_in_handed = np.cumsum(self._wire.placement.holds(all_pairs[:, 1])) - 1
        rows[self._on_device(~is_low)] = handed[self._on_device(place_in_handed[pair_of[~is_low]])]
        self._copies[self._on_device(ends)] = self._copies[self._on_device(self._ends.far[ends])] = rows
        self._is_new[ends] = False

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._wire.device)
