"""Chooses the scale and limits of each axis from the curves on it, and draws its ticks and title."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, log10

import matplotlib.axis
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import (
    EngFormatter,
    LogFormatterSciNotation,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from thinwire.report.columns import COSTS, Column
from thinwire.report.drawing.style import LETTER_WIDTH, fit_text, set_text
from thinwire.report.panel import Limits, Panel, Scale

# Beyond these sizes, Matplotlib's transforms may overflow.
TINY = 1e-100
HUGE = 1e100

BLOW_UP_FACTOR = 1e6
"""A curve that grows by more than this has blown up, even if its run did not end as diverged."""
LOG_Y_RATIO = 12
"""A y axis is logarithmic if its values differ by more than this factor."""
LOG_X_RATIO = 5
"""An x axis of costs is logarithmic if the methods' totals differ by more than this factor."""

# The room that a tick needs, in inches.
X_TICK_ROOM = 0.55
Y_TICK_ROOM = 0.28


@dataclass(frozen=True)
class Axis:
    """The scale and limits that were chosen for one axis of a panel."""

    column: Column
    is_log: bool
    low: float
    high: float

    def shows(self, values: np.ndarray) -> np.ndarray:
        """Return for each value whether it lies within the limits."""
        return (self.low <= values) & (values <= self.high)

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Make values safe to draw. A blow-up still leaves through the top, and on a log axis a zero becomes a gap."""
        if self.is_log:
            return np.where(values <= 0, np.nan, np.clip(values, self.low / 1e12, self.high * 1e12))
        reach = 1e3 * (self.high - self.low)
        return np.clip(values, self.low - reach, self.high + reach)

    def share(self, values: np.ndarray) -> np.ndarray:
        """Return how far along the axis each value is drawn, from 0 at the low limit to 1 at the high one."""
        scale = np.log if self.is_log else np.asarray
        return (scale(self.clip(values)) - scale(self.low)) / (scale(self.high) - scale(self.low))


def values_to_show(curves: Sequence[np.ndarray], diverged: Sequence[bool]) -> np.ndarray:
    """Return the values that a y axis should show: all of a sound curve, and of a blown-up one those near the others.

    `diverged` says for each curve whether one of its runs diverged.
    """
    sound = [np.empty(0)]
    blown_up = []
    for values, has_diverged in zip(curves, diverged, strict=True):
        finite = _finite(values)
        has_grown = (np.abs(finite) > BLOW_UP_FACTOR * max(_first_magnitude(finite), 1)).any()
        if has_diverged or has_grown or len(finite) < len(values):
            blown_up.append(finite)
        else:
            sound.append(finite)

    ceiling = 3 * np.abs(np.concatenate(sound)).max(initial=0)
    if ceiling == 0:  # with nothing sound to protect, there is room to show the climb
        starts = [_first_magnitude(values) for values in blown_up if values.any()]
        ceiling = 1e3 * min(starts, default=0)
    return np.concatenate(sound + [values[np.abs(values) <= ceiling] for values in blown_up])


def choose_y_axis(column: Column, values: np.ndarray, scale: Scale, limits: Limits) -> Axis:
    """Fit an axis to a metric's values. By default it is logarithmic if they span a wide range and none is negative."""
    values = _within(values, limits)
    if scale == "auto":
        suits_log = column.unit != "fraction" and values.min(initial=0) >= 0
        scale = "log" if suits_log and _max_over_min(values[values > TINY]) > LOG_Y_RATIO else "linear"
    return _fit_axis(column, values, scale, limits)


def choose_x_axis(
    column: Column, curves: Sequence[np.ndarray], diverged: Sequence[bool], scale: Scale, limits: Limits
) -> Axis:
    """Fit an axis to the curves' x values.

    By default it is logarithmic if methods spend such different amounts that the frugal ones would hug the left edge.
    """
    curves = [_finite(x) for x in curves]
    if scale == "auto":
        sound_curves = [x for x, has_diverged in zip(curves, diverged, strict=True) if not has_diverged]
        totals = np.array([x.max(initial=0) for x in sound_curves])
        is_cost = column in COSTS.values()
        scale = "log" if is_cost and _max_over_min(totals[totals > 0]) > LOG_X_RATIO else "linear"
    values = _within(np.concatenate([np.empty(0), *curves]), limits)
    return _fit_axis(column, values, scale, limits)


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.abs(values) < HUGE]


def _first_magnitude(values: np.ndarray) -> float:
    """Return the size of the first value that is not zero, or zero if there is none."""
    nonzero = values[values != 0]
    return abs(nonzero[0]) if len(nonzero) else 0.0


def _max_over_min(positive: np.ndarray) -> float:
    return float(positive.max() / positive.min()) if len(positive) else 1.0


def _within(values: np.ndarray, limits: Limits) -> np.ndarray:
    """Return the values between the limits, and the limits themselves."""
    low, high = _fill_in(limits, -np.inf, np.inf)
    inside = values[(low <= values) & (values <= high)]
    return np.append(inside, [limit for limit in limits if limit is not None])


def _fill_in(limits: Limits, default_low: float, default_high: float) -> tuple[float, float]:
    low, high = limits
    if low is None:
        low = default_low
    if high is None:
        high = default_high
    return low, high


def _fit_axis(column: Column, values: np.ndarray, scale: Scale, limits: Limits) -> Axis:
    """Put limits around the values where the user gave none. With nothing positive to show, the axis is linear."""
    positive = values[values > TINY]
    limits_are_positive = all(limit is None or limit > 0 for limit in limits)
    is_log = scale == "log" and len(positive) > 0 and limits_are_positive
    if is_log:
        low_exponent, high_exponent = _range_with_margin(np.log10(positive))
        low, high = _fill_in(limits, 10**low_exponent, 10**high_exponent)
    else:
        shown = values if len(values) else np.array([0.0, 1.0])
        low, high = _fill_in(limits, *_range_with_margin(shown))
    return Axis(column, is_log, low, high)


def _range_with_margin(values: np.ndarray) -> tuple[float, float]:
    low = float(values.min())
    high = float(values.max())
    magnitude = max(abs(low), abs(high))
    if high - low > max(1e-6 * magnitude, TINY):
        margin = 0.04 * (high - low)
    elif magnitude > TINY:  # the values are all but equal
        margin = 0.1 * magnitude
    else:  # and they are zero
        margin = 0.5
    return low - margin, high + margin


def draw_axes(axes: Axes, panel: Panel, x: Axis, y: Axis, math: bool) -> None:
    """Give a panel its scales, limits, ticks, titles and grid."""
    axes.set(xscale="log" if x.is_log else "linear", yscale="log" if y.is_log else "linear")
    axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high))
    width = axes.bbox.width / axes.figure.dpi
    height = axes.bbox.height / axes.figure.dpi
    _set_ticks(axes.xaxis, x, max_ticks=max(int(width / X_TICK_ROOM), 2))
    _set_ticks(axes.yaxis, y, max_ticks=max(int(height / Y_TICK_ROOM), 2))
    _set_axis_title(axes.xaxis, x.column, panel.x_label, width, math)
    _set_axis_title(axes.yaxis, y.column, panel.y_label, height, math)
    axes.set_title("", y=1)
    title = panel.title if math else fit_text(panel.title, _letters_along(width))
    set_text(axes.title, title, math)
    axes.grid(True)


def y_tick_label_width(axes: Axes) -> float:
    """Return the width of the widest tick label on the y axis, in inches."""
    widths = [label.get_window_extent().width for label in axes.get_yticklabels()]
    return max(widths, default=0) / axes.figure.dpi


def _letters_along(inches: float) -> int:
    """Return how long a title may be along a side of this length, which it may overhang a little."""
    return max(8, int(1.25 * inches / LETTER_WIDTH))


def _set_axis_title(side: matplotlib.axis.Axis, column: Column, given: str | None, inches: float, math: bool) -> None:
    if given is not None:
        set_text(side.label, given, math)
        return
    title = f"{column.title} (s)" if column.unit == "seconds" else column.title
    set_text(side.label, fit_text(title, _letters_along(inches)), math=False)


def _set_ticks(side: matplotlib.axis.Axis, axis: Axis, max_ticks: int) -> None:
    """Choose where the ticks are, and write their labels in the column's unit."""
    unit = axis.column.unit
    is_whole = unit in ("bytes", "count")
    if axis.is_log:
        _set_log_ticks(side, axis, max_ticks, has_long_labels=is_whole)
    else:
        side.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 5, 10], integer=is_whole))

    side.set_minor_formatter(NullFormatter())
    if unit == "bytes":
        side.set_major_formatter(EngFormatter("B"))
    elif unit == "count":
        side.set_major_formatter("{x:z,.0f}" if axis.high < 1e5 else EngFormatter(sep=""))
    elif unit == "fraction" and not axis.is_log:
        whole_percents_suffice = axis.high - axis.low > 0.06
        side.set_major_formatter(PercentFormatter(1, decimals=0 if whole_percents_suffice else None))


def _set_log_ticks(side: matplotlib.axis.Axis, axis: Axis, max_ticks: int, has_long_labels: bool) -> None:
    """Replace Matplotlib's ticks at the powers of ten, where those would be too many or too few."""
    decades_per_tick = log10(axis.high / axis.low) / max_ticks
    if has_long_labels and decades_per_tick > log10(3):
        side.set_major_locator(LogLocator(10.0 ** ceil(decades_per_tick), numticks=20))
        side.set_minor_locator(LogLocator(subs="all"))
    elif axis.high < 100 * axis.low:
        side.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
        needs_no_exponent = axis.low > 1e-4 and axis.high < 1e4
        side.set_major_formatter("{x:g}" if needs_no_exponent else LogFormatterSciNotation(minor_thresholds=(inf, inf)))
