"""A grid of panels of curves under one legend."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from thinwire.errors import InputError
from thinwire.report.columns import describe
from thinwire.report.drawing.canvas import DPI, add_axes, place
from thinwire.report.drawing.events import key_entries, mark_events, trail_of
from thinwire.report.drawing.frame import draw_frame, tick_width
from thinwire.report.drawing.legend import add_legend
from thinwire.report.drawing.looks import Look, assign_looks
from thinwire.report.drawing.plots import Key, Plot, plan
from thinwire.report.drawing.scales import Axis, y_axis
from thinwire.report.panel import Panel
from thinwire.report.results import Trace

MARKERS_PER_CURVE = 5
FEW_POINTS = 8  # each of so few gets a marker, to show where the line rests on a measurement

# In inches. One panel fills a column of a two-column paper, and two the text width of a one-column paper.
SINGLE_WIDTH, CELL_WIDTH, AXES_HEIGHT, SMALLEST_AXES = 3.4, 2.8, 1.7, 0.4
BELOW, ABOVE, LEFT, RIGHT, TITLE, UNDER_LEGEND = 0.47, 0.16, 0.34, 0.24, 0.16, 0.02


def figure_of(
    panels: Sequence[Panel],
    columns: int | None = None,
    size: tuple[float, float] | None = None,
    math: bool = False,
    same_y: bool = False,
) -> Figure:
    plots = [plan(panel) for panel in panels]
    pooled = np.concatenate([plot.values for plot in plots])
    y_axes = [
        y_axis(describe(panel.column), pooled if same_y else plot.values, panel.y_scale, panel.y_limits)
        for panel, plot in zip(panels, plots, strict=True)
    ]
    trails = [
        [trail_of(band, plot.series[key].events, plot.x, y) for key, band in plot.bands.items()]
        for plot, y in zip(plots, y_axes, strict=True)
    ]
    events = sorted({event for each in trails for trail in each for event in trail.places})
    # Methods with no curve here get a look too, so that the others keep theirs from figure to figure.
    looks = assign_looks((label, series.name) for panel in panels for label, series in panel.methods().items())

    columns = columns or (2 if len(plots) == 4 else min(len(plots), 3))
    rows = ceil(len(plots) / columns)
    cell_width = size[0] / columns if size else SINGLE_WIDTH if columns == 1 else CELL_WIDTH
    _require_room(cell_width - LEFT - RIGHT, size)
    figure = Figure((columns * cell_width, 1), dpi=DPI)
    FigureCanvasAgg(figure)
    entries = [(_line(look), text) for key, look in looks.items() if (text := _legend_text(key, plots)) is not None]
    legends = add_legend(figure, entries, math=math)
    legends += add_legend(figure, key_entries(events), below=legends, handle_length=0.4) + UNDER_LEGEND
    margins = BELOW + ABOVE + (TITLE if any(panel.title for panel in panels) else 0)
    height = (size[1] - legends) / rows - margins if size else AXES_HEIGHT
    _require_room(height, size)
    figure.set_figheight(size[1] if size else rows * (height + margins) + legends)

    for plot, y, met in zip(plots, y_axes, trails, strict=True):
        axes = add_axes(figure, 0, 0, cell_width - LEFT - RIGHT, height)
        draw_frame(axes, plot.panel, plot.x, y, math)
        for order, (key, band) in enumerate(plot.bands.items()):
            _draw_curve(axes, plot.x, y, band, looks[key], phase=(order + 0.5) / len(plot.bands))
        if not plot.bands:
            axes.text(0.5, 0.5, "not measured", ha="center", va="center", color="#666666", transform=axes.transAxes)
        mark_events(axes, met, [looks[key].colour for key in plot.bands], events)

    left = LEFT + max(map(tick_width, figure.axes))
    width = cell_width - left - RIGHT
    _require_room(width, size)
    for index, axes in enumerate(figure.axes):
        row, column = divmod(index, columns)
        place(axes, column * cell_width + left, (rows - 1 - row) * (height + margins) + BELOW, width, height)
        axes.xaxis.set_label_coords(0.5, -0.27 / height)
        axes.yaxis.set_label_coords((0.18 - left) / width, 0.5)
    return figure


def _require_room(inches: float, size: tuple[float, float] | None) -> None:
    if size and not inches >= SMALLEST_AXES:
        raise InputError(f"a size of {size} inches leaves no room for the panels beside their legend and labels")


def _legend_text(key: Key, plots: Sequence[Plot]) -> str | None:
    drawn = [(plot.panel, plot.series[key]) for plot in plots if key in plot.bands]
    if not drawn:
        return None
    panel, first = drawn[0]
    runs = [run for series in {id(series): series for _, series in drawn}.values() for run in series.runs]
    diverged = sum(run.get("status") == "diverged" for run in runs)
    remark = " (diverged)" if diverged == len(runs) else f" ({diverged} of {len(runs)} diverged)"
    return panel.renamed(key[0], first) + remark * bool(diverged)


def _line(look: Look) -> Line2D:
    return Line2D(
        [],
        [],
        color=look.colour,
        linestyle=(0, look.dashes) if look.dashes else "-",
        linewidth=1.25,
        marker=look.marker,
        markersize=5.5 if look.marker == "*" else 4,
        markerfacecolor="white",
        markeredgewidth=0.9,
        zorder=3 if look.dashes else 2,  # a solid line shows through the dashes that coincide with it
    )


def _draw_curve(axes: Axes, across: Axis, up: Axis, band: Trace, look: Look, phase: float) -> None:
    x, y = across.clip(band.x), up.clip(band.y)
    if (band.low < band.high).any():
        axes.fill_between(
            x, np.fmax(up.clip(band.low), up.low), up.clip(band.high), color=look.colour, alpha=0.16, linewidth=0
        )
    line = _line(look)
    line.set_data(x, y)
    line.set_markevery(_marker_places(across.share(band.x), across.shows(band.x) & np.isfinite(y), phase))
    axes.add_line(line)


def _marker_places(x: np.ndarray, is_drawn: np.ndarray, phase: float) -> list[int]:
    """Evenly along the curve, from a different start for each method, so that coinciding curves both show."""
    drawn = np.flatnonzero(is_drawn)
    if len(drawn) <= FEW_POINTS:
        return drawn.tolist()
    x = x[drawn]
    wanted = x[0] + (x[-1] - x[0]) * (np.arange(MARKERS_PER_CURVE) + phase) / MARKERS_PER_CURVE
    return np.unique(drawn[np.abs(x - wanted[:, None]).argmin(axis=1)]).tolist()
