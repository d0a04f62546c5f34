"""A final model's confusion matrix, and its result at each site."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from thinwire.report.columns import Column, describe
from thinwire.report.results import Results, owned_series
from thinwire.report.table import Entry, Table, numeric_table

MOST_ASSESSED = 12


def assessment_tables(results: Sequence[Results]) -> list[Table]:
    """Of each method's first seed. There are none for a large sweep."""
    methods, found = owned_series(results), list[Table]()
    for label, series, result in methods if len(methods) <= MOST_ASSESSED else ():
        for run in [run for run in series.runs if run.get("assessment")][:1]:
            who = f"{label}, seed {run.get('seed')}" if len(series.runs) > 1 else label
            found += _tables(who, run["assessment"], result)
    return found


def class_name(results: Results, place: int) -> str:
    classes = (results.summary.get("data") or {}).get("classes") or ()
    return str(classes[place] if place < len(classes) else place)


def _tables(who: str, assessment: dict[str, Any], results: Results) -> Iterator[Table]:
    if confusion := assessment.get("confusion"):
        names = [class_name(results, place) for place in range(len(confusion))]
        rows = [[name, *(f"{count:,}" for count in counts)] for name, counts in zip(names, confusion, strict=True)]
        title = f"Confusion matrix of {who}, on {assessment.get('rows')} rows"
        yield Table(title, ["True class", *(f"Predicted {name}" for name in names)], rows)
    if sites := assessment.get("sites"):
        known = dict(enumerate((results.summary.get("data") or {}).get("sites") or ()))
        columns = {key: _at_a_site(key) for site in sites for key in site if key != "agent"}
        entries = [
            Entry(
                {"Site": results.site or known.get(site["agent"], f"agent {site['agent']}")},
                {key: [value] for key, value in site.items()},
            )
            for site in sites
        ]
        title = f"The final model of {who} on each site's {assessment.get('site_rows')} rows"
        yield numeric_table("", title, columns, entries)


def _at_a_site(key: str) -> Column:
    """The table's title says which rows it is about."""
    column = Column("rows", "rows", "count") if key == "rows" else describe(key)
    heading = column.title.removeprefix("Training ")
    return replace(column, heading=heading[:1].upper() + heading[1:])
