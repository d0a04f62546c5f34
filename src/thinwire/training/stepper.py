"""One method's steps, and the state between them. `run` and `Optimizer` both drive this."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import RUNAWAY
from thinwire.exchange.wire import NO_FAULT
from thinwire.graphs.timetable import Moment
from thinwire.methods.base import Method
from thinwire.objectives.objective import Objective
from thinwire.training import state
from thinwire.training.state import Flat

CHECK_EVERY = 50


class Stepper:
    """Call it alike on every process, and without autograd. `method` must be prepared."""

    def __init__(self, method: Method, objective: Objective, network: Network, x: Tensor) -> None:
        self.method, self.objective, self.network, self.step = method, objective, network, 0
        self._start_gauge(x)
        self.state = method.init(x, objective, network)
        if self.state is None or not isinstance(state.fields(self.state).get("x"), Tensor):
            raise InputError(f"{method.name}.init must return a thinwire.State that holds the point as x")
        self._measure_first_gradients()

    @property
    def x(self) -> Tensor:
        return state.fields(self.state)["x"]

    def advance(self) -> None:
        """One step. Its last messages may still be under way."""
        self.network.begin(self.step + 1)
        if moment := self.network.moment:
            self._step_with_some(moment)
        else:
            self._step()

    def check(self, wishes: Sequence[int] = ()) -> tuple[str | None, list[int]]:
        """The one exchange in which all processes learn of a divergence, and of the largest of their `wishes`."""
        self.objective.warn_of_lost_edits()
        x, network, faults = self.x, self.network, self.network.wire.faults
        runaway = ~(torch.maximum(x.amax(-1), -x.amin(-1)) < RUNAWAY)
        step, place = torch.where(runaway, faults.clamp(max=self.step), faults).min(0)
        first = int(step) * network.agents + network.local[int(place)] if step < NO_FAULT else NO_FAULT
        negated, *granted = network.team.reduce(torch.tensor([-first, *wishes]), "max").tolist()
        step, agent = divmod(-negated, network.agents)
        return f"agent {agent} diverged at step {step}" if -negated < NO_FAULT else None, granted

    def state_dict(self) -> Flat:
        """Each part's own. `state.scope` says whether an entry is an agent's, a link's or shared."""
        saved = {"step": self.step, **self.network.state_dict(), **self.objective.state_dict()}
        return saved | {f"state.{name}": value for name, value in state.flatten(self.state).items()}

    def load_state_dict(self, saved: Flat) -> None:
        self.step = saved["step"]
        self.network.load_state_dict(saved)
        self.objective.load_state_dict(saved)
        state.restore(self.state, state.under("state.", saved), self.objective.device)
        self._start_gauge(self.x)
        if moment := self.network.moment:
            self.objective.take_part(moment.present[self.network.local], moment.active[self.network.local])

    def _step(self) -> None:
        self.state = self.method.step(self.state, self.step + 1, self.objective, self.network) or self.state
        if self.objective.edits is not None:
            self.objective.keep_edits(self.x, self.network.agents)
        if self.network.gauge and self.method.family == "server":  # which never sends its point
            self.network.gauge.note_point([self.x])
        self.step += 1

    def _start_gauge(self, x: Tensor) -> None:
        if self.network.gauge:
            self.network.gauge.start_at([x])

    def _measure_first_gradients(self) -> None:
        """Show the gauge what the method starts with beside its point, such as a tracker's first value.

        That causes the first move, but may be replaced before it is ever sent. The gauge would then put the move down
        to a much shorter tracker, and find the neighbours' ordinary ones wild.
        """
        if not self.network.gauge:
            return
        for rows in state.fields(self.state).values():
            is_like_point = isinstance(rows, Tensor) and rows.shape == self.x.shape and rows.is_floating_point()
            if is_like_point and not rows.equal(self.x):
                self.network.gauge.note_tracker([rows])

    def _step_with_some(self, moment: Moment) -> None:
        """A method steps all its rows. Those of agents that sleep or have left are then put back."""
        present, active = moment.present[self.network.local], moment.active[self.network.local]
        if moment.began and len(moment.began.joins):
            self._admit(moment.began.joins, present)
        self.objective.take_part(present, active)
        if active.all():
            return self._step()
        idle = torch.from_numpy(np.flatnonzero(~active))
        kept = {name: rows[idle] for name, rows in self._agents_rows().items()}
        self._step()
        for name, rows in self._agents_rows().items():
            if name in kept:
                rows[idle] = kept[name]

    def _admit(self, joins: np.ndarray, present: np.ndarray) -> None:
        """Each agent that joins takes a neighbour's point, and starts the method there as at step 0."""
        points = self.network.hand_over(self.x, joins)
        joins_here = np.isin(self.network.local, joins[:, 1])
        if not joins_here.any():
            return
        places, x = torch.from_numpy(np.flatnonzero(joins_here)), self.x.clone()
        x[places] = points
        self.objective.take_part(present, joins_here)
        started = state.flatten(self.method.init(x, self.objective, self.network.unlinked()))
        for name, rows in state.flatten(self.state).items():
            if name in started and state.scope(f"state.{name}", rows) == "agent":
                rows[places] = started[name][places]

    def _agents_rows(self) -> dict[str, Tensor]:
        own = self.objective.state_dict() | {f"state.{name}": v for name, v in state.flatten(self.state).items()}
        return {name: rows for name, rows in own.items() if state.scope(name, rows) == "agent"}
