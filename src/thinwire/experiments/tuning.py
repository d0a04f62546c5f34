"""Searching a method's step sizes with Optuna."""

import logging
import math
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import tomli_w

from thinwire.data import NAMED_SETS
from thinwire.documents import Table, tables
from thinwire.errors import InputError, RunError, unknown
from thinwire.experiments.experiment import FORMAT, Experiment, make_method
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.sweeps import swept
from thinwire.methods.base import Method
from thinwire.methods.roles import Role, name_for, value_for
from thinwire.methods.schedule import Schedule
from thinwire.plugins import is_plugin
from thinwire.report import Table as Printable
from thinwire.report import Target
from thinwire.report.columns import describe
from thinwire.spreadsheets import as_text, csv_lines
from thinwire.store.folder import Folder
from thinwire.store.layout import TUNING
from thinwire.training.instance import Instance
from thinwire.training.locks import locked
from thinwire.training.progress import Notes
from thinwire.training.run import Run
from thinwire.transport.collectives import Collectives

GOALS = {"loss": "loss", "bytes": "bytes_per_agent", "seconds": "seconds"}
DIVERGED = 1000.0  # scores are logarithms, so this is worse than any
RANGES: dict[Role, tuple[float, float, float]] = {
    "step_size": (1 / 10, 100, math.inf),
    "step_scale": (1 / 3, 1000, math.inf),  # only for want of a step size
    "gossip_step": (1 / 5, 10, 1.0),
    "gradient_weight": (1 / 20, 100, 1.0),
}
"""The least and the largest multiple of a setting to try, and its limit."""
LEVEL = re.compile(r"(?<=-k:)[\d.]+%?|(?<=qsgd:)\d+|(?<=^bits:)\d+")


def tune_experiment(
    experiment: Experiment,
    out: Path,
    seconds: float,
    trials: int | None,
    goal: str | None,
    compression: bool,
    overwrite: bool = False,
) -> Printable:
    """Write `out/tuned.toml` and `out/trials.csv`. The methods share the time evenly."""
    end = time.monotonic() + seconds
    target = Target.parse(experiment.report.target) if experiment.report.target else None
    goal = (goal or ("bytes" if target else "loss")).lower()
    if goal not in GOALS:
        raise unknown("goal", goal, GOALS)
    if goal != "loss" and not target:
        raise InputError(f"the goal {goal} needs a target to reach, such as --target 'accuracy>=0.9'")
    _free_folder(out, overwrite)
    instance = make_instance(experiment, experiment.settings.seeds[0])
    instance.check_data()
    given = [table for method in tables(experiment.document, "method") for table in swept(method)]
    searches = [Search(table, experiment.path.parent, instance, GOALS[goal], target, compression) for table in given]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("thinwire").addFilter(Notes(shown=True))
    with locked(out, Collectives(), "tune"):
        folder = _free_folder(out, overwrite)  # again, as another search may have had it since
        with suppress(KeyboardInterrupt):  # keep what has been found
            for done, search in enumerate(searches):
                search.run(time.monotonic() + (end - time.monotonic()) / (len(searches) - done), trials)
        folder.write("trials.csv", _trials_table(searches, GOALS[goal]))
        if not any(search.best for search in searches):
            raise RunError(
                f"no trial met the goal; see {out / 'trials.csv'}. Raise --budget or steps, or ease the target"
            )
        tuned = {"format": FORMAT} | experiment.document | {"method": [search.tuned_table() for search in searches]}
        folder.write("tuned.toml", tomli_w.dumps(_moved(tuned, experiment.path.parent, out)).encode())
    cost = describe(GOALS[goal])
    rows = [
        [search.label, str(len(search.trials))]
        + ([cost.format(best.value), _words(best.settings)] if (best := search.best) else ["not reached", "unchanged"])
        for search in searches
    ]
    return Printable("Best settings", ["Method", "Trials", cost.heading, "Settings"], rows)


def _free_folder(out: Path, overwrite: bool) -> Folder:
    folder = Folder(out)
    if not overwrite:
        folder.require_unused(TUNING)
    folder.require_free(TUNING)
    return folder


@dataclass(frozen=True)
class Trial:
    settings: Table
    outcome: str
    steps: int
    value: float | None = None
    """The goal's figure, for a trial that met it."""


class Search:
    """One method's trials. The first has the file's own settings."""

    def __init__(
        self, table: Table, folder: Path, instance: Instance, cost: str, target: Target | None, compression: bool
    ) -> None:
        self._table, self._folder, self._instance, self._cost = table, folder, instance, cost
        self._target = None if cost == "loss" else target
        method = instance.prepare(make_method(table, folder))
        self.label, self.trials = method.label or method.name, list[Trial]()
        self._start, self._space = _space(method, compression)
        self._compressor_key = name_for(method, "compressor")
        self._compressor = str(value_for(method, "compressor"))

    @property
    def best(self) -> Trial | None:
        return min(
            (trial for trial in self.trials if trial.value is not None), key=lambda t: t.value or 0, default=None
        )

    def run(self, deadline: float, trials: int | None) -> None:
        sampler = optuna.samplers.TPESampler(seed=self._instance.seed % 2**32, n_startup_trials=8)
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=3))
        study.enqueue_trial(self._start)
        while time.monotonic() < deadline and len(self.trials) < ((trials or math.inf) if self._space else 1):
            asked = study.ask(self._space)
            trial, score = self._try(asked, deadline)
            self.trials.append(trial)
            study.tell(asked, score, None if score is not None else optuna.trial.TrialState.PRUNED)
            figure = f", {describe(self._cost).format(trial.value)}" * (trial.value is not None)
            told = f"{_words(trial.settings)}: {trial.outcome} at step {trial.steps}{figure}"
            print(f"{self.label}, trial {len(self.trials)}: {told}", file=sys.stderr)

    def tuned_table(self) -> Table:
        return self._with(self.best.settings) if self.best else self._table

    def _try(self, asked: optuna.Trial, deadline: float) -> tuple[Trial, float | None]:
        settings = {
            key: value if isinstance(value, int) else float(f"{value:.3g}") for key, value in asked.params.items()
        }
        run = Run(self._instance.prepare(make_method(self._with(settings), self._folder)), self._instance)
        column, best, shortfall = self._target.column if self._target else "loss", self.best, DIVERGED
        run.rows.append(run.measure("loss"))  # what an explosion is judged against
        for _ in run.stretches(lambda: (time.monotonic() > deadline,)):
            if time.monotonic() > deadline:
                return Trial(settings, "out of time", run.step), None
            if run.divergence or not run.evaluation_is_due:
                continue
            row = run.measure(column)
            if run.is_over:
                run.evaluate()
            else:
                run.rows.append(row)
            if run.divergence or not math.isfinite(row[column]):
                break
            if self._target is None:
                asked.report(score := math.log(max(row["loss"], 1e-300)), run.step)
                if run.is_over:
                    return Trial(settings, "finished", run.step, row["loss"]), score
                if run.step >= run.steps / 5 and asked.should_prune():
                    return Trial(settings, "stopped early", run.step), None
                continue
            spent = math.log(max(row[self._cost], 1e-9))
            if self._target.met_by(row):
                return Trial(settings, "reached", run.step, row[self._cost]), spent
            # How far off a trial ended tells the sampler which of the failures were close.
            shortfall = min(shortfall, _shortfall(row[column], self._target))
            if run.is_over or (best and row[self._cost] > 1.25 * (best.value or 0)):
                return Trial(settings, "not reached" if run.is_over else "stopped early", run.step), spent + shortfall
        return Trial(settings, "diverged", run.step), DIVERGED

    def _with(self, settings: Table) -> Table:
        table = dict(self._table)
        for key, value in settings.items():
            if key in ("percent", "bits"):
                level = f"{value}%" if key == "percent" else str(value)
                table[self._compressor_key] = LEVEL.sub(level, self._compressor)
            else:
                table[key] = table[key] | {"value": value} if isinstance(table.get(key), dict) else value
        return table


def _space(method: Method, compression: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The method's own settings, and ranges around them."""
    start, space, between = dict[str, Any](), dict[str, Any](), optuna.distributions.FloatDistribution
    for role, (down, up, highest) in RANGES.items():
        key, schedule = name_for(method, role), value_for(method, role)
        if isinstance(schedule, Schedule) and not (role == "step_scale" and start):
            start[key] = schedule.value
            space[key] = between(schedule.value * down, min(schedule.value * up, highest), log=True)
    level = LEVEL.search(name := str(value_for(method, "compressor")))
    if compression and level and name.startswith(("qsgd", "bits")):
        start["bits"], space["bits"] = min(int(level[0]), 8), optuna.distributions.IntDistribution(1, 8)
    elif compression and level:
        start["percent"] = float(level[0][:-1]) if level[0].endswith("%") else 5.0
        space["percent"] = between(start["percent"] / 10, min(100, start["percent"] * 8), log=True)
    return start, space


def _shortfall(value: float, target: Target) -> float:
    if describe(target.column).unit == "fraction":
        return 5 * abs(value - target.value)
    return abs(math.log(max(value, 1e-300) / max(target.value, 1e-300)))


def _words(settings: Table) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _trials_table(searches: list[Search], cost: str) -> bytes:
    keys = dict.fromkeys(key for search in searches for trial in search.trials for key in trial.settings)
    rows = [
        [as_text(search.label), *map(trial.settings.get, keys), trial.outcome, trial.steps, trial.value]
        for search in searches
        for trial in search.trials
    ]
    return csv_lines([["method", *keys, "outcome", "steps", cost], *rows])


def _moved(value: Any, old: Path, new: Path, key: str = "") -> Any:
    """The document with its paths made relative to its new folder."""
    if isinstance(value, dict):
        return {name: _moved(part, old, new, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_moved(part, old, new) for part in value]
    if isinstance(value, str) and _is_path(value, key, old) and not value.startswith("~"):
        return Path(os.path.relpath(old.resolve(), new.resolve()), value).as_posix()
    return value


def _is_path(value: str, key: str, folder: Path) -> bool:
    if key in ("init", "optimum"):
        return value.lower() not in ("default", "unit", "solve")
    is_named = value.lower().removesuffix(".t") in NAMED_SETS or key == "topology"
    names_file = key in ("source", "test", "topology") and (not is_named or (folder / value).is_file())
    return names_file or (is_plugin(value) and key not in ("label", "title"))
