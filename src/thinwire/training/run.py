"""One method with one seed, from its first step to its last."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.kernels import random
from thinwire.methods.base import Method
from thinwire.methods.roles import name_for, step_setting, value_for
from thinwire.stepsizes.step_size import StepSize
from thinwire.training.assessment import assess
from thinwire.training.evaluation import Evaluator, Metrics
from thinwire.training.explosions import explosion
from thinwire.training.stage import Stage
from thinwire.training.state import Flat, fields
from thinwire.training.stepper import CHECK_EVERY, Stepper
from thinwire.training.stopwatch import Stopwatch

MILLISECONDS_BETWEEN_CHECKS = 5000


class Run:
    """Call `advance` and `evaluate` in turn, on every process alike. `method` must come from `Stage.prepare`."""

    @torch.no_grad()
    def __init__(self, method: Method, stage: Stage) -> None:
        self.method, self.stage, self.settings, self.team = method, stage, stage.settings, stage.reporters
        self.label, self.steps = method.label or method.name, method.steps or stage.settings.steps
        self.objective = stage.objective
        self.network = self._new_network()
        self.evaluator = Evaluator(stage, self.network)
        self.stopwatch, self._is_alone = Stopwatch(self.objective.device), self.network.team.size == 1
        self.evaluation_bytes, self._gradient_sum = 0, 0.0
        self._check_every = CHECK_EVERY if self._is_alone else 5
        self.rows: list[Metrics] = []
        self.divergence: str | None = None
        self.early_end: str | None = None
        """Why it is over before its last step, though all is well."""
        self.objective.restart(method.batch_size)
        with self.stopwatch.running():
            self.stepper = Stepper(method, self.objective, self.network, stage.start())
        # The paper's other output rule takes the iterate of a uniformly chosen step.
        draw = random.uniform(random.make_keys(stage.seed, 0, 1, 0, random.OUTPUT), 1)[0, 0]
        self.output_step = int(draw * self.steps) if self.settings.output == "random" else None
        self._output = [] if self.output_step is None else [t.clone() for t in self.evaluator.mean_model(self.x)]

    @property
    def step(self) -> int:
        return self.stepper.step

    @property
    def state(self) -> Any:
        return self.stepper.state

    @property
    def x(self) -> Tensor:
        return self.stepper.x

    @property
    def step_size(self) -> StepSize | None:
        return next((value for value in fields(self.state).values() if isinstance(value, StepSize)), None)

    @property
    def remark(self) -> str:
        """For the line that shows its progress."""
        return ""

    @property
    def is_over(self) -> bool:
        return self.step >= self.steps or self.divergence is not None or self.early_end is not None

    @property
    def evaluation_is_due(self) -> bool:
        return self.step % self.settings.interval(self.steps) == 0 or self.step == self.steps

    @torch.no_grad()
    def advance(self, wishes: Any = lambda: (), pause_every: int | None = None) -> list[bool]:
        """Step up to the next periodic check. Returns, for each of `wishes()`, whether any process has it."""
        periods = (self._check_every, self.settings.interval(self.steps), pause_every or self.steps, self.steps)
        end = min(self.step - self.step % period + period for period in periods)
        began, first = time.monotonic(), self.step
        while self.step < end:
            if self.step == self.output_step:
                self._output = [tensor.clone() for tensor in self.evaluator.mean_model(self.x)]
            if self.settings.average_gradient:
                self._add_gradient()
            stop = self.step + 1 if self.settings.average_gradient else end
            self._steps_until(
                self.output_step if self.output_step and self.step < self.output_step < stop else stop, wishes
            )
            if self._is_alone and any(wishes()):
                break
        return self._check(wishes(), (time.monotonic() - began) / max(1, self.step - first))

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        traffic, row = self.team.transport.traffic, self._costs()
        self.rows.append(row | self._measured(self.settings.mean_model or self.step == self.steps))
        self.judge()
        self.evaluation_bytes += self.team.transport.traffic - traffic
        return self.rows[-1]

    @torch.no_grad()
    def end_early(self, reason: str) -> None:
        """At an evaluation, whose row becomes the last, and so is to have the mean model's columns."""
        self.early_end = reason
        if not self.settings.mean_model:
            self.rows[-1].update(self._measured(with_mean=True))

    @torch.no_grad()
    def measure(self, column: str) -> Metrics:
        """The costs so far with one metric, for a search."""
        row = self._costs()
        if (value := row.get(column) or self.evaluator.measure(self.x, column)) is None:
            raise InputError(f"this run has no {column}. Choose a target that it measures")
        return row | {column: value}

    def counts(self) -> dict[str, Any]:
        """Totals over the processes."""
        wire = self.network.wire
        ours = {"bytes": wire.bytes_sent, "bytes_down": wire.bytes_down, "samples": self.objective.samples}
        parts = self.team.gather(ours | {"seconds": self.stopwatch.seconds, "evaluation_bytes": self.evaluation_bytes})
        return {key: (max if key == "seconds" else sum)(part[key] for part in parts) for key in parts[0]}

    @torch.no_grad()
    def model(self) -> nn.Module:
        """A new module with the run's output: the mean model, in eval mode."""
        return self.objective.replica.model_at(*self._result())

    @torch.no_grad()
    def assessment(self) -> dict[str, Any]:
        return assess(self.objective, *self._result(), self.team, self.stage.reported_agents)

    def snapshot(self) -> Flat:
        """All that `restore` needs. Counts are totals, so that another number of processes can go on with them."""
        saved, counts = self.stepper.state_dict(), self.counts()
        saved = {name: value for name, value in saved.items() if name not in counts}
        saved |= {f"output.{i}": tensor for i, tensor in enumerate(self._output)}
        progress = {"rows": self.rows, "output_step": self.output_step, "gradient_sum": self._gradient_sum}
        return saved | progress | {"counts": counts}

    @torch.no_grad()
    def restore(self, saved: Flat) -> None:
        if saved["step"] > self.steps:
            raise InputError(f"cannot resume: steps is {self.steps}, and {self.label!r} has done {saved['step']}")
        if saved.get("output_step") != self.output_step:
            raise InputError(
                'cannot resume: with output = "random", steps cannot change, as the draw was for the old count'
            )
        counts = {key: total * self.team.leads for key, total in saved["counts"].items()}
        self.stepper.load_state_dict(saved | counts)
        self._output = [saved[f"output.{i}"].to(self.objective.device) for i in range(len(self._output))]
        self._gradient_sum, self.evaluation_bytes = saved["gradient_sum"], counts["evaluation_bytes"]
        self.stopwatch.seconds = saved["counts"]["seconds"]
        # The row of a shorter run's last step is none of this run's.
        self.rows = [row for row in saved["rows"] if row["step"] < self.step or self.evaluation_is_due]

    @torch.no_grad()
    def judge(self) -> None:
        """Note a divergence that the rows show. The newest must be this step's."""
        fault, row = None, self.rows[-1]
        if not all(math.isfinite(row.get(column, 0.0)) for column in ("loss", "local_loss")):
            fault = f"the loss is not finite at step {self.step}"
        elif self.step == self.steps:
            fault = explosion(self.rows, self.evaluator.agents, self._mean_norm)
        if fault:
            self.divergence = f"{fault}. {remedy(self.method)}"

    def _new_network(self) -> Network:
        return self.stage.network()

    def _result(self) -> tuple[Tensor, Tensor]:
        """Before the last step, the one that `output` has drawn may be yet to come."""
        if self._output and self.step == self.steps:
            return self._output[0], self._output[1]
        return self.evaluator.mean_model(self.x)

    def _measured(self, with_mean: bool) -> Metrics:
        return self.evaluator.evaluate(self.x, with_mean, self.settings.worst_agent)

    def _mean_norm(self) -> float:
        return float(self.evaluator.mean_model(self.x)[0].double().norm())

    def _costs(self) -> Metrics:
        agents, counts = self.stage.reported_agents, self.counts()
        row = {"method": self.label, "seed": self.stage.seed, "step": self.step}
        row |= {"bytes_per_agent": counts["bytes"] / agents, "samples_per_agent": counts["samples"] / agents}
        row |= {"rounds": self.network.wire.rounds, "seconds": counts["seconds"]}
        if self.method.family == "server" or counts["bytes_down"]:
            row["bytes_down_per_agent"] = counts["bytes_down"] / agents
        if self.settings.average_gradient and self.step:
            row["average_gradient"] = self._gradient_sum / self.step
        return row

    def _steps_until(self, stop: int, wishes: Any) -> None:
        with self.stopwatch.running():
            for _ in range(self.step, stop):
                self.stepper.advance()
                if self._is_alone and any(wishes()):
                    break
            self.network.wire.settle()

    def _add_gradient(self) -> None:
        traffic, D = self.team.transport.traffic, self.step_size
        g = self.evaluator.gradient(self.x)
        self._gradient_sum += float(g @ (D @ g)) / float(D.det_root) if D else float(g @ g)
        self.evaluation_bytes += self.team.transport.traffic - traffic

    def _check(self, wishes: Any, seconds_per_step: float) -> list[bool]:
        fault, (slowest, *granted) = self.stepper.check([int(1000 * seconds_per_step), *wishes])
        if not self._is_alone:  # processes hear of a signal only here, and may be killed soon after it
            self._check_every = min(max(1, MILLISECONDS_BETWEEN_CHECKS // (slowest + 1)), CHECK_EVERY)
        if fault:
            self.divergence = f"{fault}. {remedy(self.method)}"
        return list(map(bool, granted))


def remedy(method: Method) -> str:
    knobs = [step_setting(method), value_for(method, "gossip_step") and name_for(method, "gossip_step")]
    return f"Lower {' or '.join(filter(None, knobs)) or 'its step size'}, or let `thinwire tune` search"
