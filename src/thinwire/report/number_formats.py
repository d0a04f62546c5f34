"""Chooses one format for all the numbers of a column, so that they can be compared at a glance."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

Unit = Literal["bytes", "count", "seconds", "fraction", "number", "change", "change of fraction"]
FiniteFormat = Callable[[float], str]


class _Multiple(NamedTuple):
    """A multiple of a unit, such as kilobytes."""

    symbol: str
    size: float
    used_from: float


_MULTIPLES: dict[Unit, list[_Multiple]] = {
    "bytes": [
        _Multiple("B", size=1, used_from=0),
        # Each starts where the one before would round to 1,000.
        _Multiple("kB", size=1e3, used_from=0.9995 * 1e3),
        _Multiple("MB", size=1e6, used_from=0.9995 * 1e6),
        _Multiple("GB", size=1e9, used_from=0.9995 * 1e9),
        _Multiple("TB", size=1e12, used_from=0.9995 * 1e12),
        _Multiple("PB", size=1e15, used_from=0.9995 * 1e15),
    ],
    "seconds": [
        _Multiple("s", size=1, used_from=0),
        _Multiple("min", size=60, used_from=100),
        _Multiple("h", size=3600, used_from=6000),
    ],
}


def format_for(unit: Unit, values: Iterable[float | None]) -> Callable[[float | None], str]:
    """Return a function that writes a value of a column, in a format that leaves the least of `values` three digits."""
    magnitudes = [abs(value) for value in values if value and math.isfinite(value)]
    format_finite = _finite_format(unit, magnitudes)

    def format_value(value: float | None) -> str:
        if value is None:
            return ""
        return format_finite(value) if math.isfinite(value) else str(value)

    return format_value


def format_seconds(seconds: float) -> str:
    """Write a time in seconds, minutes or hours."""
    return format_for("seconds", [seconds])(seconds)


def _finite_format(unit: Unit, magnitudes: list[float]) -> FiniteFormat:
    if unit == "count":
        return "{:,.0f}".format
    if unit == "fraction":
        return "{:.1%}".format
    if unit == "change of fraction":
        return "{:+.1%}".format
    if unit == "change":
        return "{:+.3f}".format if max(magnitudes, default=1) >= 0.001 else "{:+.2e}".format
    if unit == "number":
        return _plain_format(magnitudes)
    return _format_with_symbol(_MULTIPLES[unit], magnitudes)


def _format_with_symbol(multiples: list[_Multiple], magnitudes: list[float]) -> FiniteFormat:
    """Take the multiple that suits the smallest value, and drop the decimals that are zero in every value."""
    smallest = min(magnitudes, default=1)
    multiple = [multiple for multiple in multiples if multiple.used_from <= smallest][-1]
    scaled = [magnitude / multiple.size for magnitude in magnitudes]
    decimals = min(3, _decimals_for(smallest / multiple.size, digits=3))
    while decimals and all(round(value, decimals) == round(value, decimals - 1) for value in scaled):
        decimals -= 1
    return lambda value: f"{value / multiple.size:,.{decimals}f} {multiple.symbol}"


def _plain_format(magnitudes: list[float]) -> FiniteFormat:
    """Use decimals if all the values are of moderate size, and exponents otherwise."""
    if not all(0.01 <= magnitude < 999 for magnitude in magnitudes):
        return "{:.2e}".format
    decimals = 0
    if magnitudes:
        decimals = max(_decimals_for(min(magnitudes), digits=3), _decimals_for(max(magnitudes), digits=4))
    # A diverged run has no say in the format, and its values would not fit.
    return lambda value: f"{value:.{decimals}f}" if abs(value) < 1e4 else f"{value:.2e}"


def _decimals_for(magnitude: float, digits: int) -> int:
    """Return how many decimals show this many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(magnitude)))
