"""The curves that a panel shows, and the values that are in view."""

from dataclasses import dataclass

import numpy as np

from thinwire.report.columns import describe
from thinwire.report.drawing.scales import Axis, values_in_view, x_axis
from thinwire.report.panel import Panel
from thinwire.report.results import Series, Trace

MOST_POINTS = 400

Key = tuple[str, str]
"""A curve's label, and its method's name."""


@dataclass(frozen=True)
class Plot:
    """A panel's curves, the x axis that suits them, and the values that its y axis should show."""

    panel: Panel
    series: dict[Key, Series]
    bands: dict[Key, Trace]
    x: Axis
    values: np.ndarray


def plan(panel: Panel) -> Plot:
    shown = {(label, series.name): series for label, series in panel.shown().items()}
    bands, from_start = {}, set()
    for key, series in shown.items():
        band = series.trace(panel.column, panel.against)
        if panel.column == "consensus_gap" and len(band.x) > 1 and band.y[0] < 1e-4 * band.y[1]:
            band = Trace(*(part[1:] for part in band))  # agents start together: this is zero, or round-off
        if len(band.x):
            bands[key] = _thinned(band) if tuple(panel.x_limits) == (None, None) else band
        if len(band.x) > 2 and band.x[0] == series.band(panel.against, "step").y[0] and series.seeds[0][0]["step"] == 0:
            from_start.add(key)
    cost, diverged = describe(panel.against), [shown[key].diverged for key in bands]
    x = x_axis(cost, [band.x for band in bands.values()], diverged, panel.x_scale, panel.x_limits)
    if x.log:  # the start lies at or near zero, and a line from it would suggest progress that was never measured
        bands = {key: Trace(*(part[key in from_start :] for part in band)) for key, band in bands.items()}
        x = x_axis(cost, [band.x for band in bands.values()], diverged, "log", panel.x_limits)
    parts = [part[x.shows(band.x)] for band in bands.values() for part in (band.y, band.low, band.high)]
    return Plot(panel, shown, bands, x, values_in_view(parts, [flagged for flagged in diverged for _ in range(3)]))


def _thinned(band: Trace) -> Trace:
    """Evenly spaced points, and more near the start, where curves are steep and a log axis is wide."""
    count = len(band.x)
    if count <= MOST_POINTS:
        return band
    places = np.concatenate([np.linspace(1, count, MOST_POINTS * 3 // 4), np.geomspace(1, count, MOST_POINTS // 4)])
    kept = np.unique(places.round().astype(int)) - 1
    return Trace(*(part[kept] for part in band))
