"""The figures that a report shows, and their files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from thinwire.report.columns import METRICS, describe, filled_metrics
from thinwire.report.drawing.agents import classes_figure, graph_figure
from thinwire.report.drawing.canvas import paper_style, save
from thinwire.report.drawing.curves import figure_of
from thinwire.report.panel import Panel
from thinwire.report.results import Results, labelled_series

AGAINST = ("bytes_per_agent", "samples_per_agent", "step", "seconds")


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: Path


def metric_pictures(results: Sequence[Results], folder: Path) -> list[Picture]:
    """One figure for each metric, with a panel for each cost."""
    methods = labelled_series(results).values()
    costs = [cost for cost in AGAINST if any(series.has(cost) for series in methods)]
    pictures = []
    with paper_style():
        for column, stem in _file_stems(_worth_drawing(results)).items():
            figure = figure_of([Panel(results, column, cost) for cost in costs])
            about = describe(column)
            pictures.append(Picture(about.title, about.meaning, _save_both(figure, folder / stem)))
    return pictures


def agent_pictures(results: Results, folder: Path, suffix: str) -> list[Picture]:
    data, network = results.summary.get("data") or {}, results.summary.get("network") or {}
    pictures = []
    with paper_style():
        if network.get("links") is not None:
            path = _save_both(graph_figure(data.get("agents") or 1, network["links"]), folder / f"graph{suffix}")
            pictures.append(Picture("Graph", "Which agents exchange messages.", path))
        if any(data.get("class_counts") or []):
            path = _save_both(classes_figure(data["class_counts"], data.get("classes")), folder / f"classes{suffix}")
            pictures.append(Picture("Classes", "How each agent's training rows divide among the classes.", path))
    return pictures


def _worth_drawing(results: Sequence[Results]) -> list[str]:
    """The filled metrics, less those that a better one makes redundant."""
    methods = labelled_series(results).values()

    def evaluations(column: str) -> int:
        return sum(row.get(column) is not None for series in methods for rows in series.seeds for row in rows)

    better = {"accuracy": "test_accuracy", "local_loss": "loss", "local_test_accuracy": "test_accuracy"}
    return [
        column
        for column in filled_metrics(results)
        if column not in better or evaluations(column) > evaluations(better[column])
    ]


def _file_stems(columns: Sequence[str]) -> dict[str, str]:
    """A user's column is numbered and reduced to plain letters, so it can neither clash nor leave the folder."""
    own = [column for column in columns if column not in METRICS]
    stems = {column: column for column in columns if column in METRICS}
    for number, column in enumerate(own, start=1):
        stems[column] = f"metric-{number}-{re.sub(r'[^a-z0-9_]+', '-', column.lower()).strip('-')[:40]}".rstrip("-")
    return stems


def _save_both(figure: Figure, stem: Path) -> Path:
    for suffix in (".png", ".pdf"):
        save(figure, stem.with_suffix(suffix))
    return stem.with_suffix(".png")
