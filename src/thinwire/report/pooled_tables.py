"""The tables about each run's final model: over all sites' rows, at each site, and what a site gains from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from thinwire.report.columns import Column, describe
from thinwire.report.number_formats import Unit
from thinwire.report.results import LabelledSeries, Results, Series, all_series, assessment_of, median, series_by_label
from thinwire.report.table import RowValues, Table, median_remark, numeric_table

MAX_METHODS_ASSESSED = 12
MAX_METRICS = 4
GAIN_METRICS = ("accuracy", "auc", "rmse")
INTERVAL = "_interval"

Scores = Mapping[str, Any]
"""One model's metrics on some rows, by column."""


def is_about_sites(results: Sequence[Results]) -> bool:
    """Whether the agents are real or simulated institutions, whose results are then shown in the terminal too."""
    trains_alone = any(series.trains_alone for series in series_by_label(results).values())
    return trains_alone or any(result.site or result.data.get("sites") for result in results)


def consortium_tables(results: Sequence[Results]) -> list[Table]:
    """Return the results over all sites, and each site's gain over training alone, as far as there are any."""
    return [table for table in (_pooled_table(results), _gains_table(results)) if table]


def assessment_tables(results: Sequence[Results]) -> list[Table]:
    """Return the confusion matrix and each agent's result, for the final model of each method's first seed.

    A large sweep gets none.
    """
    methods = all_series(results)
    if len(methods) > MAX_METHODS_ASSESSED:
        return []
    found = []
    if not is_about_sites(results) and (pooled := _pooled_table(results)) and "95% interval" in pooled.header:
        found.append(replace(pooled, name=""))
    for label, series, result in methods:
        run = next(filter(assessment_of, series.runs), None)
        if run is None:
            continue
        run_label = series.label_of_run(run, label)
        assessment = assessment_of(run)
        if assessment.get("confusion"):
            found.append(_confusion_table(run_label, assessment, result))
        if assessment.get("sites"):
            found.append(_per_site_table(run_label, assessment, result))
    return found


# Over all sites.


def _pooled_table(results: Sequence[Results]) -> Table | None:
    methods = {label: series for label, series in series_by_label(results).items() if series.pooled}
    everything = [pooled for series in methods.values() for pooled in series.pooled]
    if not everything:
        return None
    prefix = "test_" if any("test_rows" in pooled for pooled in everything) else ""
    keys = dict.fromkeys(key for pooled in everything for key in pooled if key not in ("sites", "assessment"))
    of_those_rows = [key for key in keys if key.startswith(prefix) and not key.endswith(INTERVAL)]
    metrics = [key for key in of_those_rows if key not in (f"{prefix}rows", f"{prefix}loss")]
    metrics = [*metrics, f"{prefix}loss"][:MAX_METRICS]

    columns = {"sites": _count("Sites"), f"{prefix}rows": _count("Test rows" if prefix else "Rows")}
    columns |= {metric: describe(metric) for metric in metrics}
    if not any("sites" in pooled for pooled in everything):
        del columns["sites"]
    rows = []
    for label, series in methods.items():
        fewest_sites = min(len(pooled.get("sites", ())) for pooled in series.pooled)  # a median could hide a loss
        rows.append(({"Method": label}, [pooled | {"sites": fewest_sites or None} for pooled in series.pooled]))
    return _table_with_intervals("pooled", f"Results over all sites{median_remark(methods)}", columns, rows)


def _table_with_intervals(
    name: str, title: str, columns: Mapping[str, Column], rows: Sequence[tuple[dict[str, str], Sequence[Scores]]]
) -> Table:
    """Build a table from each row's words and each of its seeds' scores. An interval follows its metric."""
    values = [RowValues(texts, {key: _values(seeds, key) for key in columns}) for texts, seeds in rows]
    table = numeric_table(name, title, columns, values)
    for place, (key, column) in reversed(list(enumerate(columns.items(), table.text_columns + 1))):
        all_ends = [_values(seeds, key + INTERVAL) for _, seeds in rows]
        if not any(all_ends):
            continue
        table.header.insert(place, "95% interval")
        write = "{:.1%}".format if column.unit == "fraction" else "{:.3f}".format
        for index, ends in enumerate(all_ends):
            low, high = median(ends).tolist() if ends else (None, None)
            table.rows[index].insert(place, f"{write(low)} to {write(high)}" if ends else "")
            table.spreads[index].insert(place, "")
            table.records[index] |= {f"{key}_low": low, f"{key}_high": high}
    return table


def _values(seeds: Sequence[Scores], key: str) -> list[Any]:
    return [scores[key] for scores in seeds if scores.get(key) is not None]


def _count(heading: str) -> Column:
    return Column(heading, heading, "count")


# What each site gains.


class _Pair(NamedTuple):
    """One site's results for one seed."""

    site: str
    alone: Scores
    together: Scores


def _gains_table(results: Sequence[Results]) -> Table | None:
    """Compare each method with each one that trains alone. A large sweep gets no table, so set `report.best`."""
    methods = all_series(results)
    comparisons = [(alone, together) for together in methods for alone in _baselines_for(together, methods)]
    if len(comparisons) > MAX_METHODS_ASSESSED:
        return None
    names_baseline = len({together.label for _, together in comparisons}) < len(comparisons)
    by_row: dict[tuple[str, str, str], list[_Pair]] = {}
    for alone, together in comparisons:
        for pair in _pairs(alone.series, together):
            by_row.setdefault((together.label, alone.label, pair.site), []).append(pair)

    all_pairs = [pair for pairs in by_row.values() for pair in pairs]
    metrics = [name for name in GAIN_METRICS if any(name in pair.alone for pair in all_pairs)]
    if not metrics:
        return None
    rows = []
    for (method, baseline, site), pairs in by_row.items():
        texts = {"Site": site, "Method": method} | ({"Against": baseline} if names_baseline else {})
        rows.append(RowValues(texts, _gain_numbers(pairs, metrics)))
    title = f"What each site gains over training alone, on its test rows{median_remark(series_by_label(results))}"
    return numeric_table("gains", title, _gain_columns(metrics), rows)


def _baselines_for(together: LabelledSeries, methods: Sequence[LabelledSeries]) -> list[LabelledSeries]:
    """Return the methods that train alone in the same folder, or else those of other cases that have the same data."""
    if together.series.trains_alone:
        return []
    alone = [method for method in methods if method.series.trains_alone]
    in_same_folder = [method for method in alone if method.results is together.results]
    return in_same_folder or [method for method in alone if _data_of(method) == _data_of(together)]


def _data_of(method: LabelledSeries) -> list[Any]:
    results = method.results
    return [results.settings.get("data"), results.data.get("sizes"), results.folder.resolve().parent]


def _pairs(alone: Series, together: LabelledSeries) -> Iterator[_Pair]:
    """Yield the two models' results on the same test rows, for each site and seed that has both."""
    together_by_seed = {run.get("seed"): run for run in together.series.runs}
    for run in alone.runs:
        own = assessment_of(run)
        common_run = together_by_seed.get(run.get("seed"), {})
        common = assessment_of(common_run)
        if own.get("site_rows") != "test" or not common:
            continue
        by_agent = {scores["agent"]: scores for scores in common.get("sites", ())}
        for scores in own["sites"]:
            name = _site_name(scores, together.results)
            if common.get("site_rows") != "test":  # all have one test set, so the pooled result is each site's
                pooled = common_run.get("pooled") or {}
                yield _Pair(name, scores, {metric: pooled.get(f"test_{metric}") for metric in GAIN_METRICS})
            elif scores["agent"] in by_agent:
                yield _Pair(name, scores, by_agent[scores["agent"]])


def _gain_numbers(pairs: Sequence[_Pair], metrics: Sequence[str]) -> dict[str, list[float]]:
    numbers = {"rows": _values([pair.alone for pair in pairs], "rows")}
    for metric in metrics:
        both = [(pair.alone.get(metric), pair.together.get(metric)) for pair in pairs]
        measured = [(alone, together) for alone, together in both if alone is not None and together is not None]
        sign = 1 if describe(metric).more_is_better else -1
        numbers[f"{metric}_alone"] = [alone for alone, _ in measured]
        numbers[f"{metric}_together"] = [together for _, together in measured]
        numbers[f"{metric}_gain"] = [sign * (together - alone) for alone, together in measured]
    return numbers


def _gain_columns(metrics: Sequence[str]) -> dict[str, Column]:
    columns = {"rows": _count("Rows")}
    for metric in metrics:
        column = _per_site_column(metric)
        change: Unit = "change of fraction" if column.unit == "fraction" else "change"
        columns[f"{metric}_alone"] = replace(column, heading=f"{column.heading} alone")
        columns[f"{metric}_together"] = replace(column, heading="Together")
        columns[f"{metric}_gain"] = replace(column, heading="Gain", unit=change)
    return columns


# One final model.


def _confusion_table(run_label: str, assessment: dict[str, Any], results: Results) -> Table:
    header = ["True class"]
    rows = []
    for index, counts in enumerate(assessment["confusion"]):
        name = results.class_name(index)
        header.append(f"Predicted {name}")
        rows.append([name, *(f"{count:,}" for count in counts)])
    return Table(f"Confusion matrix of {run_label}, on {assessment.get('rows')} rows", header, rows)


def _per_site_table(run_label: str, assessment: dict[str, Any], results: Results) -> Table:
    keys = dict.fromkeys(key for scores in assessment["sites"] for key in scores)
    columns = {key: _per_site_column(key) for key in keys if key not in ("agent", "site") and INTERVAL not in key}
    rows = [({"Site": _site_name(scores, results)}, [scores]) for scores in assessment["sites"]]
    title = f"The final model of {run_label} on each site's {assessment.get('site_rows')} rows"
    return _table_with_intervals("", title, columns, rows)


def _site_name(scores: Scores, results: Results) -> str:
    """Return the name of the site that these scores are from. Those of version 0.2 do not say it."""
    names = dict(enumerate(results.data.get("sites") or ()))
    return scores.get("site") or results.site or names.get(scores["agent"], f"agent {scores['agent']}")


def _per_site_column(key: str) -> Column:
    """Head a column without the word "Training", as the table's title says which rows it is about."""
    if key == "rows":
        return _count("Rows")
    column = describe(key)
    heading = column.title.removeprefix("Training ")
    return replace(column, heading=heading[:1].upper() + heading[1:])
