"""Searches one method's step sizes with Optuna.

Each trial is a `Run` with the settings that Optuna asks for, and gives it a *score* back: the logarithm of the cost,
with a penalty if the target was missed. A trial gives none if time runs out, or if it is pruned for lagging.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from thinwire.documents import TomlTable
from thinwire.experiments.document import without
from thinwire.experiments.experiment import make_method
from thinwire.log_lines import print_line
from thinwire.methods.base import Method
from thinwire.methods.roles import Role, name_for, value_for
from thinwire.methods.schedule import Schedule
from thinwire.metrics.evaluation import Metrics
from thinwire.report import Target
from thinwire.report.columns import describe
from thinwire.training.instance import Instance
from thinwire.training.run import Run


class Range(NamedTuple):
    """The least and the largest multiple of a setting to try, and the value that it must not exceed."""

    least: float
    largest: float
    limit: float = math.inf


RANGES: dict[Role, Range] = {
    "step_size": Range(1 / 10, 100),
    "step_scale": Range(1 / 3, 1000),
    "gossip_step": Range(1 / 5, 10, limit=1.0),
    "gradient_weight": Range(1 / 20, 100, limit=1.0),
}
LEVEL = re.compile(r"(?<=-k:)[\d.]+%?|(?<=qsgd:)\d+|(?<=^bits:)\d+")
"""Finds the number in a compressor's name that says how much it keeps."""
MOST_BITS = 8
L2 = "l2"
L2_FACTOR = 100
"""`model.l2` is searched up to so many times above and below its value."""
WORST_SCORE = 1000.0
"""Scores are logarithms, so this is worse than any."""
TINY = 1e-30
HOPELESS = 1.25
"""A trial is stopped once it has cost this many times as much as the best."""


class Goal(NamedTuple):
    cost: str
    """The column to make small, unless `more_is_better`."""
    target: Target | None
    """The cost is read when this is first met, or without one, after the last step."""
    more_is_better: bool = False
    searches_l2: bool = False

    def score(self, value: float) -> float:
        """Return what the sampler is to make small."""
        return -value if self.more_is_better else _signed_log(value)

    @property
    def watched(self) -> str:
        """The column that a trial must measure."""
        return self.target.column if self.target else self.cost


@dataclass(frozen=True)
class Trial:
    settings: TomlTable
    outcome: str
    steps: int
    cost: float | None
    """Known only if the trial met the goal."""

    @property
    def settings_text(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())


class Ending(NamedTuple):
    outcome: str
    score: float | None = None
    cost: float | None = None


class Search:
    """Holds one method's trials.

    The first has the file's own step sizes, to three digits. If compression is searched, a count such as "top-k:100"
    starts at 5%, and bits at no more than 8.

    Args:
        table: the method's `[[method]]` table, from a file in `folder`.
        compression: whether to search the compressor's level too.
    """

    def __init__(self, table: TomlTable, folder: Path, instance: Instance, goal: Goal, compression: bool) -> None:
        self._table = table
        self._folder = folder
        self.instance = instance
        self._goal = goal
        self._compression = compression
        method = instance.prepare(make_method(table, folder))
        self.first_method = method
        self.label = method.label or method.name
        self.trials: list[Trial] = []
        self._compressor_key = name_for(method, "compressor")
        self._compressor = str(value_for(method, "compressor"))
        self._start: dict[str, Any] = {}
        self._space: dict[str, BaseDistribution] = {}
        self._add_step_sizes(method)
        if compression:
            self._add_compression()
        if goal.searches_l2:
            l2 = instance.task.l2
            self._start[L2] = l2
            self._space[L2] = FloatDistribution(l2 / L2_FACTOR, l2 * L2_FACTOR, log=True)

    @property
    def best(self) -> Trial | None:
        successes = [trial for trial in self.trials if trial.cost is not None]
        return min(successes, key=lambda trial: self._goal.score(trial.cost or 0), default=None)

    @property
    def remake(self) -> Callable[[Instance], "Search"]:
        """A function that makes this search anew, which can be sent to another process."""
        return partial(Search, self._table, self._folder, goal=self._goal, compression=self._compression)

    def run(self, deadline: float, most_trials: int | None) -> Iterator[Trial]:
        """Make trials, and yield each, until there are enough or `time.monotonic()` has reached the deadline."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=self.instance.seed % 2**32, n_startup_trials=8)
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=3))
        study.enqueue_trial(self._start)
        enough = (most_trials or math.inf) if self._space else 1
        while time.monotonic() < deadline and len(self.trials) < enough:
            asked = study.ask(self._space)
            settings = {key: _rounded(value) for key, value in asked.params.items()}
            method = make_method(self._table_with(settings), self._folder)
            instance = self.instance.with_task(l2=settings[L2]) if self._goal.searches_l2 else self.instance
            run = Run(instance.prepare(method), instance)
            ending = self._follow(run, asked, deadline)
            if ending.score is None:
                study.tell(asked, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(asked, ending.score)
            self._record(Trial(settings, ending.outcome, run.step, ending.cost))
            del run  # before the next one allocates its state
            yield self.trials[-1]

    @property
    def fixed_settings(self) -> TomlTable:
        """The method's table without what is searched. Its label loses a sweep's words for those keys too."""
        of_searched_keys = tuple(f"{key}{mark}" for key in self._space for mark in "=.")
        words = [word for word in self.label.split(" ") if not word.startswith(of_searched_keys)]
        label = {"label": " ".join(words)} if "label" in self._table and words else {}
        return without(self._table, *self._space) | label

    def relabel(self, label: str) -> None:
        self.label = label
        self._table = self._table | {"label": label}

    def tuned_table(self) -> TomlTable:
        """Return the method's table with the best settings, or unchanged if no trial met the goal."""
        return self._table_with(self.best.settings) if self.best else self._table

    # What is searched

    def _add_step_sizes(self, method: Method) -> None:
        for role, multiples in RANGES.items():
            schedule = value_for(method, role)
            if not isinstance(schedule, Schedule):
                continue
            if role == "step_scale" and self._start:  # it is searched only for want of a step size
                continue
            key = name_for(method, role)
            highest = min(schedule.value * multiples.largest, multiples.limit)
            self._start[key] = schedule.value
            self._space[key] = FloatDistribution(schedule.value * multiples.least, highest, log=True)

    def _add_compression(self) -> None:
        level = LEVEL.search(self._compressor)
        if level is None:
            return
        if self._compressor.startswith(("qsgd", "bits")):
            self._start["bits"] = min(int(level[0]), MOST_BITS)
            self._space["bits"] = IntDistribution(1, MOST_BITS)
        else:
            percent = float(level[0].removesuffix("%")) if level[0].endswith("%") else 5.0
            self._start["percent"] = percent
            self._space["percent"] = FloatDistribution(percent / 10, min(100, percent * 8), log=True)

    def _table_with(self, settings: TomlTable) -> TomlTable:
        table = dict(self._table)
        for key, value in settings.items():
            if key == L2 and self._goal.searches_l2:  # which is the model's
                continue
            if key in ("percent", "bits"):
                level = f"{value}%" if key == "percent" else str(value)
                table[self._compressor_key] = LEVEL.sub(level, self._compressor)
            elif isinstance(table.get(key), dict):  # a schedule keeps its shape
                table[key] = table[key] | {"value": value}
            else:
                table[key] = value
        return table

    # One trial

    def _follow(self, run: Run, asked: optuna.Trial, deadline: float) -> Ending:
        """Train until the trial's outcome is known."""
        rows = _measurements(run, self._goal.watched, deadline)
        target = self._goal.target
        try:
            ending = (
                self._reach_target(run, rows, target) if target else _train_to_the_end(run, rows, asked, self._goal)
            )
        except TimeoutError:
            return Ending("out of time")
        return ending or Ending("diverged", WORST_SCORE)

    def _reach_target(self, run: Run, rows: Iterator[Metrics], target: Target) -> Ending | None:
        best_cost = self.best.cost if self.best else None
        shortfall = WORST_SCORE
        for row in rows:
            cost = row[self._goal.cost]
            score = math.log(max(cost, 1e-9))
            if target.met_by(row):
                return Ending("reached", score, cost)
            # How near a trial came tells the sampler which of the failures were close.
            shortfall = min(shortfall, _shortfall(row[target.column], target))
            if run.is_over:
                return Ending("not reached", score + shortfall)
            if best_cost is not None and cost > HOPELESS * best_cost:
                return Ending("stopped early", score + shortfall)
        return None

    def _record(self, trial: Trial) -> None:
        self.trials.append(trial)
        told = f"{trial.settings_text}: {trial.outcome} at step {trial.steps}"
        if trial.cost is not None:
            told += f", {describe(self._goal.cost).format(trial.cost)}"
        print_line(f"{self.label}, trial {len(self.trials)}: {told}")


def _measurements(run: Run, column: str, deadline: float) -> Iterator[Metrics]:
    """Train, and yield a row with `column` at each evaluation. The rows end early if the run diverges."""
    run.rows.append(run.measure("loss"))  # what an explosion is judged against
    for _ in run.stretches(lambda: (time.monotonic() > deadline,)):
        if time.monotonic() > deadline:
            raise TimeoutError
        if run.divergence or not run.evaluation_is_due:
            continue
        row = run.measure(column)
        if run.is_over:
            run.evaluate()
        else:
            run.rows.append(row)
        if run.divergence or not math.isfinite(row[column]):
            return
        yield row


def _train_to_the_end(run: Run, rows: Iterator[Metrics], asked: optuna.Trial, goal: Goal) -> Ending | None:
    """Train to the last step, unless after a fifth of the steps the goal's column is worse than most trials' was."""
    for row in rows:
        score = goal.score(row[goal.cost])
        asked.report(score, run.step)
        if run.is_over:
            return Ending("finished", score, row[goal.cost])
        if run.step >= run.steps / 5 and asked.should_prune():
            return Ending("stopped early")
    return None


def _shortfall(value: float, target: Target) -> float:
    """Return how far a value is from the target, on the scale of a score."""
    if describe(target.column).unit == "fraction":
        return 5 * abs(value - target.value)
    return abs(_signed_log(value) - _signed_log(target.value))


def _signed_log(value: float) -> float:
    """Return the logarithm of a positive value. Below that it goes on falling, as a user's loss may be negative."""
    return math.log(value) if value > TINY else math.log(TINY) - math.log1p(max(0, -value))


def _rounded(value: float) -> float:
    """Keep three digits, so that the tuned file has just the values that were tried."""
    return value if isinstance(value, int) else float(f"{value:.3g}")
