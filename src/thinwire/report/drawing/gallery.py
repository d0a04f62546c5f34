"""The figures that a report shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from thinwire.report.columns import describe, filled_metrics, meaning
from thinwire.report.drawing.agents import classes_figure, graph_figure
from thinwire.report.drawing.canvas import paper_style, render
from thinwire.report.drawing.curves import figure_of
from thinwire.report.files import KINDS, figure_stems
from thinwire.report.panel import Panel
from thinwire.report.results import Results, folder_names, labelled_series

AGAINST = ("bytes_per_agent", "samples_per_agent", "step", "seconds")
MOST_CASES = 12


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    stem: str
    contents: dict[str, bytes]
    """The figure in each kind of file."""


def metric_pictures(results: Sequence[Results]) -> list[Picture]:
    """One figure for each metric, with a panel for each cost."""
    methods = labelled_series(results).values()
    costs = [cost for cost in AGAINST if any(series.has(cost) for series in methods)]
    built_in = {column for result in results for column in result.built_in}
    pictures = []
    with paper_style():
        for column, stem in figure_stems(_worth_drawing(results), built_in).items():
            caption = meaning(column, results)
            if choice := results[0].choice:
                caption += f" Each method is at its best setting by the final {choice.column}."
            if _has_panel_per_case(results):
                figure = _case_by_case(results[:MOST_CASES], column)
                caption += f" These are the first {MOST_CASES} of {len(results)} cases." * (len(results) > MOST_CASES)
            else:
                figure = figure_of([Panel(results, column, cost) for cost in costs])
            pictures.append(Picture(describe(column).title, caption.strip(), stem, _rendered(figure)))
    return pictures


def _has_panel_per_case(results: Sequence[Results]) -> bool:
    """The cases of a sweep are overlaid only if each has a single curve."""
    return len(results) > 1 and all(result.sweep for result in results) and any(len(r.series) > 1 for r in results)


def _case_by_case(results: Sequence[Results], column: str) -> Figure:
    """A panel for each case, first against bytes and then against steps."""
    cases = list(zip(results, folder_names(results), strict=True))
    panels = [Panel(result, column, cost, name) for cost in ("bytes_per_agent", "step") for result, name in cases]
    return figure_of(panels, len(cases) if len(cases) <= 4 else 3, same_y=True)


def agent_pictures(results: Results, suffix: str) -> list[Picture]:
    data, network = results.summary.get("data") or {}, results.summary.get("network") or {}
    pictures = []
    with paper_style():
        if network.get("links") is not None:
            graph = _rendered(graph_figure(data.get("agents") or 1, network["links"]))
            pictures.append(Picture("Graph", "Which agents exchange messages.", f"graph{suffix}", graph))
        if any(data.get("class_counts") or []):
            classes = _rendered(classes_figure(data["class_counts"], data.get("classes")))
            caption = "How each agent's training rows divide among the classes."
            pictures.append(Picture("Classes", caption, f"classes{suffix}", classes))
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


def _rendered(figure: Figure) -> dict[str, bytes]:
    return {kind: render(figure, kind) for kind in KINDS}
