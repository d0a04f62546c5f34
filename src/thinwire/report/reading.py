"""Reads results folders for a report, and finds the model file that a folder stands for."""

import logging
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import InputError
from thinwire.report.best_settings import ALL, keep_best
from thinwire.report.results import Results
from thinwire.store.events import read_events
from thinwire.store.layout import EVENTS, METRICS, SUMMARY, model_name
from thinwire.store.metrics import read_metrics
from thinwire.store.summary import find_summary, read_summary

log = logging.getLogger("thinwire")

MAX_CASES_NAMED = 20
"""The most cases that a message lists."""


def read_results(folder: Path, best: str | None = None) -> Results:
    """Read a folder that `thinwire run` wrote, or is still writing.

    `best` keeps only each method's best setting, by that column. Before a column of your own, put `max:` or `min:`.
    """
    folder = Path(folder)
    if not (folder / SUMMARY).exists() and (cases := subfolders_with(folder, SUMMARY)):
        raise InputError(f"{folder} holds several runs. Name one: {list_cases(cases)}")
    summary = read_summary(folder)
    settings = summary.get("settings") or {}
    has_link_events = settings.get("site") and (folder / EVENTS).exists()
    results = Results(folder, summary, read_metrics(folder), read_events(folder) if has_link_events else ())
    if best in (None, "", ALL):
        return results
    return keep_best(results, str(best))


def read_for_report(folders: Sequence[Path], best: str | None) -> list[Results]:
    """Read each folder once, and put a sweep's cases in its order. `best` defaults to the first folder's setting."""
    if not folders:
        raise InputError("a report needs at least one results folder")
    distinct = {Path(folder).resolve(): folder for folder in folders}
    results = [read_results(folder) for folder in distinct.values()]

    have_one_parent = len({path.parent for path in distinct}) == 1
    if have_one_parent and all(result.sweep for result in results):
        results.sort(key=lambda result: result.sweep["place"])

    best = best or results[0].report_settings.get("best")
    if not best or best == ALL:
        return results
    return [keep_best(result, best) for result in results]


def results_folders(folder: Path) -> list[Path]:
    """Return the folders of a sweep's cases, or the folder itself if it is not that of a sweep."""
    if (folder / METRICS).exists():
        return [folder]
    return subfolders_with(folder, METRICS) or [folder]


def model_file(path: Path) -> Path:
    """Return the path itself, or for a results folder its first model among the methods that its report shows."""
    if not path.is_dir():
        return path
    models = _models_in_report(path) or sorted(path.glob(model_name("*")))
    if not models:
        if cases := subfolders_with(path, "models"):
            raise InputError(f"{path} holds no model. Name one of its cases: {list_cases(cases)}")
        raise InputError(f"{path} holds no model. A run writes one as it ends or stops")
    if len(models) > 1:
        log.warning("taking %s, the first of %d models. For another, name its file", models[0], len(models))
    return models[0]


def _models_in_report(folder: Path) -> list[Path]:
    """List the models that the summary names. If the report keeps only the best settings, so does this.

    A site's model from training alone is listed only if there is no other kind.
    """
    results = Results(folder, find_summary(folder), rows=[])
    if best := results.report_settings.get("best"):
        results = read_results(folder, best)
    together = [series for series in results.series.values() if not series.trains_alone]
    runs = [(series.label, run) for series in together or results.series.values() for run in series.runs]
    for label, run in runs:
        if run.get("model"):
            break
        if run.get("status") == "missed":
            raise InputError(
                f"this site missed the end of {label!r}, and lacks its model. Fetch that from a neighbour's models/, "
                "and name the file in place of this folder"
            )
    return [folder / run["model"] for _, run in runs if run.get("model")]


def subfolders_with(folder: Path, name: str) -> list[Path]:
    """Return the subfolders that hold a file or folder of this name."""
    return sorted(path.parent for path in folder.glob(f"*/{name}"))


def list_cases(folders: Sequence[Path]) -> str:
    """List the folders' names for a message."""
    return ", ".join(folder.name for folder in folders[:MAX_CASES_NAMED])
