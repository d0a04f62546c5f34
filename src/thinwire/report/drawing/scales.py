"""Choosing an axis's scale and limits from the curves on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thinwire.report.columns import COSTS, Column
from thinwire.report.panel import Limits, Scale

TINY, HUGE = 1e-100, 1e100  # beyond these, Matplotlib's transforms may overflow
BLOWN_UP = 1e6
LOG_Y_RATIO, LOG_X_RATIO = 12, 5


@dataclass(frozen=True)
class Axis:
    column: Column
    log: bool
    low: float
    high: float

    def shows(self, values: np.ndarray) -> np.ndarray:
        return (self.low <= values) & (values <= self.high)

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


def y_axis(column: Column, values: np.ndarray, scale: Scale, limits: Limits) -> Axis:
    values = _within(values, limits)
    positive = values[values > TINY]
    wide = column.unit != "fraction" and values.min(initial=0) >= 0 and _spread(positive) > LOG_Y_RATIO
    return _axis(column, values, limits, log=wide if scale == "auto" else scale == "log")


def x_axis(
    column: Column, curves: Sequence[np.ndarray], diverged: Sequence[bool], scale: Scale, limits: Limits
) -> Axis:
    """Logarithmic when methods spend such different amounts that the frugal ones would hug the left edge."""
    finite = [x[np.abs(x) < HUGE] for x in curves]
    ends = np.array([x.max(initial=0) for x, flagged in zip(finite, diverged, strict=True) if not flagged])
    wide = column in COSTS.values() and _spread(ends[ends > 0]) > LOG_X_RATIO
    values = _within(np.concatenate([np.empty(0), *finite]), limits)
    return _axis(column, values, limits, log=wide if scale == "auto" else scale == "log")


def _spread(positive: np.ndarray) -> float:
    return float(positive.max() / positive.min()) if len(positive) else 1.0


def _within(values: np.ndarray, limits: Limits) -> np.ndarray:
    """The values between the limits, and the limits themselves."""
    low, high = (end if limit is None else limit for limit, end in zip(limits, (-np.inf, np.inf), strict=True))
    return np.append(values[(low <= values) & (values <= high)], [limit for limit in limits if limit is not None])


def _axis(column: Column, values: np.ndarray, limits: Limits, log: bool) -> Axis:
    log = log and bool((values > TINY).any()) and all(limit is None or limit > 0 for limit in limits)
    if log:
        ends = tuple(10**end for end in _padded(np.log10(values[values > TINY])))
    else:
        ends = _padded(values if len(values) else np.array([0.0, 1.0]))
    low, high = (end if limit is None else limit for limit, end in zip(limits, ends, strict=True))
    return Axis(column, log, low, high)


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    margin = 0.04 * (high - low) if high - low > max(1e-6 * size, TINY) else 0.1 * size if size > TINY else 0.5
    return low - margin, high + margin
