"""The report's tables, as plain text for both the terminal and the page."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from thinwire.errors import unknown
from thinwire.report.columns import describe, filled_metrics, format_seconds
from thinwire.report.link import Link
from thinwire.report.results import Results, Row, Series, folder_names, labelled_series, median
from thinwire.report.target import Target

# The first that is filled of each group, so that the table fits a terminal.
HEADLINE_METRICS = (
    ("loss", "local_loss"),
    ("test_accuracy", "local_test_accuracy", "accuracy"),
    ("worst_test_accuracy", "worst_accuracy"),
    ("average_gradient", "grad_norm"),
    ("consensus_gap",),
)
MOST_EVENTS = 200


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Sequence[Results], target: Target | None = None, link: Link | None = None) -> list[Table]:
    """The final results; the cost of the target, or of the whole run on the link; and any comparison and verdicts.

    `target` and `link` default to the `[report]` settings of the first results.
    """
    columns = dict.fromkeys(column for result in results for column in result.columns)
    if target and columns and target.column not in columns:
        raise unknown("target metric", target.column, filled_metrics(results))
    saved = (results[0].summary.get("settings") or {}).get("report") or {}
    if target is None and saved.get("target"):
        target = Target.parse(saved["target"])
    if link is None and saved.get("bandwidth"):
        link = Link.parse(saved["bandwidth"], saved.get("latency"))

    methods = labelled_series(results)
    found = [_final_table("Final results", methods, _headline_columns(results))]
    if target:
        found.append(_target_table(methods, target, link))
    elif link:
        found.append(_link_table(methods, link))
    return found + findings_tables(results)


def findings_tables(results: Sequence[Results]) -> list[Table]:
    """What a paper's experiment found. Each of its cases holds a copy."""
    found = []
    for saved in filter(None, (result.summary.get("comparison") for result in results)):
        if (comparison := Table(saved["title"], saved["header"], saved["rows"])) not in found:
            found.append(comparison)
    if any(result.summary.get("verdicts") for result in results):
        found.append(_verdict_table(results))
    return found


def other_final_values(results: Sequence[Results]) -> Table:
    """The columns that the first table has no room for."""
    methods, shown = labelled_series(results), _headline_columns(results)
    costs = [
        column
        for column in ("samples_per_agent", "bytes_down_per_agent", "rounds")
        if any(series.final(column) for series in methods.values())
    ]
    metrics = [column for column in filled_metrics(results) if column not in shown]
    return _final_table("Other final values", methods, costs + metrics)


def link_events_table(results: Results) -> Table | None:
    events = results.link_events
    title = "Links" + f", the last {MOST_EVENTS} of {len(events):,} events" * (len(events) > MOST_EVENTS)
    rows = [
        [event.time.partition(".")[0].replace("T", " "), f"{event.step:,}", *event[2:]]
        for event in events[-MOST_EVENTS:]
    ]
    return Table(title, ["Time (UTC)", "Step", "Neighbour", "Event", "Cause"], rows) if rows else None


def _headline_columns(results: Sequence[Results]) -> list[str]:
    filled = filled_metrics(results)
    groups = ([column for column in group if column in filled] for group in HEADLINE_METRICS)
    return ["step", "bytes_per_agent", "seconds", *(group[0] for group in groups if group)]


def _final_table(title: str, methods: dict[str, Series], columns: list[str]) -> Table:
    rows = [
        [_with_status(label, series), *(describe(column).format(series.final(column)) for column in columns)]
        for label, series in methods.items()
    ]
    return Table(title + _over_seeds(methods), ["Method", *(describe(column).heading for column in columns)], rows)


def _with_status(label: str, series: Series) -> str:
    unfinished = Counter(run["status"] for run in series.runs if run.get("status") not in ("finished", None))
    total = len(series.runs)
    remarks = [status if count == total else f"{count} of {total} {status}" for status, count in unfinished.items()]
    return f"{label} ({', '.join(remarks)})" if remarks else label


def _over_seeds(methods: dict[str, Series]) -> str:
    counts = {len(series.seeds) for series in methods.values() if series.seeds}
    if counts <= {1}:
        return ""
    return f", median of {counts.pop()} seeds" if len(counts) == 1 else ", median over seeds"


def _target_table(methods: dict[str, Series], target: Target, link: Link | None) -> Table:
    costs = ["step", "bytes_per_agent", "samples_per_agent", "seconds"]
    header = ["Method", "Reached", *(describe(cost).heading for cost in costs), *(["On the link"] if link else [])]
    rows = []
    for label, series in methods.items():
        firsts = [target.first(rows) for rows in series.seeds]
        reached = sum(first is not None for first in firsts)
        count = f"{reached} of {len(firsts)}" if len(firsts) > 1 else "yes" if reached else "no"
        if not series.has(target.column):
            cells = ["not measured"]
        elif 2 * reached <= len(firsts):
            cells = [count, "not reached"]
        else:
            cells = [count, *(_median_cell(firsts, cost) for cost in costs)]
            if link:
                cells.append(format_seconds(_median_cost(firsts, _timing(link, series))))
        rows.append([label, *cells, *[""] * (len(header) - 1 - len(cells))])
    on_link = f"; link of {link}" if link else ""
    return Table(f"Cost per agent to reach {target}{_over_seeds(methods)}{on_link}", header, rows)


def _timing(link: Link, series: Series) -> Callable[[Row], float]:
    return partial(link.seconds, neighbours=series.neighbours)


def _median_cost(firsts: Sequence[Row | None], cost: Callable[[Row], float]) -> float:
    """A seed that never got there costs more than any that did; leaving it out would flatter the method."""
    return float(median([math.inf if row is None else cost(row) for row in firsts]))


def _median_cell(firsts: Sequence[Row | None], column: str) -> str:
    if any(row is not None and row.get(column) is None for row in firsts):
        return ""
    return describe(column).format(_median_cost(firsts, lambda row: row[column]))


def _link_table(methods: dict[str, Series], link: Link) -> Table:
    costs = ["step", "bytes_per_agent", "rounds", "seconds"]
    table = _final_table(f"The whole run on a link of {link}", methods, costs)
    table.header.append("On the link")
    for cells, series in zip(table.rows, methods.values(), strict=True):
        lasts = [rows[-1] for rows in series.seeds]
        cells.append(format_seconds(_median_cost(lasts, _timing(link, series))) if lasts else "")
    return table


def _verdict_table(results: Sequence[Results]) -> Table:
    rows = [
        [
            verdict["claim"] + (f" ({folder})" if len(results) > 1 else ""),
            verdict["measured"],
            {True: "holds", False: "does not hold", None: "undecided"}[verdict["holds"]],
        ]
        for result, folder in zip(results, folder_names(results), strict=True)
        for verdict in result.summary.get("verdicts") or []
    ]
    return Table("Verdicts", ["Claim", "Measured", "Verdict"], rows)
