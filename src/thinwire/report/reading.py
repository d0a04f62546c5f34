"""Reads results folders for a report, and finds the model that a folder stands for."""

import logging
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import InputError
from thinwire.report.best import ALL, keep_best
from thinwire.report.results import Results
from thinwire.store.events import read_events
from thinwire.store.layout import EVENTS, SUMMARY
from thinwire.store.metrics import read_metrics
from thinwire.store.summary import find_summary, read_summary

log = logging.getLogger("thinwire")

MOST_NAMED = 20
"""The most cases that an error lists."""


def read_results(folder: Path, best: str | None = None) -> Results:
    """Read a folder that `thinwire run` wrote, or is still writing.

    `best` keeps only each method's best setting, by that column. Before a column of your own, put `max:` or `min:`.
    """
    folder = Path(folder)
    if not (folder / SUMMARY).exists() and (cases := _cases_with(folder, SUMMARY)):
        raise InputError(f"{folder} holds several runs. Name one: {cases}")
    summary = read_summary(folder)
    is_site = (summary.get("settings") or {}).get("site") and (folder / EVENTS).exists()
    results = Results(folder, summary, read_metrics(folder), read_events(folder) if is_site else ())
    return results if best in (None, "", ALL) else keep_best(results, str(best))


def read_for_report(folders: Sequence[Path], best: str | None) -> list[Results]:
    """Read each folder once, and put a sweep's cases in its order. `best` defaults to the first one's setting."""
    if not folders:
        raise InputError("a report needs at least one results folder")
    distinct = {Path(folder).resolve(): folder for folder in folders}
    results = [read_results(folder) for folder in distinct.values()]
    have_one_parent = len({path.parent for path in distinct}) == 1
    if have_one_parent and all(result.sweep for result in results):
        results.sort(key=lambda result: result.sweep["place"])
    best = best or results[0].report_settings.get("best")
    return [keep_best(result, best) for result in results] if best and best != ALL else results


def model_file(path: Path) -> Path:
    """Return the path itself, or for a results folder its first model among the methods that its report shows."""
    if not path.is_dir():
        return path
    summary = find_summary(path)
    if best := ((summary.get("settings") or {}).get("report") or {}).get("best"):
        summary = read_results(path, best).summary
    runs = [run for method in summary.get("methods", {}).values() for run in method["runs"]]
    models = [path / run["model"] for run in runs if run.get("model")] or sorted(path.glob("models/*.safetensors"))
    if not models:
        cases = _cases_with(path, "models")
        hint = f"Name one of its cases: {cases}" if cases else "A run writes one as it ends or stops"
        raise InputError(f"{path} holds no model. {hint}")
    if len(models) > 1:
        log.warning("taking %s, the first of %d models. For another, name its file", models[0], len(models))
    return models[0]


def _cases_with(folder: Path, name: str) -> str:
    """List the subfolders that hold this file or folder."""
    cases = sorted(path.parent.name for path in folder.glob(f"*/{name}"))
    return ", ".join(cases[:MOST_NAMED])
