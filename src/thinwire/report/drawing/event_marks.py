"""Marks on a panel's curves where the network changed. Positions here are shares of the panel, from 0 to 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from thinwire.report.drawing.axes import Axis
from thinwire.report.drawing.curves import Curve
from thinwire.report.drawing.style import FONT_SIZE
from thinwire.report.results import Event

MAX_EVENTS_NAMED = 6
"""With more events than this, the marks are short and the legend only counts them."""
GREY = "#555555"

SAME_X_TOLERANCE = 0.002
SHORT_LINE_HEIGHT = 0.05
# The room that an event's number needs, and how far above its mark it stands.
NUMBER_WIDTH = 0.045
NUMBER_HEIGHT = 0.16
NUMBER_RISE = 0.06


class Point(NamedTuple):
    x: float
    y: float


class CurveEvents(NamedTuple):
    """Where one curve meets its events."""

    points: dict[Event, Point]
    last_x: float
    """Where the curve ends."""
    colour: str


class _Mark(NamedTuple):
    event: Event
    point: Point
    colour: str


def locate_events(curve: Curve, x_axis: Axis, y_axis: Axis, colour: str) -> CurveEvents:
    """Find the events on a curve, as far as the x axis shows it.

    An event may lie between two evaluations. Its x is then interpolated by the step, and its y is that of the straight
    line that is drawn between the two.
    """
    trace = curve.trace
    x_shares = x_axis.share(trace.x)
    y_shares = y_axis.share(trace.y)
    points = {}
    for event in curve.series.events:
        if len(trace.step) < 2 or not trace.step[0] <= event.step <= trace.step[-1]:
            continue
        x = float(x_axis.share(np.interp([event.step], trace.step, trace.x))[0])
        after = max(int(np.searchsorted(trace.step, event.step)), 1)
        segment = np.array([after - 1, after])
        left_to_right = segment[np.argsort(x_shares[segment])]
        y = float(np.interp(x, x_shares[left_to_right], y_shares[left_to_right]))
        if 0 <= x <= 1:
            points[event] = Point(x, y)
    return CurveEvents(points, np.fmax.reduce(x_shares, initial=0), colour)


def event_legend_entries(events: Sequence[Event]) -> list[tuple[Line2D, str]]:
    """Return a handle and a label for each event, or one for all of them if they are many."""
    if len(events) > MAX_EVENTS_NAMED:
        labels = [f"{len(events):,} events, steps {events[0].step:,} to {events[-1].step:,}"]
    elif numbers := _number_events(events):
        labels = [f"({number}) {event}" for event, number in numbers.items()]
    else:
        labels = [str(event) for event in events]
    return [(_make_ticks([], GREY, size=9), label) for label in labels]


def mark_events(axes: Axes, curves: Sequence[CurveEvents], figure_events: Sequence[Event]) -> None:
    """Mark each event with a vertical line if all curves meet it at the same x, and otherwise with a tick on each.

    `figure_events` are those of the whole figure, so that an event has the same number in every panel.
    """
    are_many = len(figure_events) > MAX_EVENTS_NAMED
    if common_x := _common_x(curves):
        marks = _draw_lines(axes, common_x, are_many)
    else:
        marks = []
        for curve in curves:
            marks += _draw_ticks(axes, curve, are_many)
    if numbers := _number_events(figure_events):
        _write_numbers(axes, marks, numbers)


def _common_x(curves: Sequence[CurveEvents]) -> dict[Event, float]:
    """Return the x of each event, or nothing unless every curve that gets as far as that x meets the event there."""
    common_x = {event: point.x for curve in curves for event, point in curve.points.items()}
    for event, x in common_x.items():
        for curve in curves:
            point = curve.points.get(event)
            agrees = abs(point.x - x) < SAME_X_TOLERANCE if point else curve.last_x < x
            if not agrees:
                return {}
    return common_x


def _draw_lines(axes: Axes, common_x: dict[Event, float], are_many: bool) -> list[_Mark]:
    top = SHORT_LINE_HEIGHT if are_many else 1
    axes.vlines(list(common_x.values()), 0, top, GREY, linewidth=0.6, transform=axes.transAxes, zorder=1.5)
    y = 1.01 - NUMBER_RISE  # puts the number just above the panel
    return [_Mark(event, Point(x, y), GREY) for event, x in common_x.items()]


def _draw_ticks(axes: Axes, curve: CurveEvents, are_many: bool) -> list[_Mark]:
    marks = [_Mark(event, point, curve.colour) for event, point in curve.points.items() if 0 <= point.y <= 1]
    if marks:
        ticks = _make_ticks([mark.point for mark in marks], curve.colour, size=5 if are_many else 11)
        ticks.set(transform=axes.transAxes, clip_on=False, markeredgewidth=0.6 if are_many else 1.1)
        axes.add_line(ticks)
    return marks


def _make_ticks(points: Sequence[Point], colour: str, size: float) -> Line2D:
    x, y = np.reshape(points, (-1, 2)).T
    return Line2D(x, y, color=colour, linestyle="none", marker="|", markersize=size, zorder=4)


def _number_events(events: Sequence[Event]) -> dict[Event, int]:
    """Number the events, if there are a few. A lone event needs no number, and many would bury the curves."""
    if not 1 < len(events) <= MAX_EVENTS_NAMED:
        return {}
    return {event: number for number, event in enumerate(events, start=1)}


def _write_numbers(axes: Axes, marks: Sequence[_Mark], numbers: dict[Event, int]) -> None:
    """Write its event's number above each mark, unless that would crowd an earlier number."""
    numbered: list[Point] = []
    for event, point, colour in marks:
        if any(_are_close(point, other) for other in numbered):
            continue
        numbered.append(point)
        number = str(numbers[event])
        text = axes.text(point.x, point.y + NUMBER_RISE, number, color=colour, ha="center", transform=axes.transAxes)
        text.set(fontsize=FONT_SIZE - 2, bbox={"facecolor": "white", "linewidth": 0, "pad": 0.4}, zorder=5)
    axes.title.set_y(1.04)  # clear of the numbers at the top


def _are_close(first: Point, second: Point) -> bool:
    return abs(first.x - second.x) <= NUMBER_WIDTH and abs(first.y - second.y) <= NUMBER_HEIGHT
