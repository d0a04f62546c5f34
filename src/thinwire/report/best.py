"""Keeping only each method's best setting in a sweep."""

import math
from dataclasses import replace

from thinwire.errors import InputError, unknown
from thinwire.report.columns import COSTS, KNOWN, describe, filled_metrics
from thinwire.report.results import Choice, Results, Series, median, split_label

ALL = "all"


def parse_best(text: str) -> tuple[str, bool]:
    """The column, and whether more of it is better."""
    direction, _, rest = text.partition(":")
    if direction.strip().lower() in ("max", "min"):
        return rest.strip(), direction.strip().lower() == "max"
    return text.strip(), describe(text.strip()).more_is_better


def keep_best(results: Results, by: str) -> Results:
    """Methods are compared by the median of their seeds' last rows. A diverged seed ranks last."""
    column, more_is_better = parse_best(by)
    if results.columns and column not in results.columns[2:]:
        raise unknown("column to choose the best by", column, [*filled_metrics([results]), *COSTS])
    if results.columns and column == by.strip() and column not in KNOWN:
        raise InputError(f"is more of {column} better, or less? Write max:{column} or min:{column}")

    def cost(series: Series) -> float:
        diverged = {run.get("seed") for run in series.runs if run.get("status") == "diverged"}
        lasts = [None if rows[-1]["seed"] in diverged else rows[-1].get(column) for rows in series.seeds]
        costs = [math.inf if last is None or math.isnan(last) else -last if more_is_better else last for last in lasts]
        return float(median(costs or [math.inf]))

    sweeps: dict[tuple[str, str], list[Series]] = {}
    for label, series in results.series.items():
        sweeps.setdefault((split_label(label)[0], series.name), []).append(series)
    among: dict[str, list[str]] = {}
    for sweep in sweeps.values():
        if any(series.has(column) for series in sweep):
            among[min(sweep, key=cost).label] = [series.label for series in sweep]
        else:  # nothing tells them apart
            among |= {series.label: [series.label] for series in sweep}
    methods = {label: about for label, about in results.summary["methods"].items() if label in among}
    rows = [row for row in results.rows if row["method"] in among]
    return replace(results, summary=results.summary | {"methods": methods}, rows=rows, choice=Choice(column, among))
