"""Works out which curves a panel has and which of their points are shown, and draws them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from thinwire.report.columns import describe
from thinwire.report.drawing.axes import Axis, choose_x_axis, values_to_show
from thinwire.report.drawing.line_styles import CurveKey, LineStyle
from thinwire.report.panel import Panel, Scale
from thinwire.report.results import Series, Trace

MAX_POINTS = 400
MARKERS_PER_CURVE = 5
FEW_POINTS = 8
"""Each of so few points gets a marker, to show where the line rests on a measurement."""
WITHOUT_FIRST = slice(1, None)


@dataclass(frozen=True)
class Curve:
    series: Series
    trace: Trace


@dataclass(frozen=True)
class PanelCurves:
    """A panel's curves, ready to draw. The y axis is chosen later, as several panels may share its limits."""

    panel: Panel
    curves: dict[CurveKey, Curve]
    """Only those that have points."""
    x_axis: Axis
    y_values: np.ndarray
    """The values that the y axis should show."""


def prepare_curves(panel: Panel) -> PanelCurves:
    """Compute a panel's curves, and choose the x axis that suits them."""
    curves = {}
    starts_at_step_zero = []
    for label, series in panel.shown_methods().items():
        trace = _trace_to_draw(panel, series)
        if len(trace.x) == 0:
            continue
        key = CurveKey(label, series.name)
        curves[key] = Curve(series, trace)
        if len(trace.x) > 2 and _starts_at_step_zero(panel, series, trace):
            starts_at_step_zero.append(key)

    x_axis = _fit_x_axis(panel, curves, panel.x_scale)
    if x_axis.is_log:
        # The start lies at or near zero, and a line from it would suggest progress that was never measured.
        for key in starts_at_step_zero:
            curves[key] = Curve(curves[key].series, curves[key].trace.select(WITHOUT_FIRST))
        x_axis = _fit_x_axis(panel, curves, "log")
    return PanelCurves(panel, curves, x_axis, _y_values(curves, x_axis))


def _trace_to_draw(panel: Panel, series: Series) -> Trace:
    trace = series.trace(panel.column, panel.against)
    if panel.column == "consensus_gap" and len(trace.x) > 1 and trace.y[0] < 1e-4 * trace.y[1]:
        trace = trace.select(WITHOUT_FIRST)  # agents start together, so the first gap is zero or round-off
    is_zoomed = any(limit is not None for limit in panel.x_limits)
    return trace if is_zoomed else _thin_out(trace)


def _thin_out(trace: Trace) -> Trace:
    """Keep evenly spaced points of a long curve, and more near the start, where it is steep and a log axis is wide."""
    count = len(trace.x)
    if count <= MAX_POINTS:
        return trace
    even = np.linspace(1, count, MAX_POINTS * 3 // 4)
    early = np.geomspace(1, count, MAX_POINTS // 4)
    indices = np.unique(np.concatenate([even, early]).round().astype(int)) - 1
    return trace.select(indices)


def _starts_at_step_zero(panel: Panel, series: Series, trace: Trace) -> bool:
    """Return whether the run was evaluated at step 0, and the curve's first point lies where that evaluation does."""
    first_row = series.seeds[0][0]
    x_at_start = series.band(panel.against, "step").y[0]
    return bool(first_row["step"] == 0 and trace.x[0] == x_at_start)


def _fit_x_axis(panel: Panel, curves: Mapping[CurveKey, Curve], scale: Scale) -> Axis:
    x_values = [curve.trace.x for curve in curves.values()]
    diverged = [curve.series.diverged for curve in curves.values()]
    return choose_x_axis(describe(panel.against), x_values, diverged, scale, panel.x_limits)


def _y_values(curves: Mapping[CurveKey, Curve], x_axis: Axis) -> np.ndarray:
    """Return what the y axis should show of the medians and their bands, over the stretch that the x axis shows."""
    lines = []
    diverged = []
    for curve in curves.values():
        visible = curve.trace.select(x_axis.shows(curve.trace.x))
        for line in (visible.y, visible.low, visible.high):
            lines.append(line)
            diverged.append(curve.series.diverged)
    return values_to_show(lines, diverged)


def draw_curves(axes: Axes, prepared: PanelCurves, y_axis: Axis, styles: Mapping[CurveKey, LineStyle]) -> None:
    """Draw each curve as a line with markers, in a band from the lowest seed to the highest."""
    if not prepared.curves:
        axes.text(0.5, 0.5, "not measured", ha="center", va="center", color="#666666", transform=axes.transAxes)
    for index, (key, curve) in enumerate(prepared.curves.items()):
        # Each curve's markers start at a different place, so that curves that coincide all show.
        marker_offset = (index + 0.5) / len(prepared.curves)
        _draw_curve(axes, prepared.x_axis, y_axis, curve.trace, styles[key], marker_offset)


def _draw_curve(axes: Axes, x_axis: Axis, y_axis: Axis, trace: Trace, style: LineStyle, marker_offset: float) -> None:
    x = x_axis.clip(trace.x)
    y = y_axis.clip(trace.y)
    if (trace.low < trace.high).any():
        band_bottom = np.fmax(y_axis.clip(trace.low), y_axis.low)
        band_top = y_axis.clip(trace.high)
        axes.fill_between(x, band_bottom, band_top, color=style.colour, alpha=0.16, linewidth=0)
    is_drawn = x_axis.shows(trace.x) & np.isfinite(y)
    line = style.make_line()
    line.set_data(x, y)
    line.set_markevery(_marked_points(x_axis.share(trace.x), is_drawn, marker_offset))
    axes.add_line(line)


def _marked_points(x_shares: np.ndarray, is_drawn: np.ndarray, offset: float) -> list[int]:
    """Return the indices of points that are evenly spread along the x axis. `offset` is a share of their spacing."""
    drawn = np.flatnonzero(is_drawn)
    if len(drawn) <= FEW_POINTS:
        return drawn.tolist()
    x = x_shares[drawn]
    wanted = x[0] + (x[-1] - x[0]) * (np.arange(MARKERS_PER_CURVE) + offset) / MARKERS_PER_CURVE
    nearest = np.abs(x - wanted[:, None]).argmin(axis=1)
    return np.unique(drawn[nearest]).tolist()
