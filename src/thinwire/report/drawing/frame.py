"""A panel's axes, with their titles and the units of their ticks."""

from math import ceil, inf, log10

from matplotlib import axis as sides
from matplotlib.axes import Axes
from matplotlib.ticker import (
    EngFormatter,
    LogFormatterSciNotation,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from thinwire.report.drawing.canvas import LETTER, fit_text, write
from thinwire.report.drawing.scales import Axis
from thinwire.report.panel import Panel


def draw_frame(axes: Axes, panel: Panel, x: Axis, y: Axis, math: bool) -> None:
    axes.set(xscale="log" if x.log else "linear", yscale="log" if y.log else "linear")
    axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high))
    width, height = (pixels / axes.figure.dpi for pixels in axes.bbox.size)
    _use_unit(axes.xaxis, x, room=int(width / 0.55))
    _use_unit(axes.yaxis, y, room=int(height / 0.28))
    across, up = (max(8, int(1.25 * inches / LETTER)) for inches in (width, height))
    for side, axis, label, letters in ((axes.xaxis, x, panel.x_label, across), (axes.yaxis, y, panel.y_label, up)):
        title = axis.column.title + " (s)" * (axis.column.unit == "seconds")
        write(side.label, fit_text(title, letters) if label is None else label, math and label is not None)
    axes.set_title("", y=1)
    write(axes.title, panel.title if math else fit_text(panel.title, across), math)
    axes.grid(True)


def tick_width(axes: Axes) -> float:
    """Of the widest label on the y axis, in inches."""
    return max((label.get_window_extent().width for label in axes.get_yticklabels()), default=0) / axes.figure.dpi


def _use_unit(side: sides.Axis, axis: Axis, room: int) -> None:
    """`room` is for so many ticks."""
    unit = axis.column.unit
    is_whole, is_narrow = unit in ("bytes", "count"), axis.high < 100 * axis.low
    if not axis.log:
        side.set_major_locator(MaxNLocator(max(room, 2), steps=[1, 2, 5, 10], integer=is_whole))
    elif is_whole and (decades_a_tick := log10(axis.high / axis.low) / max(room, 2)) > log10(3):  # its labels are long
        side.set_major_locator(LogLocator(10.0 ** ceil(decades_a_tick), numticks=20))
        side.set_minor_locator(LogLocator(subs="all"))
    elif is_narrow:  # powers of ten would be too few
        side.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
        is_plain = axis.low > 1e-4 and axis.high < 1e4
        side.set_major_formatter("{x:g}" if is_plain else LogFormatterSciNotation(minor_thresholds=(inf, inf)))
    side.set_minor_formatter(NullFormatter())
    if unit == "bytes":
        side.set_major_formatter(EngFormatter("B"))
    elif unit == "count":
        side.set_major_formatter("{x:z,.0f}" if axis.high < 1e5 else EngFormatter(sep=""))
    elif unit == "fraction" and not axis.log:
        side.set_major_formatter(PercentFormatter(1, decimals=0 if axis.high - axis.low > 0.06 else None))
