"""Which figures a report's page has, each with its title, its caption and its files.

Matplotlib is loaded only when one is drawn, so a process that has workers for that never loads it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from thinwire.report.columns import describe, filled_metrics, meaning
from thinwire.report.file_names import figure_stems
from thinwire.report.panel import Panel
from thinwire.report.results import Results, folder_names, series_by_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from thinwire.workers import Workers

COSTS_DRAWN = ("bytes_per_agent", "samples_per_agent", "step", "seconds")
MAX_CASES = 12
SUPERSEDED_BY = {"accuracy": "test_accuracy", "local_loss": "loss", "local_test_accuracy": "test_accuracy"}
"""Each of these metrics gets a figure only if it was measured more often than the better one beside it."""


@dataclass(frozen=True)
class Picture:
    """A figure on the page."""

    title: str
    caption: str
    stem: str
    """The name of its files, without their suffixes."""
    make_figure: Callable[[], "Figure"]
    contents: dict[str, bytes] = field(default_factory=dict)
    """The content of each file, by its kind, such as "png". `draw_pictures` fills this."""


def metric_pictures(results: Sequence[Results]) -> list[Picture]:
    """Return a picture for each metric."""
    built_in_columns = {column for result in results for column in result.built_in_columns}
    layout = _panel_per_case if _needs_panel_per_case(results) else _panel_per_cost
    return [
        Picture(describe(metric).title, _caption(results, metric), stem, partial(layout, results, metric))
        for metric, stem in figure_stems(_metrics_worth_drawing(results), built_in_columns).items()
    ]


def agent_pictures(results: Results, stem_suffix: str) -> list[Picture]:
    """Return pictures of the graph and of each agent's classes, where the summary has those."""
    pictures = []
    if results.network.get("links") is not None:
        caption = "Which agents exchange messages."
        pictures.append(Picture("Graph", caption, f"graph{stem_suffix}", partial(_graph, results)))
    if any(results.data.get("class_counts") or []):
        caption = "How each agent's training rows divide among the classes."
        pictures.append(Picture("Classes", caption, f"classes{stem_suffix}", partial(_classes, results)))
    return pictures


def draw_pictures(pictures: Sequence[Picture], kinds: Sequence[str], painters: "Workers | None") -> None:
    """Fill in each picture's files of these kinds. If there are `painters`, they do the drawing."""
    tasks = [partial(_render, picture.make_figure, kinds) for picture in pictures]
    drawn = painters.results_of(tasks) if painters else [task() for task in tasks]
    for picture, contents in zip(pictures, drawn, strict=True):
        picture.contents.update(contents)


def _render(make_figure: Callable[[], "Figure"], kinds: Sequence[str]) -> dict[str, bytes]:
    from thinwire.report.drawing.style import paper_style, render

    with paper_style():
        figure = make_figure()
        return {kind: render(figure, kind) for kind in kinds}


def _graph(results: Results) -> "Figure":
    from thinwire.report.drawing.agents import graph_figure

    return graph_figure(results.data.get("agents") or 1, results.network["links"])


def _classes(results: Results) -> "Figure":
    from thinwire.report.drawing.agents import classes_figure

    return classes_figure(results.data["class_counts"], results.data.get("classes"))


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


def _panel_per_cost(results: Sequence[Results], metric: str) -> "Figure":
    """Draw all the results overlaid, with a panel for each cost that was measured."""
    from thinwire.report.drawing.grid import grid_figure

    methods = series_by_label(results).values()
    costs = [cost for cost in COSTS_DRAWN if any(series.has(cost) for series in methods)]
    return grid_figure([Panel(results, metric, cost) for cost in costs])


def _panel_per_case(results: Sequence[Results], metric: str) -> "Figure":
    """Draw a panel for each case, first against bytes and then against steps."""
    from thinwire.report.drawing.grid import grid_figure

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
