"""Which figures a report's page has, each with its title, its caption and its files."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from thinwire.report.columns import describe, filled_metrics, meaning
from thinwire.report.drawing.agents import classes_figure, graph_figure
from thinwire.report.drawing.grid import grid_figure
from thinwire.report.drawing.style import paper_style, render
from thinwire.report.file_names import FIGURE_FORMATS, figure_stems
from thinwire.report.panel import Panel
from thinwire.report.results import Results, folder_names, series_by_label

COSTS_DRAWN = ("bytes_per_agent", "samples_per_agent", "step", "seconds")
MAX_CASES = 12
SUPERSEDED_BY = {"accuracy": "test_accuracy", "local_loss": "loss", "local_test_accuracy": "test_accuracy"}
"""Each of these metrics gets a figure only if it was measured more often than the better one beside it."""


@dataclass(frozen=True)
class Picture:
    """A finished figure on the page."""

    title: str
    caption: str
    stem: str
    """The name of its files, without their suffixes."""
    contents: dict[str, bytes]
    """The content of each file, by its kind, such as "png"."""


def metric_pictures(results: Sequence[Results]) -> list[Picture]:
    """Draw a figure for each metric."""
    built_in_columns = {column for result in results for column in result.built_in_columns}
    pictures = []
    with paper_style():
        for metric, stem in figure_stems(_metrics_worth_drawing(results), built_in_columns).items():
            draw = _panel_per_case if _needs_panel_per_case(results) else _panel_per_cost
            contents = _render_all_kinds(draw(results, metric))
            pictures.append(Picture(describe(metric).title, _caption(results, metric), stem, contents))
    return pictures


def agent_pictures(results: Results, stem_suffix: str) -> list[Picture]:
    """Draw the graph and each agent's classes, where the summary has them."""
    links = results.network.get("links")
    class_counts = results.data.get("class_counts") or []
    pictures = []
    with paper_style():
        if links is not None:
            figure = graph_figure(results.data.get("agents") or 1, links)
            caption = "Which agents exchange messages."
            pictures.append(Picture("Graph", caption, f"graph{stem_suffix}", _render_all_kinds(figure)))
        if any(class_counts):
            figure = classes_figure(class_counts, results.data.get("classes"))
            caption = "How each agent's training rows divide among the classes."
            pictures.append(Picture("Classes", caption, f"classes{stem_suffix}", _render_all_kinds(figure)))
    return pictures


def _metrics_worth_drawing(results: Sequence[Results]) -> list[str]:
    """List the filled metrics, less those that a better one makes redundant."""
    rows = []
    for series in series_by_label(results).values():
        for seed_rows in series.seeds:
            rows += seed_rows

    def times_measured(metric: str) -> int:
        return sum(row.get(metric) is not None for row in rows)

    def is_redundant(metric: str) -> bool:
        return metric in SUPERSEDED_BY and times_measured(metric) <= times_measured(SUPERSEDED_BY[metric])

    return [metric for metric in filled_metrics(results) if not is_redundant(metric)]


def _needs_panel_per_case(results: Sequence[Results]) -> bool:
    """Return whether these are the cases of a sweep with too many curves to overlay: more than one in some case."""
    are_cases = len(results) > 1 and all(result.sweep for result in results)
    return are_cases and any(len(result.series) > 1 for result in results)


def _panel_per_cost(results: Sequence[Results], metric: str) -> Figure:
    """Draw all the results overlaid, with a panel for each cost that was measured."""
    methods = series_by_label(results).values()
    costs = [cost for cost in COSTS_DRAWN if any(series.has(cost) for series in methods)]
    return grid_figure([Panel(results, metric, cost) for cost in costs])


def _panel_per_case(results: Sequence[Results], metric: str) -> Figure:
    """Draw a panel for each case, first against bytes and then against steps."""
    cases = results[:MAX_CASES]
    panels = []
    for cost in ("bytes_per_agent", "step"):
        for case, name in zip(cases, folder_names(cases), strict=True):
            panels.append(Panel(case, metric, cost, title=name))
    columns = len(cases) if len(cases) <= 4 else 3
    return grid_figure(panels, columns, same_y=True)


def _caption(results: Sequence[Results], metric: str) -> str:
    caption = meaning(metric, results)
    if choice := results[0].choice:
        caption += f" Each method is at its best setting by the final {choice.column}."
    if _needs_panel_per_case(results) and len(results) > MAX_CASES:
        caption += f" These are the first {MAX_CASES} of {len(results)} cases."
    return caption.strip()


def _render_all_kinds(figure: Figure) -> dict[str, bytes]:
    return {kind: render(figure, kind) for kind in FIGURE_FORMATS}
