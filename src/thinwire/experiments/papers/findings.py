"""What a reproduction ends with, and the measures that its verdicts share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from thinwire.report import Panel, Results, Table

MARGIN = 0.05
"""A method beats another only by at least this share, and is like it within twice this share."""


class Verdict(NamedTuple):
    claim: str
    measured: str
    holds: bool | None
    """None where the run cannot decide."""


@dataclass(frozen=True)
class Findings:
    verdicts: list[Verdict]
    panels: list[Panel]
    columns: int
    comparison: Table | None = None


def final(results: Results, label: str, column: str) -> float:
    """The median over the seeds; infinite if the method diverged."""
    series = results.series[label]
    value = series.final(column)
    return math.inf if series.diverged or value is None else value


def cost_to_reach(results: Results, label: str, column: str, level: float, against: str) -> float:
    """Where the curve first falls to `level`, between evaluations by linear interpolation; infinite if never."""
    costs, values = results.curve(label, column, against)
    reached = np.flatnonzero(values <= level)
    if not len(reached):
        return math.inf
    last, first = max(reached[0] - 1, 0), reached[0]
    return float(np.interp(level, values[[first, last]], costs[[first, last]]))


def beats(*pairs: tuple[float, float]) -> bool | None:
    """Whether the first of each pair is the lower. A lead within the margin is too close to call."""
    if all(ours <= (1 - MARGIN) * theirs for ours, theirs in pairs):
        return True
    return None if all(ours < theirs for ours, theirs in pairs) else False


def alike(values: Sequence[float], within: float = 2 * MARGIN) -> bool:
    return max(values) <= (1 + within) * min(values)


def span(values: Iterable[float], form: str = ".3g") -> str:
    """The range of a figure over the cases."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))
