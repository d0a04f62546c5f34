"""One way to write all the numbers of a column, so that they can be compared at a glance."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

Unit = Literal["bytes", "count", "seconds", "fraction", "number"]
Format = Callable[[float | None], str]

# From which value on each unit is used, its size and its name.
_UNITS: dict[Unit, list[tuple[float, float, str]]] = {
    "bytes": [(0, 1, " B"), *((0.9995 * 1e3**n, 1e3**n, f" {name}B") for n, name in enumerate("kMGTP", 1))],
    "seconds": [(0, 1, " s"), (100, 60, " min"), (6000, 3600, " h")],
}


def format_for(unit: Unit, values: Iterable[float | None]) -> Format:
    """The smallest of `values` keeps three digits."""
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if unit in _UNITS:
        finite = _with_unit(unit, sizes)
    elif unit == "number":
        finite = _plain(sizes)
    else:
        finite = ("{:,.0f}" if unit == "count" else "{:.1%}").format
    return lambda value: "" if value is None else finite(value) if math.isfinite(value) else str(value)


def format_seconds(seconds: float) -> str:
    return format_for("seconds", [seconds])(seconds)


def _with_unit(unit: Unit, sizes: list[float]) -> Callable[[float], str]:
    least = min(sizes, default=1)
    _, scale, name = [each for each in _UNITS[unit] if each[0] <= least][-1]
    decimals = min(3, _decimals(least / scale, 3))
    while decimals and all(round(size / scale, decimals) == round(size / scale, decimals - 1) for size in sizes):
        decimals -= 1
    return lambda value: f"{value / scale:,.{decimals}f}{name}"


def _plain(sizes: list[float]) -> Callable[[float], str]:
    if not all(0.01 <= size < 999 for size in sizes):
        return "{:.2e}".format
    decimals = max(_decimals(min(sizes), 3), _decimals(max(sizes), 4)) if sizes else 0
    # A diverged run has no say in the format, and its values would not fit.
    return lambda value: f"{value:.{decimals}f}" if abs(value) < 1e4 else f"{value:.2e}"


def _decimals(size: float, digits: int) -> int:
    return max(0, digits - 1 - math.floor(math.log10(size)))
