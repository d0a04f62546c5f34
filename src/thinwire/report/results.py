"""The numbers in one results folder, grouped by method and seed, and their medians over the seeds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from thinwire.errors import unknown
from thinwire.link_events import FINISHED, LinkEvent
from thinwire.store.metrics import Row
from thinwire.store.summary import Summary


def median(values: ArrayLike) -> np.ndarray:
    """Return the median along the first axis. NaN ranks highest, so one diverged seed does not spoil the others."""
    ranked = np.sort(np.asarray(values, dtype=float), axis=0)
    lower_middle = ranked[(len(ranked) - 1) // 2]
    upper_middle = ranked[len(ranked) // 2]
    with np.errstate(invalid="ignore"):
        return lower_middle / 2 + upper_middle / 2


def split_label(label: str) -> tuple[str, str]:
    """Split a label into the method and its swept settings: "DoCoM 5% lr=0.1" gives "DoCoM 5%" and "lr=0.1"."""
    first_setting = re.search(r"(^| \(?)[\w.]+=", label)
    if not first_setting:
        return label, ""
    start = first_setting.start()
    return label[:start], label[start:].strip()


def assessment_of(run: dict[str, Any]) -> dict[str, Any]:
    """Return the closer look at a run's final model. At a site that is the pooled one, if there is one."""
    return (run.get("pooled") or {}).get("assessment") or run.get("assessment") or {}


class Band(NamedTuple):
    """A curve over several seeds. `x` and `y` are medians, and `low` and `high` are the lowest and highest seed's y."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Trace(NamedTuple):
    """A `Band` that also has the step of each point, which a figure needs to mark events."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    step: np.ndarray

    def select(self, points: slice | np.ndarray) -> "Trace":
        return Trace(*(values[points] for values in self))


class Event(NamedTuple):
    """All that happened to the network at one step, in words."""

    step: int
    what: str

    def __str__(self) -> str:
        return f"step {self.step:,}: {self.what}"


class BestChoice(NamedTuple):
    """How each method's best setting was chosen."""

    column: str
    """The column whose final values were compared."""
    candidates: Mapping[str, Sequence[str]]
    """For each label that was kept, all the labels of its sweep."""
    sites_of: Mapping[str, Sequence[Sequence[str]]]
    """For each label that was kept, the sites in each pooled result of its sweep."""
    diverged: Sequence[str]
    """The labels, kept or not, of which a run has diverged."""


@dataclass(frozen=True)
class Series:
    """All the runs that have one label: one method at one setting, with a run for each seed."""

    label: str
    name: str
    """The method's name in an experiment file, such as "docom"."""
    settings: dict[str, Any]
    runs: list[dict[str, Any]]
    """What the summary says of each run, such as its seed and status."""
    seeds: list[list[Row]]
    """Each seed's rows, in the order of their steps."""
    events: Sequence[Event] = ()
    neighbours: float = 1
    """How many neighbours an agent has, on average."""
    family: str = "gossip"
    is_at_site: bool = False
    """Whether its rows are one site's own."""

    @property
    def method(self) -> str:
        """The label without its swept settings."""
        method, _ = split_label(self.label)
        return method or self.label

    @property
    def diverged_runs(self) -> list[dict[str, Any]]:
        return [run for run in self.runs if run.get("status") == "diverged"]

    @property
    def diverged(self) -> bool:
        """Whether any of the runs diverged."""
        return bool(self.diverged_runs)

    def label_of_run(self, run: dict[str, Any], label: str) -> str:
        """Return `label` with the run's seed added, if there are several runs."""
        return f"{label}, seed {run.get('seed')}" if len(self.runs) > 1 else label

    def has(self, column: str) -> bool:
        """Return whether any row has a value in this column."""
        return any(row.get(column) is not None for rows in self.seeds for row in rows)

    def finals(self, column: str) -> list[float]:
        """Return the value in each seed's last row. Empty cells are left out."""
        last_values = [rows[-1].get(column) for rows in self.seeds]
        return [value for value in last_values if value is not None]

    def final(self, column: str) -> float | None:
        """Return the median over the seeds' last rows, or None if the column is empty there."""
        values = self.finals(column)
        return float(median(values)) if values else None

    @property
    def trains_alone(self) -> bool:
        return self.family == "alone"

    @property
    def is_judged_pooled(self) -> bool:
        """Whether its pooled results stand for it, and not its last rows.

        At a site the rows are the site's own, and agents that train alone have no mean model to fill them.
        """
        return self.is_at_site or self.trains_alone

    @property
    def pooled(self) -> list[dict[str, Any]]:
        """The results over all sites' rows, of each run that has them."""
        return [run["pooled"] for run in self.runs if run.get("pooled")]

    def verdicts(self, column: str) -> list[float | None]:
        """Return each seed's value by which to judge this setting, or None for a seed that diverged or has none."""
        if self.is_judged_pooled:
            return [(run.get("pooled") or {}).get(column) for run in self.runs]
        diverged_seeds = {run.get("seed") for run in self.diverged_runs}
        return [None if rows[-1]["seed"] in diverged_seeds else rows[-1].get(column) for rows in self.seeds]

    def band(self, column: str, against: str) -> Band:
        """Return `column` against another column, as the median and the range over the seeds."""
        trace = self.trace(column, against)
        return Band(trace.x, trace.y, trace.low, trace.high)

    def trace(self, column: str, against: str) -> Trace:
        """Return the same as `band`, with the step of each point.

        Seeds are matched by step, and one that ended early counts up to its end. So the curve is made in pieces, each
        of which ends where a seed ends.
        """
        all_seeds = [_points(rows, column, against) for rows in self.seeds]
        seeds = [points for points in all_seeds if len(points.step)]
        pieces = [np.empty((len(Trace._fields), 0))]
        previous_end = -np.inf
        for end in sorted({points.step[-1] for points in seeds}):
            running = [points for points in seeds if points.step[-1] >= end]
            pieces.append(np.stack(_trace_of_common_steps(running, after=previous_end)))
            previous_end = end
        return Trace(*np.concatenate(pieces, axis=1))


class _Points(NamedTuple):
    """One seed's curve."""

    step: np.ndarray
    x: np.ndarray
    y: np.ndarray


def _points(rows: list[Row], column: str, against: str) -> _Points:
    points = [(row["step"], row.get(against), row.get(column)) for row in rows]
    filled = [point for point in points if None not in point]
    return _Points(*np.array(filled, dtype=float).reshape(-1, 3).T)


def _trace_of_common_steps(seeds: Sequence[_Points], after: float) -> Trace:
    """Take the median and the range at each step past `after` that all these seeds recorded.

    A step that only one seed recorded, as it diverged, would be a spike in the median.
    """
    steps, counts = np.unique(np.concatenate([points.step for points in seeds]), return_counts=True)
    steps = steps[(counts == len(seeds)) & (steps > after)]
    x = np.stack([points.x[np.searchsorted(points.step, steps)] for points in seeds])
    y = np.stack([points.y[np.searchsorted(points.step, steps)] for points in seeds])
    return Trace(median(x), median(y), np.fmin.reduce(y), np.fmax.reduce(y), steps)


@dataclass(frozen=True)
class Results:
    """What one results folder holds: every evaluation of every run, and the summary that describes the runs.

    `read_results(folder)` returns one. Take numbers from it with `curve`, or pass it to `tables` or to a `Panel`.
    A run is one method with one seed, and the runs of a method share its label.

    Attributes:
        folder: The folder that was read.
        summary: `summary.json` as a dict, with the settings, the data, the graph and how each run ended.
        rows: A dict for each row of `metrics.csv`, by column. An empty cell is `None`. Every row has a `method`, which
            is the label, a `seed` and a `step`.
        link_events: The rows of `events.csv`, if these are a site's results.
        choice: How the best settings were chosen, if only those were kept.

    Here the rows are written out, for one method with three seeds. Its curve is the median over the seeds:

    >>> from pathlib import Path
    >>> from thinwire.report import Results
    >>> rows = [
    ...     {"method": "DoCoM", "seed": 0, "step": 0, "loss": 2.0},
    ...     {"method": "DoCoM", "seed": 0, "step": 100, "loss": 0.5},
    ...     {"method": "DoCoM", "seed": 1, "step": 0, "loss": 2.0},
    ...     {"method": "DoCoM", "seed": 1, "step": 100, "loss": 0.25},
    ...     {"method": "DoCoM", "seed": 2, "step": 0, "loss": 2.0},
    ...     {"method": "DoCoM", "seed": 2, "step": 100, "loss": 9.0},
    ... ]
    >>> results = Results(Path("runs/example"), summary={}, rows=rows)
    >>> steps, losses = results.curve("DoCoM", "loss")
    >>> steps.tolist(), losses.tolist()
    ([0.0, 100.0], [2.0, 0.5])

    The columns and the keys of the summary are listed in `docs/outputs.md`.
    """

    folder: Path
    summary: Summary
    rows: list[Row]
    link_events: Sequence[LinkEvent] = ()
    choice: BestChoice | None = None

    def curve(self, label: str, column: str, against: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """Return the values of `against` and of `column` at each evaluation, as medians over the seeds.

        Empty cells are left out. If a method has only one setting here, such as its best, `label` need not name it.
        """
        band = self._find_series(label).band(column, against)
        return band.x, band.y

    def _find_series(self, label: str) -> Series:
        if label in self.series:
            return self.series[label]
        of_method = [series for series in self.series.values() if split_label(series.label)[0] == label]
        if len(of_method) != 1:
            raise unknown("method label", label, self.series)
        return of_method[0]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    @cached_property
    def series(self) -> dict[str, Series]:
        """Each method's runs, by its label. A method that has no rows yet is among them."""
        rows_by_label: dict[str, list[Row]] = {label: [] for label in self.methods}
        for row in self.rows:
            rows_by_label.setdefault(row["method"], []).append(row)
        return {label: self._make_series(label, rows) for label, rows in rows_by_label.items()}

    def _make_series(self, label: str, rows: list[Row]) -> Series:
        method = self.methods.get(label, {})
        return Series(
            label=label,
            name=method.get("name") or label,
            settings=method.get("settings") or {},
            runs=method.get("runs") or [],
            seeds=_rows_by_seed(rows),
            events=self._events_of([each for each in self.link_events if each.method in ("", label)]),
            family=method.get("family") or "gossip",
            is_at_site=bool(self.site),
            neighbours=1 if method.get("family") == "server" else self._mean_degree(),
        )

    def _mean_degree(self) -> float:
        links = self.network.get("links")
        if not links:
            return 1
        linked_agents = len(np.unique(links))
        return 2 * len(links) / linked_agents

    @cached_property
    def events(self) -> list[Event]:
        """What happened to the network during training: a simulation's events, or those of a site's links."""
        return self._events_of(self.link_events)

    def _events_of(self, link_events: Sequence[LinkEvent]) -> list[Event]:
        by_step: dict[int, list[str]] = {}
        for event in self.network.get("events") or []:
            by_step.setdefault(event["step"], []).append(event["what"])
        for link_event in filter(_changes_network, link_events):
            by_step.setdefault(link_event.step, []).append(_in_words(link_event))
        return [Event(step, ", ".join(by_step[step])) for step in sorted(by_step)]

    def class_name(self, index: int) -> str:
        """Return the name of a class, or its index if the data gave it none."""
        classes = self.data.get("classes") or ()
        return str(classes[index] if index < len(classes) else index)

    # The parts of the summary, whose schema is in `store/summary.py`. A part that is missing reads as empty.

    @property
    def methods(self) -> dict[str, dict[str, Any]]:
        return self.summary.get("methods") or {}

    @property
    def data(self) -> dict[str, Any]:
        return self.summary.get("data") or {}

    @property
    def network(self) -> dict[str, Any]:
        return self.summary.get("network") or {}

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary.get("settings") or {}

    @property
    def report_settings(self) -> dict[str, str | None]:
        """The `[report]` table of the experiment file."""
        return self.settings.get("report") or {}

    @property
    def sweep(self) -> dict[str, Any]:
        """The `name` of this case and its `place` in the order of the cases, if these results are part of a sweep."""
        return self.settings.get("sweep") or {}

    @property
    def site(self) -> str | None:
        """The site's name, if these are one site's own results."""
        return self.settings.get("site")

    @property
    def built_in_columns(self) -> list[str]:
        """The metrics that were asked for by name, as opposed to those of the user's own functions."""
        return self.summary.get("built_in_columns") or []


def _rows_by_seed(rows: list[Row]) -> list[list[Row]]:
    """Return each seed's rows in the order of their steps. Of two rows for one step, the later one counts."""
    by_seed: dict[int, dict[int, Row]] = {}
    for row in rows:
        by_seed.setdefault(row["seed"], {})[row["step"]] = row
    return [[by_step[step] for step in sorted(by_step)] for by_step in by_seed.values()]


def _changes_network(event: LinkEvent) -> bool:
    """Return false for a link's usual opening at the start and closing at the end, and for what changes no link."""
    return event.step != 0 and event.event not in ("failed", "connected", "changed") and FINISHED not in event.cause


def _in_words(event: LinkEvent) -> str:
    if event.event in ("opened", "closed"):
        return f"link to {event.neighbour} {event.event}"
    return f"{event.neighbour} {event.event}"


# Several folders in one report.


class LabelledSeries(NamedTuple):
    label: str
    """The label that readers see. It also names the folder, if the report has several."""
    series: Series
    results: Results
    """The results that the series is from."""


def all_series(results: Sequence[Results]) -> list[LabelledSeries]:
    """List the series of all the folders."""
    found = []
    for result, folder in zip(results, folder_names(results), strict=True):
        suffix = f" ({folder})" if len(results) > 1 else ""
        for label, series in result.series.items():
            found.append(LabelledSeries(label + suffix, series, result))
    return found


def series_by_label(results: Sequence[Results]) -> dict[str, Series]:
    """Return the series of all the folders, by the labels that readers see."""
    return {label: series for label, series, _ in all_series(results)}


def folder_names(results: Sequence[Results]) -> list[str]:
    """Name each folder: by its case in a sweep, or else by the shortest end of its path that tells it from the rest."""
    case_names = [result.sweep["name"] for result in results if result.sweep]
    if len(set(case_names)) == len(results):
        return case_names
    paths = [result.folder.resolve().parts for result in results]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]
