"""A grid of panels of curves under one legend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from thinwire.report.columns import describe
from thinwire.report.drawing.canvas import DPI, LETTER, add_axes, fit_text
from thinwire.report.drawing.events import Trail, key_entries, mark_events, trail_of
from thinwire.report.drawing.legend import add_legend
from thinwire.report.drawing.looks import Look, assign_looks
from thinwire.report.drawing.scales import Axis, values_in_view, x_axis, y_axis
from thinwire.report.panel import Panel
from thinwire.report.results import Trace, labelled_series

MOST_POINTS = 400
MARKERS_PER_CURVE = 5

# In inches. One panel fills a column of a two-column paper, and two the text width of a one-column paper.
SINGLE_WIDTH, CELL_WIDTH, AXES_HEIGHT = 3.4, 2.8, 1.7
BELOW, ABOVE, RIGHT, TITLE, UNDER_LEGEND = 0.45, 0.1, 0.16, 0.2, 0.06


@dataclass(frozen=True)
class Plot:
    """A panel's curves by (label, name), the axes that suit them, and where each curve meets its events."""

    title: str
    bands: dict[tuple[str, str], Trace]
    x: Axis
    y: Axis
    trails: list[Trail]


def figure_of(panels: Sequence[Panel], columns: int | None = None) -> Figure:
    plots = [_plan(panel) for panel in panels]
    # Methods with no curve here get a look too, so that the others keep theirs from figure to figure.
    looks = assign_looks(
        (label, series.name) for panel in panels for label, series in labelled_series(panel.sources).items()
    )
    columns = columns or (2 if len(plots) == 4 else min(len(plots), 3))
    rows = math.ceil(len(plots) / columns)
    cell_width = SINGLE_WIDTH if columns == 1 else CELL_WIDTH
    cell_height = BELOW + AXES_HEIGHT + ABOVE + (TITLE if any(plot.title for plot in plots) else 0)

    figure = Figure((columns * cell_width, 1), dpi=DPI)
    FigureCanvasAgg(figure)
    drawn = {key: look for key, look in looks.items() if any(key in plot.bands for plot in plots)}
    events = sorted({event for plot in plots for trail in plot.trails for event in trail.places})
    legends = add_legend(figure, [(_line(look), label) for (label, _), look in drawn.items()])
    legends += add_legend(figure, key_entries(events), below=legends, handle_length=0.4)
    figure.set_figheight(rows * cell_height + (legends + UNDER_LEGEND if drawn else 0))

    left = 0.32 + LETTER * max((len(text) for plot in plots for text in plot.y.ticks.values()), default=1)
    for index, plot in enumerate(plots):
        row, column = divmod(index, columns)
        corner = (column * cell_width + left, (rows - 1 - row) * cell_height + BELOW)
        axes = add_axes(figure, *corner, cell_width - left - RIGHT, AXES_HEIGHT)
        _draw_frame(axes, plot)
        axes.yaxis.set_label_coords((0.18 - left) / (cell_width - left - RIGHT), 0.5)
        for order, (key, band) in enumerate(plot.bands.items()):
            _draw_curve(axes, plot, band, looks[key], phase=(order + 0.5) / len(plot.bands))
        mark_events(axes, plot.trails, [looks[key].colour for key in plot.bands], events)
    return figure


def _plan(panel: Panel) -> Plot:
    shown, bands, diverged, from_start = panel.shown(), {}, [], set()
    for label, series in shown.items():
        band = series.trace(panel.column, panel.against)
        if panel.column == "consensus_gap" and len(band.x) > 1 and band.y[0] < 1e-4 * band.y[1]:
            band = Trace(*(part[1:] for part in band))  # agents start together: this is zero, or round-off
        if len(band.x):
            bands[label, series.name] = _thinned(band)
            diverged.append(series.diverged)
            if (
                len(band.x) > 2
                and band.x[0] == series.band(panel.against, "step").y[0]
                and series.seeds[0][0]["step"] == 0
            ):
                from_start.add(label)
    x = x_axis(describe(panel.against), [band.x for band in bands.values()], diverged, panel.x_scale)
    if x.log:  # the start lies at or near zero, and a line from it would suggest progress that was never measured
        bands = {key: Trace(*(part[key[0] in from_start :] for part in band)) for key, band in bands.items()}
        x = x_axis(describe(panel.against), [band.x for band in bands.values()], diverged, "log")
    parts = [part[band.x > 0] if x.log else part for band in bands.values() for part in (band.y, band.low, band.high)]
    in_view = values_in_view(parts, [flagged for flagged in diverged for _ in range(3)])
    y = y_axis(describe(panel.column), in_view, panel.y_scale)
    trails = [trail_of(band, shown[label].events, x, y) for (label, _), band in bands.items()]
    return Plot(panel.title, bands, x, y, trails)


def _thinned(band: Trace) -> Trace:
    """Evenly spaced points, and more near the start, where curves are steep and a log axis is wide."""
    count = len(band.x)
    if count <= MOST_POINTS:
        return band
    places = np.concatenate([np.linspace(1, count, MOST_POINTS * 3 // 4), np.geomspace(1, count, MOST_POINTS // 4)])
    kept = np.unique(places.round().astype(int)) - 1
    return Trace(*(part[kept] for part in band))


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


def _draw_frame(axes: Axes, plot: Plot) -> None:
    axes.set(xscale="log" if plot.x.log else "linear", yscale="log" if plot.y.log else "linear")
    axes.set(xlim=(plot.x.low, plot.x.high), ylim=(plot.y.low, plot.y.high))
    for side, axis, letters in ((axes.xaxis, plot.x, 34), (axes.yaxis, plot.y, 28)):
        side.set_minor_locator(NullLocator())
        side.set_ticks(list(axis.ticks), list(axis.ticks.values()))
        side.set_label_text(fit_text(axis.title, letters))
    axes.xaxis.set_label_coords(0.5, -0.25 / AXES_HEIGHT)
    axes.set_title(fit_text(plot.title, 34), y=1)
    axes.grid(True)
    if not plot.bands:
        axes.text(0.5, 0.5, "not measured", ha="center", va="center", color="#666666", transform=axes.transAxes)


def _draw_curve(axes: Axes, plot: Plot, band: Trace, look: Look, phase: float) -> None:
    x, y = plot.x.clip(band.x), plot.y.clip(band.y)
    if (band.low < band.high).any():
        low, high = np.fmax(plot.y.clip(band.low), plot.y.low), plot.y.clip(band.high)
        axes.fill_between(x, low, high, color=look.colour, alpha=0.16, linewidth=0)
    line = _line(look)
    line.set_data(x, y)
    line.set_markevery(_marker_places(np.log(x) if plot.x.log else x, y, phase))
    axes.add_line(line)


def _marker_places(x: np.ndarray, y: np.ndarray, phase: float) -> list[int]:
    """Evenly along the curve, from a different start for each method, so that coinciding curves both show."""
    drawn = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(drawn) < 2:
        return drawn.tolist()
    x = x[drawn]
    wanted = x[0] + (x[-1] - x[0]) * (np.arange(MARKERS_PER_CURVE) + phase) / MARKERS_PER_CURVE
    return np.unique(drawn[np.abs(x - wanted[:, None]).argmin(axis=1)]).tolist()
