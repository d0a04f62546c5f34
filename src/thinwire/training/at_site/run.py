"""One site's run: catching up with the others, and the mean model at the end."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.exchange.soundness import is_bounded
from thinwire.methods.base import Method
from thinwire.methods.roles import round_steps
from thinwire.objectives.flat import frozen_parameters
from thinwire.sites.membership import LostError
from thinwire.sites.model import POINT, Part
from thinwire.sites.network import saved_copies
from thinwire.training.at_site.stage import SiteStage
from thinwire.training.evaluation import Metrics
from thinwire.training.run import Run
from thinwire.training.state import Flat
from thinwire.training.stepper import Stepper
from thinwire.transport.tensors import Tensors


class SiteRun(Run):
    """The step belongs to the sites, which may move it. The stepper's follows after each call to them."""

    def __init__(self, method: Method, stage: SiteStage, is_stopped: Callable[[], bool]) -> None:
        self.sites = stage.team
        self.objective = stage.objective
        self._is_stopped = is_stopped
        self._checked: Flat | None = None
        self._has_started = False
        self._taken_before_start: Tensors | None = None
        self._part = Part(
            weights=lambda: {POINT: self._point()},
            buffers=self._buffers,
            frozen=frozen_parameters(self.objective.replica.module),
            adopt=self._adopt,
            saved_copies=lambda: saved_copies(self.network if self._has_started else None),
            round_steps=round_steps(method),
        )
        self.sites.add_part(self._part)
        if stage.task.weighting == "size":
            self.sites.gauge.weight = rows = int(self.objective.sizes[0])
            self.sites.gauge.heaviest = max(rows, *self.objective.all_sizes)
        if self.sites.is_founder:  # its links open first, as the method's streams begin on them
            self.sites.begin()
        super().__init__(method, stage)
        self._has_started = True
        if self._taken_before_start:
            self._adopt(self._taken_before_start)
        self.stepper.step = self._part.step

    @property
    def remark(self) -> str:
        return "links: " + (", ".join(self.sites.links) or "none")

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        if self.step == self.steps and not self._output:
            self._take_mean()
        return super().evaluate()

    def snapshot(self) -> Flat:
        snapshot = super().snapshot() | {"history": self.sites.history()}
        return snapshot if self.sites.is_in_lockstep else snapshot | {"facts": self.sites.facts.log}

    def last_whole_snapshot(self) -> Flat | None:
        """After a loss. In lockstep that comes in mid-step, so this is from the last check, which all have passed."""
        if self.sites.is_in_lockstep:
            return self._checked and self._checked | {"rows": self.rows}
        return self.snapshot() if self.sites.has_point else None

    def restore(self, saved: Flat) -> None:
        has_mean = "output.0" in saved and saved["step"] == self.steps
        self._output = [saved["output.0"], saved["output.1"]] if has_mean else []
        self.sites.go_back_to(self._part, saved["step"], saved.get("history"))
        super().restore(saved)

    def _new_network(self) -> Network:
        network = super()._new_network()
        network.gauge = self.sites.gauge
        return network

    def _measured(self, with_mean: bool) -> Metrics:
        """Our own model on our own data, and at the end the mean model."""
        metrics = super()._measured(with_mean)
        metrics.pop("consensus_gap", None)
        return metrics | (self.evaluator.at(*self._output) if self._output else {})

    def _steps_until(self, stop: int, wishes: Any) -> None:
        with self.stopwatch.running():
            self._keep_up()
            while self.step < stop and (self.sites.is_in_lockstep or not self._is_stopped()):
                self.stepper.advance()
                self._keep_up()
            self.network.wire.settle()

    def _check(self, wishes: Any, seconds_per_step: float) -> list[bool]:
        granted = super()._check(wishes, seconds_per_step)
        if self.sites.is_in_lockstep:
            self._checked = copy.deepcopy(self.snapshot() | {"rows": None})
        return granted

    def _keep_up(self) -> None:
        """Between two steps: mend a broken model before it is measured or saved, and catch up with the others."""
        if not is_bounded([self.x]):
            self.sites.gauge.note_point([self.x])
        try:
            if self.sites.has_begun:
                self.sites.keep_up(self._part, self.step, self._is_stopped)
            else:
                self.sites.begin(self._is_stopped)
        finally:
            self.stepper.step = min(self._part.step, self.steps)
        if not self.sites.has_point:
            raise LostError("it was stopped while it waited for a neighbour's model")

    def _take_mean(self) -> None:
        self.sites.begin(self._is_stopped)
        mean = self.sites.mean(0, self._is_stopped).tensors
        self.stepper.step = self.steps
        self._load_frozen(mean)
        x = mean[POINT].to(self.x) if self.x.dim() == 2 else self.x.clone()  # a server's point is the same at all
        self._output = [x, self._statistics_with(mean)]

    def _adopt(self, tensors: Tensors, had_broken: bool = False) -> None:
        if not self._has_started:
            self._taken_before_start = tensors
            return
        self._load_frozen(tensors)
        self.objective.statistics = self._statistics_with(tensors)[None]
        before = self.network
        self.network = self._new_network()
        self.network.wire.count_on_from(before.wire)
        self.stepper = Stepper(self.method, self.objective, self.network, tensors[POINT].to(self.x, copy=True)[None])
        self.stepper.step = self._part.step

    def _point(self) -> Tensor:
        return self.x.view(-1) if self._has_started else self.objective.replica.start

    def _buffers(self) -> Tensors:
        buffers = self.objective.buffers
        return buffers.cast(buffers.views(self.objective.statistics[0]))

    def _statistics_with(self, tensors: Tensors) -> Tensor:
        """Our buffers as one row, with those among the `tensors` in their place."""
        statistics = self.objective.statistics[0].clone()
        for name, values in self.objective.buffers.views(statistics).items():
            if name in tensors:
                values.copy_(tensors[name])
        return statistics

    @torch.no_grad()
    def _load_frozen(self, tensors: Tensors) -> None:
        for name in self._part.frozen.keys() & tensors.keys():
            self._part.frozen[name].copy_(tensors[name])
