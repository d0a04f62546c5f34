"""One method on one instance, from its first step to its last, with its metrics."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.exchange.network import Network
from thinwire.kernels import random
from thinwire.methods.base import Method
from thinwire.metrics.divergence import explosion
from thinwire.metrics.evaluation import Evaluator, Metrics
from thinwire.metrics.pooled import LocalTallies
from thinwire.objectives.module import ModuleObjective
from thinwire.privacy.objective import PrivateObjective
from thinwire.stepsizes.step_size import StepSize
from thinwire.teams.part import POINT
from thinwire.teams.team import IsStopped, never
from thinwire.training.budget import Funding, fund_simulated_run
from thinwire.training.driver import Driver
from thinwire.training.instance import Instance
from thinwire.training.results import FinalResults, of_mean_model, of_own_models
from thinwire.training.sampled_part import SampledPart
from thinwire.training.settings import RunSettings
from thinwire.training.state import Flat, fields
from thinwire.training.stepper import CHECK_EVERY, Stepper, remedy
from thinwire.training.stopwatch import Stopwatch

MILLISECONDS_BETWEEN_CHECKS = 5000
FIRST_CHECK_EVERY = 5
"""For several processes, until they know how long a step takes."""

Wishes = Callable[[], Sequence[bool]]
"""Says, for each of some reasons to pause, whether this process has it."""
FlatModel = tuple[Tensor, Tensor]
"""A point, and its buffers as one row."""


def no_wishes() -> Sequence[bool]:
    return ()


class Run:
    """Trains in stretches. Between two, the caller may evaluate, save or stop, alike on every process.

        for _ in run.stretches():
            if run.evaluation_is_due:
                run.evaluate()

    Args:
        method: as `Instance.prepare` returns it.
        is_stopped: whether the user has asked this process to stop.
        resumes: whether a checkpoint will be restored. A site then opens its links only after that.
        funding: its share of a privacy budget. Without one, a simulated run has all of it.
    """

    @torch.no_grad()
    def __init__(
        self,
        method: Method,
        instance: Instance,
        is_stopped: IsStopped = never,
        resumes: bool = False,
        funding: Funding | None = None,
    ) -> None:
        self.trains_alone = method.family == "alone"
        """Whether the agents' models have nothing to do with each other, so that their mean is never taken."""
        if self.trains_alone:
            instance = instance.without_others
        self.method = method
        self.instance = instance
        self.settings = instance.settings
        self.objective = instance.objective
        self.team = instance.team
        self.label = method.label or method.name
        self.steps = method.steps or instance.settings.steps
        self.rows: list[Metrics] = []
        self.divergence: str | None = None
        self.early_end: str | None = None
        """Why it is over before its last step, though all is well."""
        self.stopwatch = Stopwatch(self.objective.device)
        self.evaluator = Evaluator(
            self.objective, self.team.reporters, instance.reported_agents, instance.optimum, self._agents_present
        )
        self._is_stopped = is_stopped
        self._is_alone = self.team.in_step.size == 1
        self._check_every = CHECK_EVERY if self._is_alone else FIRST_CHECK_EVERY
        self._averages_gradient = self.settings.average_gradient and not self.trains_alone
        self._evaluation_bytes = 0
        self._gradient_sum = 0.0
        self._last_checked: Flat | None = None
        self._final_model: FlatModel | None = None
        """The model that the run ends with, if that is not the mean of the points that it holds.

        It is the one of `output_step` under `output = "random"`, or at a site the mean of all sites' models.
        """
        self.mean_sites: list[str] = []
        """At a site, those whose models are in that mean."""

        self.objective.restart(method.batch_size)
        self._threads = instance.threads_for(method)
        self._weigh_gauge()
        self.private_objective = self._make_private_objective(funding)
        """What the method gets in place of `objective`, under privacy."""
        self._part = SampledPart(method, instance, self.private_objective or self.objective)
        self.driver = Driver(self.team, self._part, is_stopped)
        if self.team.is_founder and not resumes:
            self.driver.open_links()
        # The first state of a run that resumes is about to be replaced, so it must cost no query.
        first_answers = self.private_objective.answering_nothing() if self.private_objective and resumes else None
        with self._threads.for_passes(), self.stopwatch.running(), first_answers or nullcontext():
            self.driver.start()

        self.output_step: int | None = None
        """Under `output = "random"` the result is the mean point of this step, which is drawn uniformly."""
        if self.settings.output == "random" and not self.trains_alone:
            draw = random.uniform(random.make_keys(instance.seed, 0, 1, 0, random.OUTPUT), 1)[0, 0]
            self.output_step = int(draw * self.steps)
            self._keep_as_output()

    @property
    def title(self) -> str:
        """What its progress is shown under. Messages take `RunId.title`, which names the case too."""
        return run_title(self.label, self.instance.seed, self.settings)

    @property
    def stepper(self) -> Stepper:
        assert self._part.stepper
        return self._part.stepper

    @property
    def network(self) -> Network:
        return self.stepper.network

    @property
    def state(self) -> Any:
        return self.stepper.state

    @property
    def x(self) -> Tensor:
        return self.stepper.x

    @property
    def step(self) -> int:
        """The steps that are done. A site that has taken the sites' mean is at its end, wherever that left it."""
        if self._final_model and not self.instance.reports_all:
            return self.steps
        return min(self.driver.step, self.steps)

    @property
    def step_size(self) -> StepSize | None:
        """The matrix step size, if the method has one."""
        return next((value for value in fields(self.state).values() if isinstance(value, StepSize)), None)

    @property
    def is_over(self) -> bool:
        return self.step >= self.steps or self.divergence is not None or self.early_end is not None

    @property
    def is_evaluated(self) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == self.step

    @property
    def evaluation_is_due(self) -> bool:
        return self._is_evaluation_step and not self.is_evaluated

    # Training

    def stretches(self, wishes: Wishes = no_wishes, pause_every: int | None = None) -> Iterator[list[bool]]:
        """Train to the end, and yield the result of `advance` after each stretch."""
        while not self.is_over:
            yield self.advance(wishes, pause_every)

    @torch.no_grad()
    def advance(self, wishes: Wishes = no_wishes, pause_every: int | None = None) -> list[bool]:
        """Train for one stretch, and return for each of the `wishes` whether any process has it.

        A stretch ends at the next evaluation, check for divergence or multiple of `pause_every`. A process that is
        alone also ends it at a wish.
        """
        periods = (self._check_every, self.settings.interval(self.steps), pause_every or self.steps, self.steps)
        end = min(self.step - self.step % period + period for period in periods)
        first_step = self.step
        began = time.monotonic()
        try:
            self.driver.open_links()
            while self.step < end and not (self._is_alone and self._is_stopped()):
                self._look_at_point()
                self._take_steps(self._next_look(end), wishes)
                if self._is_alone and any(wishes()):
                    break
            self.driver.mend_if_broken()
        finally:
            self.driver.start()  # if the site has just rejoined, so that there is a state to measure and to save
        return self._check(wishes(), (time.monotonic() - began) / max(1, self.step - first_step))

    @torch.no_grad()
    def end_early(self, reason: str) -> None:
        """End at the evaluation just made. Its row becomes the last, and so gets the mean model's columns."""
        self.early_end = reason
        if not self.settings.mean_model:
            self.rows[-1].update(self._metrics(with_mean=True))

    # Measuring

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        """Add this step's row to `rows`, and return it."""
        is_last = self.step == self.steps
        if is_last and not self.instance.reports_all and not self._final_model:
            self._final_model = self._own_model() if self.trains_alone else self._mean_of_sites()
        traffic = self.team.reporters.transport.traffic
        self.rows.append(self._costs() | self._metrics(with_mean=self.settings.mean_model or is_last))
        self.judge()
        if self.private_objective:
            self.instance.clippers.require_model_unchanged()
        self._evaluation_bytes += self.team.reporters.transport.traffic - traffic
        return self.rows[-1]

    @torch.no_grad()
    def measure(self, column: str) -> Metrics:
        """Return the costs so far and one metric, which is all that a search needs."""
        row = self._costs()
        if self.trains_alone and not column.startswith(("local_", "worst_")):
            value = row.get(column, self.results().pooled.get(column))
        else:
            with self._threads.for_passes():
                value = row.get(column) or self.evaluator.measure(self.x, column)
        if value is None:
            raise InputError(f"this run has no {column}. Choose a target that it measures")
        return row | {column: value}

    @torch.no_grad()
    def judge(self) -> None:
        """Set `divergence` if the rows show one. The newest must be this step's."""
        if self.private_objective:  # the others would see the run end, and the loss has no noise
            return
        row = self.rows[-1]
        fault = None
        if not all(math.isfinite(row.get(column, 0.0)) for column in ("loss", "local_loss")):
            fault = f"the loss is not finite at step {self.step}"
        elif self.step == self.steps:
            fault = explosion(self.rows, self.evaluator.agents, self._length_of_mean)
        if fault:
            self.divergence = f"{fault}. {remedy(self.method)}"

    def counts(self) -> dict[str, Any]:
        """Return the bytes, the samples and the seconds, over all reporting processes."""
        sent = self.driver.counts
        ours = {
            "bytes": sent["bytes"],
            "bytes_down": sent["bytes_down"],
            "samples": self.objective.samples,
            "seconds": 0.0 if self.private_objective else self.stopwatch.seconds,  # it hints at the samples
            "evaluation_bytes": self._evaluation_bytes,
        }
        everyones = self.team.reporters.gather(ours)
        totals = {key: sum(theirs[key] for theirs in everyones) for key in ours}
        return totals | {"seconds": max(self.stopwatch.seconds, *(theirs["seconds"] for theirs in everyones))}

    @torch.no_grad()
    def model(self) -> nn.Module | None:
        """Return a new module in eval mode, with the run's result. Agents that train alone have no one model."""
        if self.trains_alone and self.instance.reports_all:
            return None
        return self.objective.replica.model_at(*self._result())

    @torch.no_grad()
    def results(self) -> FinalResults:
        """Return the final model's results, over the rows of the agents that this run reports on."""
        if not self.instance.measures_rows:
            return FinalResults(pooled={}, assessment={})
        if self.trains_alone and self.instance.reports_all:
            return of_own_models(self.instance, self.x, self.objective.statistics)
        x, buffers = self._result()
        metrics = self.rows[-1] if self.output_step is None else self.evaluator.at(x, buffers)
        return of_mean_model(self.instance, x, buffers, metrics)

    @torch.no_grad()
    def tallies(self) -> LocalTallies:
        """Return what a site adds to the pooled results."""
        return LocalTallies(self.objective, *self._result(), are_own_models=self.trains_alone)

    # Saving and resuming

    def snapshot(self) -> Flat:
        """Return all that `restore` needs. Counts are totals, so that another number of processes can go on."""
        counts = self.counts()
        saved = {name: value for name, value in self.stepper.state_dict().items() if name not in counts}
        saved |= {"step": self.step, "history": self.team.history(), "facts": self.team.shared_facts()}
        saved |= {f"output.{place}": tensor for place, tensor in enumerate(self._final_model or ())}
        saved |= {"rows": self.rows, "output_step": self.output_step, "gradient_sum": self._gradient_sum}
        return saved | {"counts": counts, "mean_sites": self.mean_sites}

    def last_whole_snapshot(self) -> Flat | None:
        """Return a snapshot for a site that has lost the others, if it has one.

        In lockstep the loss comes in mid-step, so this is from the last check, which all have passed.
        """
        if self.team.is_in_lockstep:
            return self._last_checked and self._last_checked | {"rows": self.rows}
        return self.snapshot() if self.team.has_point else None

    @torch.no_grad()
    def restore(self, saved: Flat) -> None:
        """Go on from a `snapshot` of this run. One from a file must first pass `require_resumable`."""
        # One process carries the totals on, and the others count from zero.
        counts = {key: total if self.team.reporters.leads else 0 for key, total in saved["counts"].items()}
        self.driver.go_back_to(saved["step"], saved["history"])
        self.stepper.load_state_dict(saved | counts)
        self._final_model = None
        # The sites' mean is of no use to a run that has been given more steps.
        if "output.0" in saved and (self.output_step is not None or saved["step"] == self.steps):
            device = self.objective.device
            self._final_model = (saved["output.0"].to(device), saved["output.1"].to(device))
        self.mean_sites = saved["mean_sites"]
        self._gradient_sum = saved["gradient_sum"]
        self._evaluation_bytes = counts["evaluation_bytes"]
        self.stopwatch.seconds = saved["counts"]["seconds"]
        # The row of a shorter run's last step is none of this run's.
        self.rows = [row for row in saved["rows"] if row["step"] < self.step or self._is_evaluation_step]

    @property
    def _is_evaluation_step(self) -> bool:
        return self.step % self.settings.interval(self.steps) == 0 or self.step == self.steps

    def _agents_present(self) -> int:
        step_plan = self.network.step_plan
        return int(step_plan.present.sum()) if step_plan else self.instance.reported_agents

    def _make_private_objective(self, funding: Funding | None) -> PrivateObjective | None:
        instance = self.instance
        if not instance.privacy:
            return None
        assert isinstance(self.objective, ModuleObjective)
        queries, allowance = funding or fund_simulated_run(self.method, instance)
        return PrivateObjective(self.objective, instance.clippers, instance.privacy, allowance, queries.in_steps)

    def _weigh_gauge(self) -> None:
        """Tell the gauge by what factor other sites' moves may be longer than ours, without being wild.

        That factor is `heaviest / weight`. If sites count by their rows, a move grows with them. If not, then under
        privacy its noise grows with one over the rows.
        """
        gauge = self.team.gauge
        if not gauge:
            return
        ours = int(self.objective.public_sizes[0])
        if self.instance.task.weighting == "size":
            gauge.weight = ours
            gauge.heaviest = max(ours, *self.objective.all_sizes)
        elif self.instance.privacy:
            gauge.weight = 1 / ours
            gauge.heaviest = 1 / min(ours, *self.objective.all_sizes)

    def _take_steps(self, stop: int, wishes: Wishes) -> None:
        driver = self.driver
        with self._threads.for_steps(), self.stopwatch.running():
            while driver.step < stop:
                driver.take_step()
                if self._is_alone and any(wishes()):
                    break
            if driver.is_started:
                self.network.traffic.settle()

    def _look_at_point(self) -> None:
        """Take what the settings ask for of the point before the next step."""
        if self.step == self.output_step:
            self._keep_as_output()
        if self._averages_gradient:
            self.driver.start()
            self._add_gradient()

    def _next_look(self, end: int) -> int:
        """Return the step up to which training can run without `_look_at_point`."""
        if self._averages_gradient:
            return self.step + 1
        if self.output_step is not None and self.step < self.output_step < end:
            return self.output_step
        return end

    def _keep_as_output(self) -> None:
        point, buffers = self.evaluator.mean_model(self.x)
        self._final_model = (point.clone(), buffers.clone())

    def _add_gradient(self) -> None:
        """Add `|∇f|²` at the mean point to the running sum. A matrix step size `D` sets the norm."""
        traffic = self.team.reporters.transport.traffic
        with self._threads.for_passes():
            g = self.evaluator.gradient(self.x)
        D = self.step_size
        self._gradient_sum += float(g @ (D @ g)) / float(D.det_root) if D else float(g @ g)
        self._evaluation_bytes += self.team.reporters.transport.traffic - traffic

    def _check(self, wishes: Sequence[bool], seconds_per_step: float) -> list[bool]:
        """Look for a divergence, and tell for each wish whether any process has it."""
        # Under privacy the time of a step stays here, as it hints at the size of its sample.
        milliseconds = 0 if self.private_objective else int(1000 * seconds_per_step)
        # One exchange takes the maximum of each over the processes, and so also finds the slowest step.
        fault, (slowest, *granted) = self.stepper.check(self.step, [milliseconds, *wishes])
        self.divergence = fault or self.divergence
        if not self._is_alone:  # processes hear of a signal only here, and may be killed soon after it
            if not self.private_objective:
                self._check_every = min(max(1, MILLISECONDS_BETWEEN_CHECKS // (slowest + 1)), CHECK_EVERY)
            if not self.instance.reports_all:
                self._last_checked = copy.deepcopy(self.snapshot() | {"rows": None})
        return list(map(bool, granted))

    def _mean_of_sites(self) -> FlatModel:
        try:
            mean = self.driver.mean()
        finally:
            self.driver.start()
        self.mean_sites = mean.sites
        has_own_point = self.x.dim() == 2  # a server's point is the same at all sites
        point = mean.tensors[POINT].to(self.x) if has_own_point else self.x.clone()
        return point, self._part.take_untrained(mean.tensors)

    def _own_model(self) -> FlatModel:
        return self.x[0].clone(), self.objective.statistics[0].clone()

    def _result(self) -> FlatModel:
        """Return the run's model. Before the last step, the one that `output` has drawn may be yet to come."""
        if self._final_model and self.step == self.steps:
            return self._final_model
        return self.evaluator.mean_model(self.x)

    def _metrics(self, with_mean: bool) -> Metrics:
        with_mean &= not (self.trains_alone and self.instance.reports_all)
        if not self.instance.measures_rows:
            return self.evaluator.without_data(self.x) if with_mean else {}
        with self._threads.for_passes():
            metrics = self.evaluator.evaluate(self.x, with_mean, self.settings.worst_agent)
        if self.instance.reports_all:
            return metrics
        # A site measures its own model on its own data, and at the end the sites' mean.
        metrics.pop("consensus_gap", None)
        return metrics | (self.evaluator.at(*self._final_model) if self._final_model else {})

    def _length_of_mean(self) -> float:
        point, _ = self.evaluator.mean_model(self.x)
        return float(point.double().norm())

    def _costs(self) -> Metrics:
        agents = self.instance.reported_agents
        counts = self.counts()
        row = {
            "method": self.label,
            "seed": self.instance.seed,
            "step": self.step,
            "bytes_per_agent": counts["bytes"] / agents,
            "samples_per_agent": counts["samples"] / agents,
            "rounds": self.driver.counts["rounds"],
            "seconds": counts["seconds"],
        }
        if self.method.family == "server" or counts["bytes_down"]:
            row["bytes_down_per_agent"] = counts["bytes_down"] / agents
        if self._averages_gradient and self.step:
            row["average_gradient"] = self._gradient_sum / self.step
        return row


def run_title(label: str, seed: int, settings: RunSettings) -> str:
    """Return what a run is called within its job: its label, and its seed if there are several."""
    return f"{label} (seed {seed})" if len(settings.seeds) > 1 else label
