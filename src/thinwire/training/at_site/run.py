"""One site's run: catching up with the others, and the mean model at the end."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinwire.methods.base import Method
from thinwire.training.at_site.models import mean_over_sites
from thinwire.training.at_site.stage import SiteStage
from thinwire.training.evaluation import Metrics
from thinwire.training.run import Run
from thinwire.training.state import Flat
from thinwire.training.stepper import Stepper


class SiteRun(Run):
    def __init__(self, method: Method, stage: SiteStage, is_stopped: Callable[[], bool]) -> None:
        self.sites, self._is_stopped = stage.team, is_stopped
        # Founders' links open first, as the method's streams begin on them.
        self.sites.begin((lambda: stage.objective.replica.start) if self.sites.is_founder else None, is_start=True)
        super().__init__(method, stage)
        if self.sites.is_founder:
            self._offer_point()
        self._checked: Flat | None = None

    @property
    def remark(self) -> str:
        return "links: " + (", ".join(peer.name for peer in self.sites.member.links) or "none")

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        if self.step == self.steps and not self._output:
            self._take_mean()
        return super().evaluate()

    def snapshot(self) -> Flat:
        return super().snapshot() | ({} if self.sites.is_in_lockstep else {"facts": self.sites.facts.log})

    def last_whole_snapshot(self) -> Flat | None:
        """After a loss. In lockstep that comes in mid-step, so this is from the last check, which all have passed."""
        if self.sites.is_in_lockstep:
            return self._checked and self._checked | {"rows": self.rows}
        return self.snapshot() if self.sites.member.point else None

    def restore(self, saved: Flat) -> None:
        has_mean = "output.0" in saved and saved["step"] == self.steps
        self._output = [torch.zeros(0)] * (2 * has_mean)
        super().restore(saved)
        if not self.sites.is_in_lockstep:
            self.sites.member.drop_all("it has gone back to its checkpoint")
            self._offer_point()

    def _measured(self, with_mean: bool) -> Metrics:
        """Our own model on our own data, and at the end the mean model."""
        metrics = super()._measured(with_mean)
        metrics.pop("consensus_gap", None)
        return metrics | (self.evaluator.at(*self._output) if self._output else {})

    def _steps_until(self, stop: int, wishes: Any) -> None:
        with self.stopwatch.running():
            while self._keep_up() and self.step < stop:
                self.stepper.advance()
            self.network.wire.settle()

    def _check(self, wishes: Any, seconds_per_step: float) -> list[bool]:
        granted = super()._check(wishes, seconds_per_step)
        if self.sites.is_in_lockstep:
            self._checked = copy.deepcopy(self.snapshot() | {"rows": None})
        return granted

    def _keep_up(self) -> bool:
        """Returns whether to go on. A site that has diverged waits for nobody, so that its next check says so."""
        step, x = self.sites.keep_up(
            self.step, self._point, lambda: self._is_stopped() or bool(self.stepper.check()[0])
        )
        if x is not None:
            before, self.network = self.network, self.stage.network()
            self.network.wire.count_on_from(before.wire)
            self.stepper = Stepper(self.method, self.objective, self.network, x[None])
            self._offer_point()
        self.stepper.step = self.steps if self.sites.averaging.has_missed_mean else min(step, self.steps)
        return self.sites.is_in_lockstep or not self._is_stopped()

    def _take_mean(self) -> None:
        objective = self.objective
        x, buffers = mean_over_sites(
            self.sites, self._point(), objective.buffers, objective.statistics[0], self._is_stopped
        )
        self._output = [x if self.x.dim() == 2 else self.x.clone(), buffers]  # a server's point is the same at all

    def _point(self) -> Tensor:
        return self.x.view(-1)

    def _offer_point(self) -> None:
        self.sites.member.point = self._point
