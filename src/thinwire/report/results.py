"""One experiment's results, and the curves in them."""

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

Row = dict[str, Any]


def median(values: ArrayLike) -> np.ndarray:
    """The median along the first axis. NaN ranks highest, so one diverged seed does not spoil the others."""
    ranked = np.sort(np.asarray(values, dtype=float), axis=0)
    with np.errstate(invalid="ignore"):
        return ranked[(len(ranked) - 1) // 2] / 2 + ranked[len(ranked) // 2] / 2


class Band(NamedTuple):
    """A curve over several seeds: the median, with the lowest and highest seed around it."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Trace(NamedTuple):
    """A band, with the step of each point."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    step: np.ndarray


class Event(NamedTuple):
    """All that happened to the network at one step."""

    step: int
    what: str

    def __str__(self) -> str:
        return f"step {self.step:,}: {self.what}"


class Choice(NamedTuple):
    """How the best settings were picked."""

    column: str
    among: Mapping[str, Sequence[str]]
    """For each label that was kept, all those of its sweep."""


def split_label(label: str) -> tuple[str, str]:
    """The method, and the swept settings: "DoCoM 5% lr=0.1" is "DoCoM 5%" and "lr=0.1"."""
    settings = re.search(r"(^| \(?)[\w.]+=", label)
    return (label[: settings.start()], label[settings.start() :].strip()) if settings else (label, "")


@dataclass(frozen=True)
class Series:
    """One labelled method: what the summary says of it, and its rows, seed by seed."""

    label: str
    name: str
    settings: dict[str, Any]
    runs: list[dict[str, Any]]
    seeds: list[list[Row]]
    events: Sequence[Event] = ()
    neighbours: float = 1
    """How many an agent has, on average."""

    @property
    def method(self) -> str:
        """The label without its swept settings."""
        return split_label(self.label)[0] or self.label

    @property
    def diverged(self) -> bool:
        return any(run.get("status") == "diverged" for run in self.runs)

    def has(self, column: str) -> bool:
        return any(row.get(column) is not None for rows in self.seeds for row in rows)

    def final(self, column: str) -> float | None:
        """The median over the seeds' last rows."""
        return float(median(values)) if (values := self.finals(column)) else None

    def finals(self, column: str) -> list[float]:
        return [rows[-1][column] for rows in self.seeds if rows[-1].get(column) is not None]

    def band(self, column: str, against: str) -> Band:
        return Band(*self.trace(column, against)[:4])

    def trace(self, column: str, against: str) -> Trace:
        """Seeds are matched by step. One that ended early counts up to its end."""
        seeds = [points for rows in self.seeds if len(points := _points(rows, column, against))]
        pieces, done = [np.empty((5, 0))], -np.inf
        for end in sorted({points[-1, 0] for points in seeds}):
            going = [points for points in seeds if points[-1, 0] >= end]
            # A step that only one seed recorded, as it diverged, would be a spike in the median.
            steps, counts = np.unique(np.concatenate([points[:, 0] for points in going]), return_counts=True)
            steps = steps[(counts == len(going)) & (steps > done)]
            _, x, y = np.stack([points[np.searchsorted(points[:, 0], steps)].T for points in going], axis=1)
            pieces.append(np.stack([median(x), median(y), np.fmin.reduce(y), np.fmax.reduce(y), steps]))
            done = end
        return Trace(*np.concatenate(pieces, axis=1))


def _points(rows: list[Row], column: str, against: str) -> np.ndarray:
    points = ((row["step"], row.get(against), row.get(column)) for row in rows)
    return np.array([point for point in points if None not in point], dtype=float)


@dataclass(frozen=True)
class Results:
    """A results folder: `summary.json`, and the rows of `metrics.csv` with `None` for an empty cell."""

    folder: Path
    summary: dict[str, Any]
    rows: list[Row]
    link_events: Sequence[LinkEvent] = ()
    """The rows of a site's `events.csv`."""
    choice: Choice | None = None
    """Set if only each method's best setting is kept."""

    @property
    def sweep(self) -> dict[str, Any]:
        """If these are one case of a sweep, its `place` and its `name`."""
        return (self.summary.get("settings") or {}).get("sweep") or {}

    @property
    def report_settings(self) -> dict[str, str | None]:
        return (self.summary.get("settings") or {}).get("report") or {}

    @property
    def built_in(self) -> list[str]:
        """The columns that were asked for by name, as opposed to those of the user's own functions."""
        return self.summary.get("built_in_columns") or []

    @property
    def site(self) -> str | None:
        """Its name, if these are one site's own results."""
        return (self.summary.get("settings") or {}).get("site")

    @cached_property
    def series(self) -> dict[str, Series]:
        described = self.summary.get("methods") or {}
        grouped: dict[str, dict[int, dict[int, Row]]] = {label: {} for label in described}
        for row in self.rows:
            grouped.setdefault(row["method"], {}).setdefault(row["seed"], {})[row["step"]] = row
        series = {}
        for label, by_seed in grouped.items():
            about = described.get(label, {})
            seeds = [[by_step[step] for step in sorted(by_step)] for by_step in by_seed.values()]
            name = about.get("name") or label
            settings, runs = about.get("settings") or {}, about.get("runs") or []
            neighbours = 1 if about.get("family") == "server" else self._mean_degree
            series[label] = Series(label, name, settings, runs, seeds, self.events, neighbours)
        return series

    @cached_property
    def events(self) -> list[Event]:
        by_step: dict[int, list[str]] = {}
        for event in (self.summary.get("network") or {}).get("events") or []:
            by_step.setdefault(event["step"], []).append(event["what"])
        for change in self.link_events:
            if change.step and change.event != "failed" and FINISHED not in change.cause:
                subject = f"link to {change.neighbour}" if change.event in ("opened", "closed") else change.neighbour
                by_step.setdefault(change.step, []).append(f"{subject} {change.event}")
        return [Event(step, ", ".join(by_step[step])) for step in sorted(by_step)]

    @property
    def _mean_degree(self) -> float:
        links = (self.summary.get("network") or {}).get("links")
        return 2 * len(links) / len(np.unique(links)) if links else 1

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    def curve(self, label: str, column: str, against: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """`against` and `column` at each evaluation, as medians over the seeds. Empty cells are left out."""
        if label not in self.series and len(own := [s for s in self.series if split_label(s)[0] == label]) == 1:
            label = own[0]  # the method's best setting
        if label not in self.series:
            raise unknown("method label", label, self.series)
        band = self.series[label].band(column, against)
        return band.x, band.y


def folder_names(results: Sequence[Results]) -> list[str]:
    """A sweep's own names for its cases, or else the shortest ends of the folders' paths that tell them apart."""
    if len({result.sweep["name"] for result in results if result.sweep}) == len(results):
        return [result.sweep["name"] for result in results]
    paths = [result.folder.resolve().parts for result in results]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def labelled_series(results: Sequence[Results]) -> dict[str, Series]:
    """Every series under the label that readers see, which names the folder when there are several."""
    if len(results) == 1:
        return results[0].series
    return {
        f"{label} ({folder})": series
        for result, folder in zip(results, folder_names(results), strict=True)
        for label, series in result.series.items()
    }


def owned_series(results: Sequence[Results]) -> list[tuple[str, Series, Results]]:
    """As `labelled_series`, each with the results that it is from."""
    owners = (result for result in results for _ in result.series)
    return [(*labelled, owner) for labelled, owner in zip(labelled_series(results).items(), owners, strict=False)]
