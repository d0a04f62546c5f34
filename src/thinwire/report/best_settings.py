"""Keeps only each method's best setting in a sweep."""

import math
from dataclasses import replace

from thinwire.errors import InputError, unknown
from thinwire.report.columns import COSTS, KNOWN, describe, filled_metrics
from thinwire.report.results import BestChoice, Results, Series, median, split_label

ALL = "all"
"""The value of the option `best` that keeps every setting."""


def parse_best(text: str) -> tuple[str, bool]:
    """Return the column that "loss" or "max:my_score" names, and whether more of it is better."""
    prefix, _, rest = text.partition(":")
    direction = prefix.strip().lower()
    if direction in ("max", "min"):
        return rest.strip(), direction == "max"
    column = text.strip()
    return column, describe(column).more_is_better


def keep_best(results: Results, by: str) -> Results:
    """Return the results with one setting of each method: the one with the best median over its seeds' `verdicts`."""
    column, more_is_better = parse_best(by)
    if results.columns:
        _check_column(results, column, has_direction=column != by.strip())

    candidates: dict[str, list[str]] = {}
    for sweep in _sweeps(results):
        if any(has_verdict(series, column) for series in sweep):
            winner = min(sweep, key=lambda series: _median_cost(series, column, more_is_better))
            candidates[winner.label] = [series.label for series in sweep]
        else:  # nothing tells the settings apart, so all are kept
            candidates |= {series.label: [series.label] for series in sweep}

    sites_of = {
        label: [pooled.get("sites", ()) for other in tried for pooled in results.series[other].pooled]
        for label, tried in candidates.items()
    }
    diverged = [label for label, series in results.series.items() if series.diverged]
    methods = {label: method for label, method in results.methods.items() if label in candidates}
    return replace(
        results,
        summary=results.summary | {"methods": methods},
        rows=[row for row in results.rows if row["method"] in candidates],
        choice=BestChoice(column, candidates, sites_of, diverged),
    )


def has_verdict(series: Series, column: str) -> bool:
    """Whether this column can tell the series from others, if only by its having diverged."""
    if series.is_judged_pooled:
        return any(column in pooled for pooled in series.pooled)
    return series.has(column)


def _check_column(results: Results, column: str, has_direction: bool) -> None:
    if column not in results.columns[2:]:  # the first two are the method and the seed
        raise unknown("column to choose the best by", column, [*filled_metrics([results]), *COSTS])
    if not has_direction and column not in KNOWN:
        raise InputError(f"is more of {column} better, or less? Write max:{column} or min:{column}")


def _sweeps(results: Results) -> list[list[Series]]:
    """Group the series of one method whose labels differ only in their swept settings."""
    sweeps: dict[tuple[str, str], list[Series]] = {}
    for label, series in results.series.items():
        method, _ = split_label(label)
        sweeps.setdefault((method, series.name), []).append(series)
    return list(sweeps.values())


def _median_cost(series: Series, column: str, more_is_better: bool) -> float:
    """Return a number that is lower for a better setting. A seed that diverged or has no value ranks last."""
    costs = []
    for value in series.verdicts(column):
        if value is None or math.isnan(value):
            costs.append(math.inf)
        else:
            costs.append(-value if more_is_better else value)
    return float(median(costs)) if costs else math.inf
