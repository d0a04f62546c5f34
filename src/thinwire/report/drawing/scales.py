"""Choosing an axis's scale, limits, ticks and unit from the curves on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from thinwire.report.columns import COSTS, Column
from thinwire.report.panel import Scale

TINY, HUGE = 1e-100, 1e100  # beyond these, Matplotlib's transforms may overflow
BLOWN_UP = 1e6
LOG_Y_RATIO, LOG_X_RATIO = 12, 5
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
UNITS = {
    "bytes": ((1.0, "B"), (1e3, "kB"), (1e6, "MB"), (1e9, "GB"), (1e12, "TB")),
    "count": ((1.0, ""), (1e3, "×10³"), (1e6, "×10⁶"), (1e9, "×10⁹")),
    "seconds": ((1.0, "s"), (60.0, "min"), (3600.0, "h")),
    "fraction": ((0.01, "%"),),
    "number": ((1.0, ""),),
}


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool
    low: float
    high: float
    ticks: dict[float, str]

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Values that are safe to draw: a blow-up leaves through the top, and a log axis has no zero."""
        if self.log:
            return np.where(values <= 0, np.nan, np.clip(values, self.low / 1e12, self.high * 1e12))
        reach = 1e3 * (self.high - self.low)
        return np.clip(values, self.low - reach, self.high + reach)

    def share(self, values: np.ndarray) -> np.ndarray:
        """How far along the axis the values are drawn, from 0 to 1."""
        scale = np.log if self.log else np.asarray
        return (scale(self.clip(values)) - scale(self.low)) / (scale(self.high) - scale(self.low))


def values_in_view(curves: Sequence[np.ndarray], diverged: Sequence[bool]) -> np.ndarray:
    """The values that set the limits: all of a sound curve, and of a diverged one those near the others."""
    sound, wild = [np.empty(0)], []
    for values, flagged in zip(curves, diverged, strict=True):
        finite = values[np.abs(values) < HUGE]
        start = abs(finite[finite != 0][0]) if finite.any() else 0.0
        if flagged or len(finite) < len(values) or (np.abs(finite) > BLOWN_UP * max(start, 1)).any():
            wild.append((finite, start))
        else:
            sound.append(finite)
    top = np.abs(np.concatenate(sound)).max(initial=0)
    # With nothing sound to protect, there is room to show the climb.
    ceiling = 3 * top or 1e3 * min((start for _, start in wild if start), default=0)
    return np.concatenate(sound + [finite[np.abs(finite) <= ceiling] for finite, _ in wild])


def y_axis(column: Column, values: np.ndarray, scale: Scale) -> Axis:
    positive = values[values > TINY]
    wide = column.unit != "fraction" and values.min(initial=0) >= 0 and _spread(positive) > LOG_Y_RATIO
    return _axis(column, values, log=wide if scale == "auto" else scale == "log")


def x_axis(column: Column, curves: Sequence[np.ndarray], diverged: Sequence[bool], scale: Scale) -> Axis:
    """Logarithmic when methods spend such different amounts that the frugal ones would hug the left edge."""
    finite = [x[np.abs(x) < HUGE] for x in curves]
    ends = np.array([x.max(initial=0) for x, flagged in zip(finite, diverged, strict=True) if not flagged])
    wide = column in COSTS.values() and _spread(ends[ends > 0]) > LOG_X_RATIO
    return _axis(column, np.concatenate([np.empty(0), *finite]), log=wide if scale == "auto" else scale == "log")


def _spread(positive: np.ndarray) -> float:
    return float(positive.max() / positive.min()) if len(positive) else 1.0


def _axis(column: Column, values: np.ndarray, log: bool) -> Axis:
    log = log and bool((values > TINY).any())
    if log:
        low, high = (10**end for end in _padded(np.log10(values[values > TINY])))
    else:
        low, high = _padded(values if len(values) else np.array([0.0, 1.0]))

    units = UNITS[column.unit]
    if log and column.unit != "bytes":
        units = units[:1]
    typical = math.sqrt(low * high) if log else high / 3
    size, unit = next((each for each in reversed(units) if each[0] <= typical), units[0])
    whole = column.unit in ("count", "bytes") and size == 1
    ticks = _log_ticks(low / size, high / size) if log else _linear_ticks(low / size, high / size, whole)
    title = f"{column.title} ({unit})" if unit else column.title
    return Axis(title, log, low, high, {value * size: text for value, text in ticks.items()})


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    margin = 0.04 * (high - low) if high - low > max(1e-6 * size, TINY) else 0.1 * size if size > TINY else 0.5
    return low - margin, high + margin


def _linear_ticks(low: float, high: float, whole: bool = False) -> dict[float, str]:
    locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 3)
    values = np.asarray(locator.tick_values(low, high))
    spacing = values[1] - values[0]
    decimals = max(0, -math.floor(math.log10(spacing) + 1e-9))
    plain = 1e-3 <= max(abs(low), abs(high)) < 1e6
    return {
        float(value): f"{value:z,.{decimals}f}".replace("-", "−") if plain else f"{value:.7g}"
        for value in values
        if low <= value <= high
    }


def _log_ticks(low: float, high: float) -> dict[float, str]:
    """Labelled with plain superscripts, which draw many times faster than Matplotlib's formulas."""
    first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
    plain = low > 1e-4 and high < 1e4
    if last - first >= 2:
        stride = math.ceil((last - first + 1) / 5)
        marks = [(1, power) for power in range(first, last + 1) if power % stride == 0]
    else:
        digits = (1, 3) if high / low > 25 else (1, 2, 5)
        marks = [(digit, power) for power in range(first - 1, last + 1) for digit in digits]
    ticks = {}
    for digit, power in marks:
        if low <= (value := digit * 10.0**power) <= high:
            scientific = f"{digit}×10".removeprefix("1×") + str(power).translate(SUPERSCRIPTS)
            ticks[value] = f"{value:,g}" if plain else scientific
    return ticks if len(ticks) > 1 else _linear_ticks(low, high)
