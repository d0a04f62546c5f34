"""`draw_panels`, which checks a user's panels, draws them and saves the figure. Only then is Matplotlib loaded."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from thinwire.errors import InputError, unknown
from thinwire.report.columns import all_columns
from thinwire.report.panel import Limits, Panel, Scale
from thinwire.writing import writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_panels(
    panels: Panel | Sequence[Panel],
    path: Path | str | None = None,
    columns: int | None = None,
    *,
    size: tuple[float, float] | None = None,
    math: bool = False,
) -> "Figure":
    """Draw a grid of panels, `columns` wide, under one legend, and return the Matplotlib figure.

    The figure is saved if there is a `path`, whose suffix picks the format. `size` is the width and height in inches.
    With `math`, what stands between dollar signs in titles and labels is set as a formula. `Panel` has an example.
    """
    from thinwire.report.drawing.grid import grid_figure
    from thinwire.report.drawing.style import paper_style

    if isinstance(panels, Panel):
        panels = [panels]
    _check_panels(panels)
    with paper_style():
        figure = grid_figure(panels, columns, size, math)
        if path is not None:
            _save(figure, path)
    return figure


def render_panels(panels: Sequence[Panel], kind: str, columns: int | None) -> bytes:
    """Draw the panels, and return the content of a file of this kind, such as "pdf"."""
    from thinwire.report.drawing.style import paper_style, render

    with paper_style():
        return render(draw_panels(panels, columns=columns), kind)


def _save(figure: "Figure", path: Path | str) -> None:
    from thinwire.report.drawing.style import render

    file = Path(path) if Path(path).suffix else Path(f"{path}.png")
    content = render(figure, file.suffix.removeprefix(".").lower())
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def _check_panels(panels: Sequence[Panel]) -> None:
    if not panels:
        raise InputError("a figure needs at least one panel")
    for panel in panels:
        _check_columns(panel)
        _check_labels(panel)
        _check_limits("x_limits", panel.x_limits, panel.x_scale)
        _check_limits("y_limits", panel.y_limits, panel.y_scale)


def _check_columns(panel: Panel) -> None:
    known = [column for column in all_columns(panel.results_list) if column != "method"]
    for column in (panel.column, panel.against):
        if known and column not in known:
            raise unknown("column", column, known)


def _check_labels(panel: Panel) -> None:
    if isinstance(panel.labels, str):
        raise InputError(f"labels is a list, as in labels=[{panel.labels!r}]")
    every_series = [series for results in panel.results_list for series in results.series.values()]
    full_labels = [series.label for series in every_series]
    methods = [series.method for series in every_series]
    known = dict.fromkeys(full_labels + methods)
    for label in panel.labels or ():
        if label not in known:
            raise unknown("method label", label, known)


def _check_limits(name: str, limits: Limits, scale: Scale) -> None:
    given = [limit for limit in limits if limit is not None]
    is_rising = len(given) < 2 or given[0] < given[1]
    if len(limits) != 2 or not all(map(isfinite, given)) or not is_rising:
        raise InputError(f"{name} should be (low, high), each a finite number or None, and not {limits}")
    if scale == "log" and any(limit <= 0 for limit in given):
        raise InputError(f"{name} must be above 0 on a log scale, and not {limits}")
