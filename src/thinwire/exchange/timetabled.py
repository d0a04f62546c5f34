"""Schedules rounds on simulated links, by a timetable that every process knows.

A link sends a round when it is on and has none under way. It applies that round after its delay, as soon as both
ends are awake. Nothing travels to say so. `link_state.py` has what a round does.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.exchange.changing import BY_AGENT, BY_END, OWNERS, ChangingLinks, LinkStream
from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import LinkEnds, hand_over
from thinwire.exchange.link_state import Debt, LinkState
from thinwire.exchange.relay_timetabled import TimetableRelay
from thinwire.exchange.streams import NeedsFixedLinksError, StreamSpec
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.graphs.timetable import StepPlan, Timetable
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import stacked

NEVER = 2**62
"""When the round is due on a link that has none under way."""


class TimetableLinks(ChangingLinks["TimetableStream"]):
    """The local agents' links under a timetable. `links` has a row with two agents for each."""

    step_plan: StepPlan

    def __init__(self, traffic: Traffic, timetable: Timetable, links: np.ndarray) -> None:
        super().__init__(traffic, timetable.can_close)
        self.timetable = timetable
        self.ends = LinkEnds(links, traffic.placement)
        self.step_plan = timetable.at(0)
        self._relays: list[TimetableRelay] = []

    def relay(self, channel: Channel, start: Tensor, hops: int) -> TimetableRelay:
        self._relays.append(TimetableRelay(self._traffic, channel, start, hops, self.timetable))
        return self._relays[-1]

    def begin(self, step: int) -> None:
        """Look this step up, and tell every stream of the links that close and the agents that join."""
        self.step_plan = self.timetable.at(step)
        events = self.step_plan.began
        if not events:
            return
        self._traffic.settle()
        placement = self._traffic.placement
        joiners = events.joins[:, 1]
        places_of_joiners = joiners[placement.holds(joiners)] - placement.local.start
        for stream in self._streams.values():
            stream.close(events.closed)
            stream.debt.forgive(places_of_joiners)
        for relay in self._relays:
            relay.join(events.joins)

    def refuse_method(self, reason: str) -> NoReturn:
        keys = " or ".join(self.timetable.conditions.changes)
        raise NeedsFixedLinksError(
            f"it cannot run with {keys}, as {reason}. Remove that, or use a method such as docom"
        )

    def extra_rows(self, is_sparse: bool) -> int:
        copies = 2 * self.ends.with_remote
        ledgers = self.ends.count if self._can_close else 0
        messages = (2 if is_sparse else 4) * self.ends.count
        return copies + ledgers + messages

    def state_dict(self) -> dict[str, Any]:
        saved = self._saved | {OWNERS: torch.from_numpy(self.ends.agents)}
        for name, stream in self._streams.items():
            saved |= {f"{BY_END}{name}.{key}": rows for key, rows in stream.save_ends().items()}
            if stream.has_ledgers:
                saved[f"{BY_AGENT}{name}.debt"] = stream.debt.rows_or_zeros()
        for relay in self._relays:
            saved |= {f"{relay.channel.name}.{key}": values for key, values in relay.state_dict().items()}
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = {name: rows for name, rows in saved.items() if name.startswith((BY_END, BY_AGENT))}
        del self._saved[OWNERS]
        self.step_plan = self.timetable.at(saved["step"])
        for name in self._streams:
            self._load(name)
        self._make_saved_mixes()
        for relay in self._relays:
            prefix = f"{relay.channel.name}."
            relay.load_state_dict({key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)})

    def _make(self, spec: StreamSpec, start: Tensor | None) -> "TimetableStream":
        return TimetableStream(self, self._traffic, spec, start)

    def _load(self, name: str) -> None:
        stream = self._streams[name]
        if ends := self._take_saved(f"{BY_END}{name}."):
            stream.load_ends(ends)
        debt = self._saved.pop(f"{BY_AGENT}{name}.debt", None)
        if debt is not None and stream.has_ledgers:
            stream.debt.rows = debt.to(self._traffic.device, copy=True)

    def _make_saved_mixes(self) -> None:
        """Make the streams of `mix` now. Its first call would do that, but an event may come before."""
        for key, rows in list(self._saved.items()):
            name = key.removeprefix(BY_END).removesuffix(".copy")
            if key.endswith(".copy") and name.startswith(("mix-", "tracker-")):
                context = Context(((rows.shape[1],),), rows.dtype)
                self._add_whole(name, context, is_tracker=name.startswith("tracker-"))


class TimetableStream(LinkStream):
    """One stream on all local ends at once. For each end it knows when its round is due, and with what weight."""

    def __init__(self, links: TimetableLinks, traffic: Traffic, spec: StreamSpec, start: Tensor | None) -> None:
        self._links = links
        self._traffic = traffic
        self._ends = links.ends
        self._state = LinkState(traffic, spec, links.ends, start, links.timetable.can_close)
        self.debt = Debt(traffic, spec.context)
        self._due = np.full(links.ends.count, NEVER)
        self._weights = np.zeros(links.ends.count)
        self._wait_for_neighbours: Callable[[], object] = lambda: None

    @property
    def has_ledgers(self) -> bool:
        return self._state.ledgers is not None

    @property
    def is_due(self) -> bool:
        return len(self._due_ends()) > 0 or self.debt.rows is not None

    def send(self, x: Tensor, rate: float) -> None:
        self._wait_for_neighbours()
        state = self._state
        chosen = self._schedule_rounds()
        if state.needs_opening[chosen].any():
            self._open(chosen[state.needs_opening[chosen]], x)
        state.begin_round(chosen)
        message = state.compress(x, chosen)
        self._traffic.bytes_sent += state.channel.cost(message)
        routes, remote_ends = self._ends.routes(chosen)
        arrive = state.channel.carry(message, routes)
        state.add_to_copies(chosen, message.rows.scaled(rate))

        def hear() -> None:
            if heard := arrive():
                state.add_to_copies(remote_ends, stacked(heard).scaled(rate))

        self._wait_for_neighbours = Exchange(self._traffic, hear)

    def pull(self, x: Tensor, step: float) -> None:
        self._wait_for_neighbours()
        chosen = self._due_ends()
        self._state.apply(x, chosen, step * self._weights[chosen])
        self._due[chosen] = NEVER
        if self.debt.rows is not None:
            is_active = self._links.step_plan.active[self._traffic.placement.local, None]
            shares = is_active / self._links.timetable.conditions.forget
            self.debt.repay(x, self._on_device(shares).to(self.debt.rows.dtype))

    def close(self, is_closed: np.ndarray) -> None:
        """Close the graph's links that are flagged. A round that is under way on one is dropped."""
        chosen = np.flatnonzero(is_closed[self._ends.links])
        self._due[chosen] = NEVER
        self._state.close(chosen, self.debt)

    def save_ends(self) -> dict[str, Tensor]:
        """Return tensors with a row for each local end."""
        return self._state.state_dict() | self._schedule()

    def load_ends(self, saved: dict[str, Tensor]) -> None:
        self._state.load_state_dict(saved)
        for name, values in self._schedule().items():
            values.copy_(saved[name])

    def _schedule(self) -> dict[str, Tensor]:
        """Return the arrays that say where each end stands, as tensors that share their memory."""
        arrays = {"due": self._due, "weight": self._weights, "is new": self._state.needs_opening}
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    def _schedule_rounds(self) -> np.ndarray:
        """Book a round at each end whose link is on and has none under way, and return those ends."""
        links = self._ends.links
        weights = self._links.step_plan.weights[links]
        chosen = np.flatnonzero((weights > 0) & (self._due == NEVER))
        self._due[chosen] = self._traffic.step + self._links.timetable.delays[links[chosen]]
        self._weights[chosen] = weights[chosen]
        return chosen

    def _due_ends(self) -> np.ndarray:
        is_live = self._links.step_plan.live[self._ends.links]
        return np.flatnonzero((self._due <= self._traffic.step) & is_live)

    def _open(self, chosen: np.ndarray, x: Tensor) -> None:
        """Start both copies of each new link at the row of its lower-numbered agent, who sends that whole."""
        ends = self._ends
        channel = self._state.channel
        agent_pairs = np.column_stack([ends.agents[chosen], ends.neighbours[chosen]])
        is_high = agent_pairs[:, 0] > agent_pairs[:, 1]
        links, link_of_end = np.unique(np.sort(agent_pairs, 1), axis=0, return_inverse=True)
        handed = hand_over(self._traffic, f"{channel.name}/opening", channel.round, x, links)
        # `handed` has a row only for the links whose higher agent is local.
        row_of_link = np.cumsum(self._traffic.placement.holds(links[:, 1])) - 1
        rows = x[self._on_device(ends.places[chosen])]
        rows[self._on_device(is_high)] = handed[self._on_device(row_of_link[link_of_end[is_high]])]
        self._state.open(chosen, rows)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._traffic.device)
