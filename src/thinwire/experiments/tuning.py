"""Runs `thinwire tune`: a search for each method, and the files that record what they found."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import tomli_w

from thinwire.data import NAMED_SETS
from thinwire.errors import InputError, RunError, unknown
from thinwire.experiments.experiment import FORMAT, Experiment
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.search import Goal, Search
from thinwire.experiments.sweeps import swept_methods
from thinwire.plugins import is_plugin
from thinwire.report import Table, Target
from thinwire.report.columns import describe
from thinwire.spreadsheets import as_text, csv_lines
from thinwire.store.folder import Folder
from thinwire.store.layout import TUNING
from thinwire.training.locks import locked
from thinwire.training.progress import Notes
from thinwire.transport.collectives import Collectives

COSTS = {"loss": "loss", "bytes": "bytes_per_agent", "seconds": "seconds"}
"""For each goal, the column that it makes small."""


def tune_experiment(
    experiment: Experiment,
    out: Path,
    seconds: float,
    trials: int | None,
    goal: str | None,
    compression: bool,
    overwrite: bool = False,
) -> Table:
    """Write `out/tuned.toml` and `out/trials.csv`, and return a table of the best settings.

    Args:
        seconds: for all methods, which share them evenly.
        trials: the most for one method.
        compression: whether to search the compressor's level too.
    """
    deadline = time.monotonic() + seconds
    aim = _goal_of(experiment, goal)
    _free_folder(out, overwrite)
    instance = make_instance(experiment, experiment.settings.seeds[0])
    instance.check_data()
    base = experiment.path.parent
    searches = [Search(table, base, instance, aim, compression) for table in swept_methods(experiment.document)]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    notes = Notes(shown=True)  # so that each note is shown once, not at every trial
    with notes.listening(), locked(out, Collectives(), "tune"):
        folder = _free_folder(out, overwrite)  # again, as another search may have had it since
        with suppress(KeyboardInterrupt):  # keep what has been found
            for done, search in enumerate(searches):
                now = time.monotonic()
                search.run(now + (deadline - now) / (len(searches) - done), trials)
        folder.write("trials.csv", _trials_csv(searches, aim))
        if not any(search.best for search in searches):
            raise RunError(
                f"no trial met the goal; see {out / 'trials.csv'}. Raise --budget or steps, or ease the target"
            )
        tuned = {"format": FORMAT} | experiment.document | {"method": [search.tuned_table() for search in searches]}
        folder.write("tuned.toml", tomli_w.dumps(_with_paths_moved(tuned, base, out)).encode())
    return _best_settings(searches, aim)


def _goal_of(experiment: Experiment, name: str | None) -> Goal:
    target = Target.parse(experiment.report.target) if experiment.report.target else None
    default = "bytes" if target else "loss"
    name = (name or default).lower()
    if name not in COSTS:
        raise unknown("goal", name, COSTS)
    if name == "loss":
        return Goal(COSTS[name], target=None)
    if not target:
        raise InputError(f"the goal {name} needs a target to reach, such as --target 'accuracy>=0.9'")
    return Goal(COSTS[name], target)


def _free_folder(out: Path, overwrite: bool) -> Folder:
    folder = Folder(out)
    if not overwrite:
        folder.require_unused(TUNING)
    folder.require_free(TUNING)
    return folder


def _best_settings(searches: list[Search], goal: Goal) -> Table:
    cost = describe(goal.cost)
    rows = []
    for search in searches:
        best = search.best
        found = [cost.format(best.cost), best.settings_text] if best else ["not reached", "unchanged"]
        rows.append([search.label, str(len(search.trials)), *found])
    return Table("Best settings", ["Method", "Trials", cost.heading, "Settings"], rows)


def _trials_csv(searches: list[Search], goal: Goal) -> bytes:
    trials = [(search.label, trial) for search in searches for trial in search.trials]
    keys = list(dict.fromkeys(key for _, trial in trials for key in trial.settings))
    rows: list[list[Any]] = [["method", *keys, "outcome", "steps", goal.cost]]
    for label, trial in trials:
        settings = [trial.settings.get(key) for key in keys]
        rows.append([as_text(label), *settings, trial.outcome, trial.steps, trial.cost])
    return csv_lines(rows)


def _with_paths_moved(value: Any, old: Path, new: Path, key: str = "") -> Any:
    """Return a document whose paths lead to the same files from the folder `new` as they did from `old`.

    `key` is the dotted key at which `value` stands, without the places in lists.
    """
    if isinstance(value, dict):
        return {name: _with_paths_moved(part, old, new, f"{key}.{name}".lstrip(".")) for name, part in value.items()}
    if isinstance(value, list):
        return [_with_paths_moved(part, old, new, key) for part in value]
    if isinstance(value, str) and _is_path(value, key, old) and not value.startswith("~"):
        return Path(os.path.relpath(old.resolve(), new.resolve()), value).as_posix()
    return value


def _is_path(value: str, key: str, folder: Path) -> bool:
    if key in ("model.init", "model.optimum"):
        return value.lower() not in ("default", "unit", "solve")
    if key in ("data.source", "data.test"):
        return value.lower().removesuffix(".t") not in NAMED_SETS or (folder / value).is_file()
    if key == "network.topology":
        return (folder / value).is_file()
    may_name_code = key in ("model.name", "model.loss") or (key.startswith("method.") and key != "method.label")
    return may_name_code and is_plugin(value)
