"""Lays out a figure: a grid of panels under one legend. All lengths are in inches.

The legend comes first, as its height decides that of the panels or of the figure. The panels move to their places last,
once the width of their tick labels is known.
"""

from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from thinwire.errors import InputError
from thinwire.report.columns import describe
from thinwire.report.drawing.axes import Axis, choose_y_axis, draw_axes, y_tick_label_width
from thinwire.report.drawing.curves import PanelCurves, draw_curves, prepare_curves
from thinwire.report.drawing.event_marks import CurveEvents, event_legend_entries, locate_events, mark_events
from thinwire.report.drawing.line_styles import CurveKey, LineStyle, assign_line_styles
from thinwire.report.drawing.style import DPI, LETTER_WIDTH, add_axes, fit_text, move_axes, set_text
from thinwire.report.panel import Panel
from thinwire.report.results import Event

# A cell is a panel with its margins.
SINGLE_CELL_WIDTH = 3.4
"""One panel fills a column of a two-column paper."""
CELL_WIDTH = 2.8
"""Two panels fill the text width of a one-column paper."""
AXES_HEIGHT = 1.7
MIN_AXES_SIZE = 0.4
MARGIN_BELOW = 0.47
MARGIN_ABOVE = 0.16
MARGIN_LEFT = 0.34
"""The tick labels come on top of this."""
MARGIN_RIGHT = 0.24
TITLE_HEIGHT = 0.16
X_TITLE_DROP = 0.27
Y_TITLE_INSET = 0.18

MAX_LEGEND_COLUMNS = 6
LEGEND_HANDLE_ROOM = 0.58
GAP_UNDER_LEGEND = 0.02

Size = tuple[float, float]
LegendEntry = tuple[Line2D, str]


def grid_figure(
    panels: Sequence[Panel],
    columns: int | None = None,
    size: Size | None = None,
    math: bool = False,
    same_y: bool = False,
) -> Figure:
    """Draw the panels, as `draw_panels` describes. With `same_y`, each y axis is fitted to the values of all panels."""
    all_curves = [prepare_curves(panel) for panel in panels]
    y_axes = _choose_y_axes(all_curves, same_y)
    styles = _assign_styles(panels)
    events_by_panel = [
        _locate_events(curves, y_axis, styles) for curves, y_axis in zip(all_curves, y_axes, strict=True)
    ]
    events = _all_events(events_by_panel)

    columns = columns or _default_columns(len(panels))
    rows = ceil(len(panels) / columns)
    cell_width = _cell_width(columns, size)
    widest_axes = cell_width - MARGIN_LEFT - MARGIN_RIGHT
    _require_room(widest_axes, size)

    figure = Figure((columns * cell_width, 1), dpi=DPI)
    FigureCanvasAgg(figure)  # lets texts be measured
    legend_height = _add_legend(figure, _method_legend_entries(all_curves, styles), math=math)
    event_legend_height = _add_legend(figure, event_legend_entries(events), below=legend_height, handle_length=0.4)
    legend_height += event_legend_height + GAP_UNDER_LEGEND

    margins = MARGIN_BELOW + MARGIN_ABOVE
    if any(panel.title for panel in panels):
        margins += TITLE_HEIGHT
    axes_height = (size[1] - legend_height) / rows - margins if size else AXES_HEIGHT
    _require_room(axes_height, size)
    cell_height = axes_height + margins
    figure.set_figheight(size[1] if size else rows * cell_height + legend_height)

    for curves, y_axis, curve_events in zip(all_curves, y_axes, events_by_panel, strict=True):
        axes = add_axes(figure, 0, 0, widest_axes, axes_height)
        draw_axes(axes, curves.panel, curves.x_axis, y_axis, math)
        draw_curves(axes, curves, y_axis, styles)
        mark_events(axes, curve_events, events)

    left = MARGIN_LEFT + max(map(y_tick_label_width, figure.axes))
    axes_width = cell_width - left - MARGIN_RIGHT
    _require_room(axes_width, size)
    for index, axes in enumerate(figure.axes):
        row, column = divmod(index, columns)
        rows_below = rows - 1 - row
        move_axes(axes, column * cell_width + left, rows_below * cell_height + MARGIN_BELOW, axes_width, axes_height)
        axes.xaxis.set_label_coords(0.5, -X_TITLE_DROP / axes_height)
        axes.yaxis.set_label_coords((Y_TITLE_INSET - left) / axes_width, 0.5)
    return figure


def _choose_y_axes(all_curves: Sequence[PanelCurves], same_y: bool) -> list[Axis]:
    all_values = np.concatenate([curves.y_values for curves in all_curves])
    y_axes = []
    for curves in all_curves:
        panel = curves.panel
        values = all_values if same_y else curves.y_values
        y_axes.append(choose_y_axis(describe(panel.column), values, panel.y_scale, panel.y_limits))
    return y_axes


def _assign_styles(panels: Sequence[Panel]) -> dict[CurveKey, LineStyle]:
    """Give every method a style, even one with no curve here, so that the others keep theirs from figure to figure."""
    return assign_line_styles((label, series.name) for panel in panels for label, series in panel.all_methods().items())


def _locate_events(curves: PanelCurves, y_axis: Axis, styles: Mapping[CurveKey, LineStyle]) -> list[CurveEvents]:
    return [locate_events(curve, curves.x_axis, y_axis, styles[key].colour) for key, curve in curves.curves.items()]


def _all_events(events_by_panel: Sequence[Sequence[CurveEvents]]) -> list[Event]:
    """List the events that lie on any curve of the figure, in the order of their steps."""
    events: set[Event] = set()
    for curves in events_by_panel:
        for curve in curves:
            events.update(curve.points)
    return sorted(events)


def _default_columns(panels: int) -> int:
    return 2 if panels == 4 else min(panels, 3)


def _cell_width(columns: int, size: Size | None) -> float:
    if size:
        return size[0] / columns
    return SINGLE_CELL_WIDTH if columns == 1 else CELL_WIDTH


def _require_room(axes_size: float, size: Size | None) -> None:
    has_room = axes_size >= MIN_AXES_SIZE  # false for NaN too
    if size and not has_room:
        raise InputError(f"a size of {size} inches leaves no room for the panels beside their legend and labels")


# The legend.


def _method_legend_entries(
    all_curves: Sequence[PanelCurves], styles: Mapping[CurveKey, LineStyle]
) -> list[LegendEntry]:
    """Return an entry for each method that has a curve in some panel."""
    entries = []
    for key, style in styles.items():
        if showing := [curves for curves in all_curves if key in curves.curves]:
            entries.append((style.make_line(), _method_label(key, showing)))
    return entries


def _method_label(key: CurveKey, showing: Sequence[PanelCurves]) -> str:
    """Label a method as the first panel that shows it asks, and count its runs that diverged."""
    shown_series = [curves.curves[key].series for curves in showing]
    label = showing[0].panel.legend_label(key.label, shown_series[0])
    # Panels that show the same results have the same series, whose runs count once.
    distinct_series = {id(series): series for series in shown_series}.values()
    runs = sum(len(series.runs) for series in distinct_series)
    diverged = sum(len(series.diverged_runs) for series in distinct_series)
    if not diverged:
        return label
    if diverged == runs:
        return f"{label} (diverged)"
    return f"{label} ({diverged} of {runs} diverged)"


def _add_legend(
    figure: Figure, entries: Sequence[LegendEntry], below: float = 0, handle_length: float = 2.8, math: bool = False
) -> float:
    """Put a legend across the figure, `below` inches under its top, and return the legend's height."""
    if not entries:
        return 0
    width = figure.get_figwidth()
    handles = [handle for handle, _ in entries]
    labels = [label for _, label in entries]
    if not math:  # a formula must not be cut or wrapped
        letters_per_line = max(int((width - 0.7) / LETTER_WIDTH), 8)
        labels = [fit_text(label, letters_per_line, lines=2) for label in labels]
    # Some versions of Matplotlib drop a label that starts with an underscore, so the texts are set afterwards.
    legend = Legend(
        figure,
        handles,
        ["-"] * len(labels),
        loc="upper center",
        bbox_to_anchor=(0, 0, 1, 1),
        bbox_transform=figure.transFigure + ScaledTranslation(0, -below, figure.dpi_scale_trans),
        ncols=_legend_columns(labels, width),
        handlelength=handle_length,
        handletextpad=0.5,
        columnspacing=1.2,
        labelspacing=0.3,
        borderaxespad=0.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        set_text(text, label, math)
    figure.legends.append(legend)
    return legend.get_window_extent().height / DPI


def _legend_columns(labels: Sequence[str], width: float) -> int:
    """Return the number of columns that fits the labels into this width in the fewest rows."""
    fewest_rows = ceil(len(labels) / MAX_LEGEND_COLUMNS)
    for rows in range(fewest_rows, len(labels)):
        columns = [labels[start : start + rows] for start in range(0, len(labels), rows)]
        longest_labels = [max(map(len, column)) for column in columns]
        if sum(LEGEND_HANDLE_ROOM + 0.92 * LETTER_WIDTH * letters for letters in longest_labels) <= width:
            return len(columns)
    return 1
