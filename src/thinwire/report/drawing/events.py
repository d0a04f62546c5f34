"""Marking on a panel's curves where the network changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from thinwire.report.drawing.canvas import FONT_SIZE
from thinwire.report.drawing.scales import Axis
from thinwire.report.results import Event, Trace

MOST_NAMED = 6
GREY = "#555555"
# As shares of the panel.
SAME_PLACE, SHORT_LINE, NUMBER_WIDTH, NUMBER_HEIGHT, NUMBER_RISE = 0.002, 0.05, 0.045, 0.16, 0.06

Place = tuple[float, float]


class Trail(NamedTuple):
    """Where a curve meets its events, and where it ends, as shares of the panel."""

    places: dict[Event, Place]
    end: float


def trail_of(band: Trace, events: Sequence[Event], x: Axis, y: Axis) -> Trail:
    """The cost at a step lies between two evaluations, and the mark sits on the line that is drawn between them."""
    across, up, places = x.share(band.x), y.share(band.y), {}
    for event in events:
        if len(band.step) > 1 and band.step[0] <= event.step <= band.step[-1]:
            after = max(int(np.searchsorted(band.step, event.step)), 1)
            ends = after - 1 + np.argsort(across[after - 1 : after + 1])
            place = float(x.share(np.interp([event.step], band.step, band.x))[0])
            places[event] = place, float(np.interp(place, across[ends], up[ends]))
    return Trail({event: at for event, at in places.items() if 0 <= at[0] <= 1}, np.fmax.reduce(across, initial=0))


def key_entries(events: Sequence[Event]) -> list[tuple[Line2D, str]]:
    if len(events) > MOST_NAMED:
        labels = [f"{len(events):,} events, steps {events[0].step:,} to {events[-1].step:,}"]
    else:
        numbers = _numbers(events)
        labels = [f"({numbers[event]}) {event}" if numbers else str(event) for event in events]
    return [(_ticks([], GREY, 9), label) for label in labels]


def mark_events(axes: Axes, trails: Sequence[Trail], colours: Sequence[str], events: Sequence[Event]) -> None:
    """One line for an event that holds for all curves, or else a tick on each. `events` are the whole figure's."""
    are_many = len(events) > MOST_NAMED
    marks: list[tuple[Event, Place, str]] = []
    if lines := _common_places(trails):
        top = SHORT_LINE if are_many else 1
        axes.vlines(list(lines.values()), 0, top, GREY, linewidth=0.6, transform=axes.transAxes, zorder=1.5)
        marks += [(event, (place, 1.01 - NUMBER_RISE), GREY) for event, place in lines.items()]
    else:
        for trail, colour in zip(trails, colours, strict=True):
            if shown := {event: at for event, at in trail.places.items() if 0 <= at[1] <= 1}:
                ticks = _ticks(list(shown.values()), colour, 5 if are_many else 11)
                ticks.set(transform=axes.transAxes, clip_on=False, markeredgewidth=0.6 if are_many else 1.1)
                axes.add_line(ticks)
                marks += [(event, at, colour) for event, at in shown.items()]
    if numbers := _numbers(events):
        _write_numbers(axes, [(numbers[event], at, colour) for event, at, colour in marks])


def _common_places(trails: Sequence[Trail]) -> dict[Event, float]:
    """Empty unless every curve that gets as far as an event's place meets the event there."""
    places = {event: at[0] for trail in trails for event, at in trail.places.items()}
    agree = all(
        abs(trail.places[event][0] - place) < SAME_PLACE if event in trail.places else trail.end < place
        for event, place in places.items()
        for trail in trails
    )
    return places if agree else {}


def _numbers(events: Sequence[Event]) -> dict[Event, int]:
    """A lone event needs none, and many would bury the curves."""
    return {event: number for number, event in enumerate(events, start=1)} if 1 < len(events) <= MOST_NAMED else {}


def _ticks(places: Sequence[Place], colour: str, size: float) -> Line2D:
    across, up = np.reshape(places, (-1, 2)).T
    return Line2D(across, up, color=colour, linestyle="none", marker="|", markersize=size, zorder=4)


def _write_numbers(axes: Axes, marks: Sequence[tuple[int, Place, str]]) -> None:
    """Above each mark, unless that would crowd an earlier number."""
    taken: list[Place] = []
    for number, (x, y), colour in marks:
        if all(abs(x - a) > NUMBER_WIDTH or abs(y - b) > NUMBER_HEIGHT for a, b in taken):
            taken.append((x, y))
            text = axes.text(x, y + NUMBER_RISE, str(number), color=colour, ha="center", transform=axes.transAxes)
            text.set(fontsize=FONT_SIZE - 2, bbox={"facecolor": "white", "linewidth": 0, "pad": 0.4}, zorder=5)
    axes.title.set_y(1.04)  # clear of the numbers at the top
