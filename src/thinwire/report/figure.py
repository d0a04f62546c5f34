"""Panels as a figure and its file. Matplotlib is loaded only when one is drawn."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from thinwire.errors import InputError, unknown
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

    The suffix of `path` picks the file's format. `size` is the width and height in inches. With `math`, what stands
    between dollar signs in titles and labels is set as a formula.
    """
    from thinwire.report.drawing import canvas, curves

    panels = [panels] if isinstance(panels, Panel) else panels
    _check(panels)
    with canvas.paper_style():
        figure = curves.figure_of(panels, columns, size, math)
        if path is not None:
            path = Path(path) if Path(path).suffix else Path(f"{path}.png")
            content = canvas.render(figure, path.suffix[1:].lower())
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    return figure


def render_panels(panels: Sequence[Panel], kind: str, columns: int | None) -> bytes:
    from thinwire.report.drawing import canvas

    with canvas.paper_style():
        return canvas.render(draw_panels(panels, columns=columns), kind)


def _check(panels: Sequence[Panel]) -> None:
    if not panels:
        raise InputError("a figure needs at least one panel")
    for panel in panels:
        _check_names(panel)
        _check_limits("x_limits", panel.x_limits, panel.x_scale)
        _check_limits("y_limits", panel.y_limits, panel.y_scale)


def _check_names(panel: Panel) -> None:
    columns = dict.fromkeys(column for results in panel.sources for column in results.columns if column != "method")
    series = [each for results in panel.sources for each in results.series.values()]
    known = dict.fromkeys([*(each.label for each in series), *(each.method for each in series)])
    for column in (panel.column, panel.against):
        if columns and column not in columns:
            raise unknown("column", column, columns)
    if isinstance(panel.labels, str):
        raise InputError(f"labels is a list, as in labels=[{panel.labels!r}]")
    for label in panel.labels or ():
        if label not in known:
            raise unknown("method label", label, known)


def _check_limits(name: str, limits: Limits, scale: Scale) -> None:
    given = [limit for limit in limits if limit is not None]
    if len(limits) != 2 or not all(map(isfinite, given)) or sorted(set(given)) != given:
        raise InputError(f"{name} should be (low, high), each a finite number or None, and not {limits}")
    if scale == "log" and min(given, default=1) <= 0:
        raise InputError(f"{name} must be above 0 on a log scale, and not {limits}")
