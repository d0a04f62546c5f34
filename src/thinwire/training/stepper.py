"""Calls a method's `init` and `step` for a block of agents, and holds its state in between."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import RUNAWAY
from thinwire.exchange.traffic import NO_FAULT
from thinwire.graphs.timetable import StepPlan
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for, step_setting, value_for
from thinwire.objectives.objective import Objective
from thinwire.training import state
from thinwire.training.state import Flat

CHECK_EVERY = 50
"""The most steps between two checks for divergence."""


class Stepper:
    """A prepared method, started at the rows `x`. Call it alike on every process, and without autograd.

    Under a timetable it also holds sleeping agents still, and starts those that join.
    """

    def __init__(self, method: Method, objective: Objective, network: Network, x: Tensor) -> None:
        self.method = method
        self.objective = objective
        self.network = network
        self._start_gauge(x)
        objective.note_start()
        self.state = method.init(x, objective, network)
        if self.state is None or not isinstance(state.fields(self.state).get("x"), Tensor):
            raise InputError(f"{method.name}.init must return a thinwire.State that holds the point as x")
        if [point.shape for point in network.shared_points] not in ([], [x.shape]):
            raise InputError(f"{method.name} may have one RelayedPoint, which must start at x")
        self._measure_first_gradients()

    @property
    def x(self) -> Tensor:
        """A row for each local agent, or with a server the one point of all."""
        return state.fields(self.state)["x"]

    @property
    def point_to_give(self) -> Tensor:
        """What an agent that joins is given: the shared point if the method has one, and else `x`."""
        return next(iter(self.network.shared_points), self.x)

    def advance(self, t: int) -> None:
        """Take step `t`. Its last messages may still be under way afterwards."""
        self.network.begin(t)
        if step_plan := self.network.step_plan:
            self._step_with_some(t, step_plan)
        else:
            self._step(t)

    def check(self, t: int, wishes: Sequence[int] = ()) -> tuple[str | None, list[int]]:
        """Return whether any agent has diverged by step `t`, as a message, and the largest of each of the `wishes`.

        All processes learn both in one exchange, so that a quick step waits as seldom as it can.
        """
        self.objective.warn_of_lost_edits()
        # The step and the agent travel as one number. Negated, its maximum is the earliest fault.
        ours = torch.tensor([-self._first_fault(t), *wishes])
        negated_fault, *largest_wishes = self.network.processes.reduce(ours, "max").tolist()
        if -negated_fault == NO_FAULT:
            return None, largest_wishes
        step, agent = divmod(-negated_fault, self.network.agents)
        return f"agent {agent} diverged at step {step}. {remedy(self.method)}", largest_wishes

    def state_dict(self) -> Flat:
        """Return the state of the network, the objective and the method. `state.scope` says whose each entry is."""
        return self.network.state_dict() | self.objective.state_dict() | self._method_state()

    def load_state_dict(self, saved: Flat) -> None:
        """Load a `state_dict`, to which the caller has added its `step`."""
        self.network.load_state_dict(saved)
        self.objective.load_state_dict(saved)
        state.restore(self.state, state.under("state.", saved), self.objective.device)
        self._start_gauge(self.x)
        if step_plan := self.network.step_plan:
            self.objective.take_part(step_plan.present[self.network.local], step_plan.active[self.network.local])

    def _step(self, t: int) -> None:
        self.state = self.method.step(self.state, t, self.objective, self.network) or self.state
        if self.objective.edits is not None:
            self.objective.keep_edits(self.x, self.network.agents)
        if self.network.gauge and self.method.family == "server":  # which never sends its point
            self.network.gauge.note_point([self.x])

    def _first_fault(self, t: int) -> int:
        """Return `step * agents + agent` for the first local agent that diverged, or `NO_FAULT`."""
        faults = self.network.traffic.faults
        has_run_away = ~(torch.maximum(self.x.amax(-1), -self.x.amin(-1)) < RUNAWAY)
        step, place = torch.where(has_run_away, faults.clamp(max=t), faults).min(0)
        if step == NO_FAULT:
            return NO_FAULT
        return int(step) * self.network.agents + self.network.local[int(place)]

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

    def _step_with_some(self, t: int, step_plan: StepPlan) -> None:
        """Step all rows, as a method does, and then put back those of the agents that sleep or have left."""
        present = step_plan.present[self.network.local]
        active = step_plan.active[self.network.local]
        if step_plan.began and len(step_plan.began.joins):
            self._admit(step_plan.began.joins, present)
        self.objective.take_part(present, active)
        if active.all():
            self._step(t)
            return
        idle = torch.from_numpy(np.flatnonzero(~active))
        kept = {name: rows[idle] for name, rows in self._agents_rows().items()}
        self._step(t)
        for name, rows in self._agents_rows().items():
            if name in kept:
                rows[idle] = kept[name]

    def _admit(self, joins: np.ndarray, present: np.ndarray) -> None:
        """Give each agent that joins a neighbour's point, and start the method there as at step 0."""
        points = self.network.hand_over(self.point_to_give, joins)
        joins_here = np.isin(self.network.local, joins[:, 1])
        if not joins_here.any():
            return
        places = torch.from_numpy(np.flatnonzero(joins_here))
        x = self.x.clone()
        x[places] = points
        self.objective.take_part(present, joins_here)
        started = state.flatten(self.method.init(x, self.objective, self.network.unlinked()))
        for name, rows in state.flatten(self.state).items():
            if name in started and state.scope(f"state.{name}", rows) == "agent":
                rows[places] = started[name][places]

    def _method_state(self) -> Flat:
        return {f"state.{name}": value for name, value in state.flatten(self.state).items()}

    def _agents_rows(self) -> dict[str, Tensor]:
        """Return every tensor of the method and of the objective that has a row for each local agent."""
        own = self.objective.state_dict() | self._method_state()
        return {name: rows for name, rows in own.items() if state.scope(name, rows) == "agent"}


def remedy(method: Method) -> str:
    """Say what to do about a run of this method that has diverged."""
    settings = [step_setting(method)]
    if value_for(method, "gossip_step"):
        settings.append(name_for(method, "gossip_step"))
    return f"Lower {' or '.join(filter(None, settings)) or 'its step size'}, or let `thinwire tune` search"
