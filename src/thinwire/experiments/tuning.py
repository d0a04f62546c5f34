"""Runs `thinwire tune`: a search for each method, and the files that record what they found."""

import logging
import os
import time
from pathlib import Path
from typing import Any

import tomli_w

from thinwire.data import NAMED_SETS
from thinwire.documents import TomlTable
from thinwire.errors import InputError, RunError, unknown
from thinwire.experiments.document import without
from thinwire.experiments.experiment import FORMAT, Experiment
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.search import L2, Goal, Search
from thinwire.experiments.searches import run_searches
from thinwire.experiments.sweeps import swept_methods
from thinwire.metrics.columns import COSTS as COST_COLUMNS
from thinwire.metrics.columns import columns_with, require_column
from thinwire.objectives.problem import NAMED_METRICS
from thinwire.plugins import is_plugin
from thinwire.report import Table, Target
from thinwire.report.best_settings import parse_best
from thinwire.report.columns import describe
from thinwire.spreadsheets import as_text, csv_lines
from thinwire.store.folder import Folder
from thinwire.store.layout import TUNING
from thinwire.training.locks import locked
from thinwire.training.progress import Notes
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

COSTS = {"bytes": "bytes_per_agent", "seconds": "seconds"}
"""For each goal that needs a target, the column that it makes small."""


def tune_experiment(
    experiment: Experiment,
    out: Path,
    seconds: float,
    trials: int | None,
    goal: str | None,
    compression: bool,
    overwrite: bool = False,
    most_at_once: int | None = 1,
) -> Table:
    """Write `out/tuned.toml` and `out/trials.csv`, and return a table of the best settings.

    Args:
        seconds: for all methods, which share them evenly.
        trials: the most for one method.
        compression: whether to search the compressor's level too.
        most_at_once: how many methods' searches may go side by side. None leaves that to the free cores.
    """
    deadline = time.monotonic() + seconds
    aim = _goal_of(experiment, goal)
    _free_folder(out, overwrite)
    instance = make_instance(experiment, experiment.settings.seeds[0])
    instance.check_data()
    if instance.privacy:
        log.warning("ε does not cover the search, which judges by exact results. Tune on made-up or public rows")
    base = experiment.path.parent
    searches = [Search(table, base, instance, aim, compression) for table in swept_methods(experiment.document)]
    searches = _without_repeats(searches)
    notes = Notes(shown=True)  # so that each note is shown once, not at every trial
    with notes.listening(), locked(out, Collectives(), "tune"):
        folder = _free_folder(out, overwrite)  # again, as another search may have had it since
        try:
            # Runs that share the cores would spoil each other's seconds.
            run_searches(searches, experiment, deadline, trials, 1 if aim.cost == "seconds" else most_at_once)
        except KeyboardInterrupt:
            pass  # the user wants the best so far
        except RunError:
            folder.write("trials.csv", _trials_csv(searches, aim))
            raise
        folder.write("trials.csv", _trials_csv(searches, aim))
        if not any(search.trials for search in searches):
            raise RunError("the budget ran out before any trial had ended. Raise --budget")
        if not any(search.best for search in searches):
            raise RunError(
                f"no trial met the goal; see {out / 'trials.csv'}. Raise --budget or steps, or ease the target"
            )
        tuned = {"format": FORMAT} | _tuned_document(experiment, searches, aim)
        folder.write("tuned.toml", tomli_w.dumps(_with_paths_moved(tuned, base, out)).encode())
    return _best_settings(searches, aim)


def _without_repeats(searches: list[Search]) -> list[Search]:
    """Keep the middle one of a sweep over settings that are searched anyway, and take its value out of its label."""
    alike: dict[str, list[Search]] = {}
    for search in searches:
        alike.setdefault(str(search.fixed_settings), []).append(search)
    kept = [group[len(group) // 2] for group in alike.values()]
    labels = [search.fixed_settings.get("label", search.label) for search in kept]
    for search, label in zip(kept, labels, strict=True):
        if label != search.label and labels.count(label) == 1:
            search.relabel(label)
    return kept


def _goal_of(experiment: Experiment, name: str | None) -> Goal:
    target = Target.parse(experiment.report.target) if experiment.report.target else None
    default = "bytes" if target else "loss"
    name = (name or default).strip().lower()
    if name in COSTS and not target:
        raise InputError(f"the goal {name} needs a target to reach, such as --target 'accuracy>=0.9'")
    if name in COSTS:
        return Goal(COSTS[name], target)

    column, more_is_better = parse_best(name)
    model = experiment.model
    measured = [each for each in columns_with(model.metrics, model.optimum is not None) if each not in COST_COLUMNS]
    if column not in measured[2:] and column.removeprefix("test_") not in NAMED_METRICS:
        raise unknown("goal", column, [*COSTS, *measured[2:]])
    require_column("--goal", column, measured)
    # The training loss includes the penalty, and so would always ask for the least.
    judges_predictions = column.removeprefix("test_") in ("accuracy", *model.metrics) or column == "test_loss"
    return Goal(column, None, more_is_better, searches_l2=model.l2 > 0 and judges_predictions)


def _tuned_document(experiment: Experiment, searches: list[Search], goal: Goal) -> TomlTable:
    """Return the experiment with the best settings. Methods whose best `l2` differs get a case for each value."""
    by_l2: dict[float, list[TomlTable]] = {}
    for search in searches:
        l2 = search.best.settings[L2] if goal.searches_l2 and search.best else experiment.model.l2
        by_l2.setdefault(l2, []).append(search.tuned_table())
    document = experiment.document
    if len(by_l2) > 1:
        cases = [
            {"name": f"case-{number}", "model": {"l2": l2}, "method": tables}
            for number, (l2, tables) in enumerate(by_l2.items(), 1)
        ]
        return without(document, "method") | {"case": cases}
    ((l2, tables),) = by_l2.items()
    model = document["model"] | {"l2": l2} if goal.searches_l2 else document["model"]
    return document | {"model": model, "method": tables}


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
    key = key.removeprefix("case.")
    if key in ("model.init", "model.optimum"):
        return value.lower() not in ("default", "unit", "solve")
    if key in ("data.source", "data.test"):
        return value.lower().removesuffix(".t") not in NAMED_SETS or (folder / value).is_file()
    if key == "network.topology":
        return (folder / value).is_file()
    may_name_code = key in ("model.name", "model.loss") or (key.startswith("method.") and key != "method.label")
    return may_name_code and is_plugin(value)
