"""Panels as a figure's file. Matplotlib is loaded only when one is drawn."""

from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import InputError, unknown
from thinwire.folders.writing import writing
from thinwire.report.panel import Panel


def draw_panels(panels: Sequence[Panel], path: Path, columns: int | None = None) -> None:
    """Draw a grid of panels, `columns` wide, under one legend. The suffix of `path` picks the format."""
    path = Path(path) if Path(path).suffix else Path(f"{path}.png")
    content = render_panels(panels, path.suffix[1:].lower(), columns)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def render_panels(panels: Sequence[Panel], kind: str, columns: int | None) -> bytes:
    from thinwire.report.drawing import canvas, curves

    if not panels:
        raise InputError("a figure needs at least one panel")
    for panel in panels:
        _check_names(panel)
    with canvas.paper_style():
        return canvas.render(curves.figure_of(panels, columns), kind)


def _check_names(panel: Panel) -> None:
    columns = dict.fromkeys(column for results in panel.sources for column in results.columns if column != "method")
    labels = dict.fromkeys(label for results in panel.sources for label in results.series)
    for column in (panel.column, panel.against):
        if columns and column not in columns:
            raise unknown("column", column, columns)
    for label in panel.labels or ():
        if label not in labels:
            raise unknown("method label", label, labels)
