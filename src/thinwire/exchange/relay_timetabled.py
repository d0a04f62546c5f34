"""Relays messages over simulated links that fail, lag and close.

In each step a message spreads to all agents that the links that are on connect with one who holds it. An agent applies
it once it is awake and the slowest link's delay has passed. Who holds what follows from the timetable, so every process
works it out for all agents, and nothing travels to say so.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import hand_over
from thinwire.exchange.relay_stream import KEPT_ROUNDS, RelayStream
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.graphs.timetable import Timetable
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import Entries


@dataclass
class Round:
    """The messages of one `send`. Both masks have a row for each agent, and a column for each sender."""

    step: int
    rows: Exchange[Entries]
    held: np.ndarray
    applied: np.ndarray


class TimetableRelay(RelayStream):
    """Keeps each round until all agents have applied it, or it is too old to pass on."""

    def __init__(self, traffic: Traffic, channel: Channel, start: Tensor, hops: int, timetable: Timetable) -> None:
        super().__init__(traffic, channel, start, hops)
        agents = traffic.placement.agents
        self._timetable = timetable
        self._lag = int(timetable.delays.max(initial=0))
        self._kept_steps = self._lag + 2 * agents  # links that take turns may move a message only every other step
        self._rounds: list[Round] = []
        self._own: list[Entries] = []
        """With a lag, the local agents' messages of this step. They are applied without waiting for the others'."""
        self._history_ids = np.zeros(agents, np.int64)
        """Two agents have the same id if they have applied the same messages of the rounds that were dropped."""
        self._applied_counts = np.zeros(agents, np.int64)
        """How many messages of the dropped rounds each agent has applied."""

    def send(self, change: Tensor, rate: float) -> Entries:
        traffic = self._traffic
        plan = self._timetable.at(traffic.step)
        crossings = plan.active[traffic.placement.local] * (plan.present.sum() - 1)
        ours, rows = self._send_to_all(change, rate, crossings)
        held = np.diag(plan.active)
        applied = held.copy() if self._lag else np.zeros_like(held)
        if self._lag:
            self._own.append(ours.scaled(rate))
        self._rounds.append(Round(traffic.step, rows, held, applied))
        return ours

    def pull(self, x: Tensor) -> None:
        while self._own:
            ours = self._own.pop(0)
            ours.add_to(self.point)  # `Stepper` puts back the rows of those who sleep
            ours.add_to(x)
        if not self._rounds and not self._history_ids.any():
            return
        step = self._traffic.step
        plan = self._timetable.at(step)
        for group in self._timetable.groups_at(step):
            self._reunite(group, x)
            for each in self._rounds:
                each.held[group] = each.held[group].any(0)
        for each in self._rounds:
            if each.step + self._lag <= step:
                self._apply(each, each.held & ~each.applied & plan.active[:, None], x)
        self._drop_rounds(plan.present)

    def join(self, pairs: np.ndarray) -> None:
        """Give the second agent of each pair the first one's record, as it has taken that one's point."""
        givers, takers = pairs.T
        self._history_ids[takers] = self._history_ids[givers]
        self._applied_counts[takers] = self._applied_counts[givers]
        for each in self._rounds:
            each.held[takers] = each.held[givers]
            each.applied[takers] = each.applied[givers]

    def _apply(self, round: Round, is_new: np.ndarray, x: Tensor) -> None:
        """Add the messages of this mask. Agents that lack the same ones share one sum."""
        rows = round.rows()
        round.applied |= is_new
        masks, mask_of_agent = np.unique(is_new[self._traffic.placement.local], axis=0, return_inverse=True)
        for number, senders in enumerate(masks):
            if senders.any():
                total = rows.take(to_device(np.flatnonzero(senders), x.device)).sum(x.shape[1])
                places = to_device(np.flatnonzero(mask_of_agent == number), x.device)
                totals = total.expand(len(places), -1)
                self.point.index_add_(0, places, totals)
                x.index_add_(0, places, totals.to(x.dtype))

    def _drop_rounds(self, present: np.ndarray) -> None:
        """Forget the oldest rounds, as far as they are done or too old."""
        while self._rounds:
            oldest = self._rounds[0]
            age = self._traffic.step - oldest.step
            is_done = age >= self._lag and (oldest.applied[present] == oldest.held[present].any(0)).all()
            is_too_old = age > self._kept_steps and len(self._rounds) > KEPT_ROUNDS
            if not (is_done or is_too_old):
                break
            del self._rounds[0]
            self._applied_counts += oldest.applied.sum(1)
            if not is_done:  # agents keep a common id only if they had one, and applied the same in this round
                histories = np.column_stack([self._history_ids, oldest.applied])
                _, self._history_ids = np.unique(histories, axis=0, return_inverse=True)
        if (self._history_ids[present] == self._history_ids[present][0]).all():
            self._history_ids[:] = 0

    def _reunite(self, group: np.ndarray, x: Tensor) -> None:
        """Give the point with the most messages in it to the agents of a group whose past is another."""
        best = group[self._applied_counts[group].argmax()]
        takers = group[self._history_ids[group] != self._history_ids[best]]
        if not len(takers):
            return
        traffic = self._traffic
        pairs = np.column_stack([np.full_like(takers, best), takers])
        points = hand_over(traffic, f"{self.channel.name}/reunion-{best}", traffic.step, self.point, pairs)
        places = to_device(takers[traffic.placement.holds(takers)] - traffic.placement.local.start, x.device)
        x[places] += points - self.point[places]
        self.point[places] = points
        self.join(pairs)

    # Saving. All of it is the same in every process, which a checkpoint knows from its being flat.

    def state_dict(self) -> dict[str, Any]:
        saved = {
            "steps": torch.tensor([each.step for each in self._rounds], dtype=torch.int64),
            "pasts": torch.tensor(self._history_ids),
            "counts": torch.tensor(self._applied_counts),
        }
        for number, each in enumerate(self._rounds):
            values, positions = each.rows.peek()
            saved[f"{number}.values"] = values.flatten()
            if positions is not None:
                saved[f"{number}.positions"] = positions.flatten()
            saved[f"{number}.held"] = torch.tensor(each.held).flatten()
            saved[f"{number}.applied"] = torch.tensor(each.applied).flatten()
        return saved

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self._history_ids = saved["pasts"].cpu().numpy().copy()
        self._applied_counts = saved["counts"].cpu().numpy().copy()
        self._rounds = [self._loaded_round(step, f"{k}.", saved) for k, step in enumerate(saved["steps"].tolist())]

    def _loaded_round(self, step: int, prefix: str, saved: dict[str, Tensor]) -> Round:
        agents = len(self._history_ids)
        by_agent = {
            name.removeprefix(prefix): flat.view(agents, -1) for name, flat in saved.items() if name.startswith(prefix)
        }
        rows = Entries(by_agent["values"], by_agent.get("positions")).to(self._traffic.device)
        held = by_agent["held"].cpu().numpy().copy()
        applied = by_agent["applied"].cpu().numpy().copy()
        return Round(step, Exchange(self._traffic, lambda: rows, hops=0), held, applied)
