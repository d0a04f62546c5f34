"""Which tables a report has, and what is in each. `tables` gives those for the terminal, and the page has them all."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from thinwire.errors import unknown
from thinwire.report.columns import ON_REQUEST, Column, all_columns, describe, filled_metrics
from thinwire.report.options import Link, Target
from thinwire.report.pooled_tables import consortium_tables, is_about_sites
from thinwire.report.privacy import privacy_tables
from thinwire.report.results import Results, Series, folder_names, series_by_label, split_label
from thinwire.report.table import RowValues, Table, median_remark, numeric_table
from thinwire.store.metrics import Row

HEADLINE_METRICS = (
    ("loss", "local_loss"),
    ("test_accuracy", "local_test_accuracy", "accuracy"),
    ("worst_test_accuracy", "worst_accuracy"),
    ("average_gradient", "grad_norm"),
    ("consensus_gap",),
)
"""The first table shows only the first filled metric of each group, so that it fits a terminal."""
MAX_HEADLINE_METRICS = 5
MAX_REQUESTED_METRICS = 3
MAX_LINK_EVENTS = 200

TARGET_COSTS = ("step", "bytes_per_agent", "samples_per_agent", "seconds")
LINK_COSTS = ("step", "bytes_per_agent", "rounds", "seconds")
LINK_TIME = "seconds_on_link"
LINK_TIME_COLUMN = Column("On the link", "On the link", "seconds")
VERDICT_WORDS = {True: "holds", False: "does not hold", None: "undecided"}


def tables(results: Sequence[Results], target: Target | None = None, link: Link | None = None) -> list[Table]:
    """Return the tables that `thinwire report` prints. After the first, each is there only if it applies.

    1. The final results. At a site those over all sites come first, and in a simulation of sites they follow.
    2. The cost to reach `target`, or without a target the time of the whole run on `link`.
    3. Each method's best setting.
    4. What was spent of a privacy budget.
    5. The findings of a paper's experiment.

    `target` and `link` default to the `[report]` settings of the first results.
    """
    columns = all_columns(results)
    if target and columns and target.column not in columns:
        raise unknown("target metric", target.column, filled_metrics(results))
    defaults = results[0].report_settings
    if target is None and (target_text := defaults.get("target")):
        target = Target.parse(target_text)
    if link is None and (bandwidth := defaults.get("bandwidth")):
        link = Link.parse(bandwidth, defaults.get("latency"))

    methods = series_by_label(results)
    is_at_site = all(result.site for result in results)
    title = "Final results on this site's own rows" if is_at_site else "Final results"
    final = _final_table("final", title, methods, _headline_columns(results))
    of_sites = consortium_tables(results) if is_about_sites(results) else []
    found = [*of_sites, final] if is_at_site else [final, *of_sites]
    if target:
        found.append(_target_table(methods, target, link))
    elif link:
        found.append(_link_time_table(methods, link))
    if choice := results[0].choice:
        found.append(_best_settings_table(results, choice.column))
    return found + privacy_tables(results) + findings_tables(results)


# Final values.


def other_final_values(results: Sequence[Results]) -> Table:
    """Return a table of the columns that the first table has no room for."""
    methods = series_by_label(results)
    other_costs = ("samples_per_agent", "bytes_down_per_agent", "rounds")
    costs = [cost for cost in other_costs if any(series.final(cost) for series in methods.values())]
    headlines = _headline_columns(results)
    metrics = [metric for metric in filled_metrics(results) if metric not in headlines]
    return _final_table("other", "Other final values", methods, costs + metrics)


def _headline_columns(results: Sequence[Results]) -> list[str]:
    """Choose the columns of the first table.

    The metrics that were asked for by name come after the loss and the accuracy, on test rows if there are any.
    """
    filled = filled_metrics(results)
    standard = []
    for group in HEADLINE_METRICS:
        filled_in_group = [metric for metric in group if metric in filled]
        standard += filled_in_group[:1]
    requested = [metric for metric in filled if metric in ON_REQUEST and f"test_{metric}" not in filled]
    metrics = standard[:2] + requested[:MAX_REQUESTED_METRICS] + standard[2:]
    return ["step", "bytes_per_agent", "seconds", *metrics[:MAX_HEADLINE_METRICS]]


def _final_table(name: str, title: str, methods: Mapping[str, Series], columns: list[str]) -> Table:
    rows = []
    for label, series in methods.items():
        texts = {"Method": _with_status(label, series)}
        rows.append(RowValues(texts, _final_values(series, columns), series.diverged))
    return numeric_table(name, title + median_remark(methods), _describe_all(columns), rows)


def _best_settings_table(results: Sequence[Results], chosen_by: str) -> Table:
    columns = list(dict.fromkeys([chosen_by, "bytes_per_agent"]))
    rows = []
    for result, case in zip(results, folder_names(results), strict=True):
        for label, series in result.series.items():
            method, setting = split_label(label)
            texts = {"Case": case} if len(results) > 1 else {}
            texts["Method"] = _with_status(method, series)
            texts["Setting"] = setting
            values = _final_values(series, columns)
            if series.is_judged_pooled:
                values[chosen_by] = [value for value in series.verdicts(chosen_by) if value is not None]
            rows.append(RowValues(texts, values, series.diverged))
    kind = "pooled" if all(result.site for result in results) else "final"
    title = f"Each method's best setting by its {kind} {chosen_by}{median_remark(series_by_label(results))}"
    return numeric_table("best", title, _describe_all(columns), rows)


def _final_values(series: Series, columns: Sequence[str]) -> dict[str, list[float]]:
    """Return each seed's last values. Simulated agents that train alone have no mean model, but a pooled result."""
    pooled = series.pooled if series.trains_alone and not series.is_at_site else []
    return {column: series.finals(column) or [each[column] for each in pooled if column in each] for column in columns}


def _describe_all(columns: Sequence[str]) -> dict[str, Column]:
    return {column: describe(column) for column in columns}


def _with_status(label: str, series: Series) -> str:
    """Add to a label what became of the runs that did not finish, as in "DoCoM (1 of 3 diverged)"."""
    unfinished = Counter(run["status"] for run in series.runs if run.get("status") not in ("finished", None))
    total = len(series.runs)
    remarks = [status if count == total else f"{count} of {total} {status}" for status, count in unfinished.items()]
    return f"{label} ({', '.join(remarks)})" if remarks else label


# The cost to reach a target, and the time on a link.


def _target_table(methods: Mapping[str, Series], target: Target, link: Link | None) -> Table:
    title = f"Cost per agent to reach {target}{median_remark(methods)}"
    columns = _describe_all(TARGET_COSTS)
    if link:
        title += f"; link of {link}"
        columns[LINK_TIME] = LINK_TIME_COLUMN

    rows = []
    for label, series in methods.items():
        first_rows = [target.first(seed_rows) for seed_rows in series.seeds]
        reached = _count_reached(first_rows) if series.has(target.column) else "not measured"
        costs = _costs_to_target(first_rows, link, series.neighbours)
        rows.append(RowValues({"Method": label, "Reached": reached}, costs))
    table = numeric_table("target", title, columns, rows)

    first_cost = table.text_columns
    for cells, series in zip(table.rows, methods.values(), strict=True):
        if not cells[first_cost] and series.has(target.column):
            cells[first_cost] = "not reached"
    return table


def _count_reached(first_rows: Sequence[Row | None]) -> str:
    count = sum(row is not None for row in first_rows)
    if len(first_rows) > 1:
        return f"{count} of {len(first_rows)}"
    return "yes" if count else "no"


def _costs_to_target(first_rows: Sequence[Row | None], link: Link | None, neighbours: float) -> dict[str, list[float]]:
    """Return each seed's costs, from its first row that meets the target. There are none unless most seeds have one.

    A seed that never got there costs more than any that did, as leaving it out would flatter the method.
    """
    reached = [row for row in first_rows if row]
    if 2 * len(reached) <= len(first_rows):
        return {}
    costs = {}
    for cost in TARGET_COSTS:
        if all(row.get(cost) is not None for row in reached):
            costs[cost] = [row[cost] if row else math.inf for row in first_rows]
    if link:
        costs[LINK_TIME] = [link.seconds(row, neighbours) if row else math.inf for row in first_rows]
    return costs


def _link_time_table(methods: Mapping[str, Series], link: Link) -> Table:
    rows = []
    for label, series in methods.items():
        costs = _final_values(series, LINK_COSTS)
        costs[LINK_TIME] = [link.seconds(seed_rows[-1], series.neighbours) for seed_rows in series.seeds]
        rows.append(RowValues({"Method": _with_status(label, series)}, costs))
    title = f"The whole run on a link of {link}{median_remark(methods)}"
    return numeric_table("link", title, _describe_all(LINK_COSTS) | {LINK_TIME: LINK_TIME_COLUMN}, rows)


# The findings of a paper's experiment.


def findings_tables(results: Sequence[Results]) -> list[Table]:
    """Return the comparison and the verdicts of a paper's experiment."""
    found = []
    for result in results:
        if stored := result.summary.get("comparison"):
            comparison = Table(stored["title"], stored["header"], stored["rows"])
            if comparison not in found:  # each of the experiment's cases holds a copy
                found.append(comparison)
    if any(result.summary.get("verdicts") for result in results):
        found.append(_verdict_table(results))
    return found


def _verdict_table(results: Sequence[Results]) -> Table:
    rows = []
    for result, folder in zip(results, folder_names(results), strict=True):
        suffix = f" ({folder})" if len(results) > 1 else ""
        for verdict in result.summary.get("verdicts") or []:
            rows.append([verdict["claim"] + suffix, verdict["measured"], VERDICT_WORDS[verdict["holds"]]])
    return Table("Verdicts", ["Claim", "Measured", "Verdict"], rows)


# What happened to a site's links.


def link_events_table(results: Results) -> Table | None:
    """Return the latest events of a site's links, or None if there are none."""
    events = results.link_events
    if not events:
        return None
    title = "Links"
    if len(events) > MAX_LINK_EVENTS:
        title += f", the last {MAX_LINK_EVENTS} of {len(events):,} events"
    has_several_runs = len({(event.method, event.seed) for event in events if event.method}) > 1
    rows = []
    for event in events[-MAX_LINK_EVENTS:]:
        time_to_the_second = event.time.partition(".")[0].replace("T", " ")
        run = [f"{event.method}, seed {event.seed}" if event.method else ""] if has_several_runs else []
        rows.append([time_to_the_second, *run, f"{event.step:,}", event.neighbour, event.event, event.cause])
    return Table(
        title, ["Time (UTC)", *(["Run"] if has_several_runs else []), "Step", "Neighbour", "Event", "Cause"], rows
    )
