"""The report's tables, as plain text for both the terminal and the page."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

from thinwire.errors import unknown
from thinwire.report.columns import ON_REQUEST, Column, describe, filled_metrics
from thinwire.report.link import Link
from thinwire.report.results import Results, Row, Series, folder_names, labelled_series, split_label
from thinwire.report.table import Entry, Table, numeric_table
from thinwire.report.target import Target

# The first that is filled of each group, so that the table fits a terminal.
HEADLINE_METRICS = (
    ("loss", "local_loss"),
    ("test_accuracy", "local_test_accuracy", "accuracy"),
    ("worst_test_accuracy", "worst_accuracy"),
    ("average_gradient", "grad_norm"),
    ("consensus_gap",),
)
MOST_HEADLINES, MOST_REQUESTED = 5, 3
MOST_EVENTS = 200
ON_THE_LINK = {"seconds_on_link": Column("On the link", "On the link", "seconds")}


def tables(results: Sequence[Results], target: Target | None = None, link: Link | None = None) -> list[Table]:
    """The final results; the cost of the target, or of the whole run on the link; any best settings; any findings.

    `target` and `link` default to the `[report]` settings of the first results.
    """
    columns = dict.fromkeys(column for result in results for column in result.columns)
    if target and columns and target.column not in columns:
        raise unknown("target metric", target.column, filled_metrics(results))
    saved = results[0].report_settings
    if target is None and (text := saved.get("target")):
        target = Target.parse(text)
    if link is None and (text := saved.get("bandwidth")):
        link = Link.parse(text, saved.get("latency"))

    methods = labelled_series(results)
    found = [_final_table("final", "Final results", methods, _headline_columns(results))]
    if target:
        found.append(_target_table(methods, target, link))
    elif link:
        found.append(_link_table(methods, link))
    if choice := results[0].choice:
        found.append(_best_table(results, choice.column))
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
    return _final_table("other", "Other final values", methods, costs + metrics)


def link_events_table(results: Results) -> Table | None:
    events = results.link_events
    title = "Links" + f", the last {MOST_EVENTS} of {len(events):,} events" * (len(events) > MOST_EVENTS)
    rows = [
        [event.time.partition(".")[0].replace("T", " "), f"{event.step:,}", *event[2:]]
        for event in events[-MOST_EVENTS:]
    ]
    return Table(title, ["Time (UTC)", "Step", "Neighbour", "Event", "Cause"], rows) if rows else None


def _headline_columns(results: Sequence[Results]) -> list[str]:
    """What was asked for by name comes after the loss and the accuracy, on test rows if there are any."""
    filled = filled_metrics(results)
    usual = [group[0] for names in HEADLINE_METRICS if (group := [name for name in names if name in filled])]
    asked = [name for name in filled if name in ON_REQUEST and f"test_{name}" not in filled][:MOST_REQUESTED]
    return ["step", "bytes_per_agent", "seconds", *[*usual[:2], *asked, *usual[2:]][:MOST_HEADLINES]]


def _described(columns: Sequence[str]) -> dict[str, Column]:
    return {column: describe(column) for column in columns}


def _final_entry(texts: dict[str, str], series: Series, columns: Sequence[str]) -> Entry:
    return Entry(texts, {column: series.finals(column) for column in columns}, is_sound=not series.diverged)


def _final_table(name: str, title: str, methods: dict[str, Series], columns: list[str]) -> Table:
    entries = [_final_entry({"Method": _with_status(label, each)}, each, columns) for label, each in methods.items()]
    return numeric_table(name, title + _over_seeds(methods), _described(columns), entries)


def _best_table(results: Sequence[Results], column: str) -> Table:
    columns, entries = list(dict.fromkeys([column, "bytes_per_agent"])), []
    for result, case in zip(results, folder_names(results), strict=True):
        for label, series in result.series.items():
            method, setting = split_label(label)
            texts = {"Method": _with_status(method, series), "Setting": setting}
            entries.append(_final_entry(({"Case": case} if len(results) > 1 else {}) | texts, series, columns))
    title = f"Each method's best setting by its final {column}{_over_seeds(labelled_series(results))}"
    return numeric_table("best", title, _described(columns), entries)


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
    costs, entries = ["step", "bytes_per_agent", "samples_per_agent", "seconds"], []
    for label, series in methods.items():
        firsts = [target.first(rows) for rows in series.seeds]
        reached = [first for first in firsts if first]
        count = f"{len(reached)} of {len(firsts)}" if len(firsts) > 1 else "yes" if reached else "no"
        prices: dict[str, Callable[[Row], float]] = {
            cost: itemgetter(cost) for cost in costs if all(row.get(cost) is not None for row in reached)
        }
        prices |= dict.fromkeys(ON_THE_LINK, _timing(link, series)) if link else {}
        # A seed that never got there costs more than any that did; leaving it out would flatter the method.
        numbers = {cost: [price(row) if row else math.inf for row in firsts] for cost, price in prices.items()}
        texts = {"Method": label, "Reached": count if series.has(target.column) else "not measured"}
        entries.append(Entry(texts, numbers if 2 * len(reached) > len(firsts) else {}))
    title = f"Cost per agent to reach {target}{_over_seeds(methods)}" + f"; link of {link}" * bool(link)
    table = numeric_table("target", title, _described(costs) | (ON_THE_LINK if link else {}), entries)
    for row in table.rows:
        row[2] = row[2] or "not reached" * (row[1] != "not measured")
    return table


def _timing(link: Link, series: Series) -> Callable[[Row], float]:
    return partial(link.seconds, neighbours=series.neighbours)


def _link_table(methods: dict[str, Series], link: Link) -> Table:
    costs, entries = ["step", "bytes_per_agent", "rounds", "seconds"], []
    for label, series in methods.items():
        on_link = {key: [_timing(link, series)(rows[-1]) for rows in series.seeds] for key in ON_THE_LINK}
        entries.append(Entry({"Method": _with_status(label, series)}, {c: series.finals(c) for c in costs} | on_link))
    title = f"The whole run on a link of {link}{_over_seeds(methods)}"
    return numeric_table("link", title, _described(costs) | ON_THE_LINK, entries)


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
