"""What a judge returns, and the comparisons that the judges share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from thinwire.report import Panel, Results, Table

BYTES = "bytes_per_agent"
SAMPLES = "samples_per_agent"

MARGIN = 0.05
"""A method beats another only by at least this share, and is like it within twice this share."""

Cases = dict[str, Results]
"""An experiment's results, by the names of its cases. An experiment without cases has the one name ""."""


class Verdict(NamedTuple):
    """One claim, what the run measured, and whether that bears the claim out."""

    claim: str
    measured: str
    holds: bool | None
    """None where the run cannot decide."""


@dataclass(frozen=True)
class Findings:
    """What a reproduction ends with: its verdicts, the panels of its figure, and perhaps a table."""

    verdicts: list[Verdict]
    panels: list[Panel]
    columns: int
    """The number of panels in each row of the figure."""
    comparison: Table | None = None


def final(results: Results, label: str, column: str) -> float:
    """Return a method's last value in a column, as the median over the seeds. It is infinite if the method diverged."""
    series = results.series[label]
    value = series.final(column)
    return math.inf if series.diverged or value is None else value


def cost_to_reach(results: Results, label: str, column: str, level: float, against: str) -> float:
    """Return the cost, in the column `against`, at which a method's curve first falls to `level`.

    Between two evaluations it interpolates linearly. The cost is infinite if the curve never gets there.
    """
    costs, values = results.curve(label, column, against)
    reached = np.flatnonzero(values <= level)
    if not len(reached):
        return math.inf
    after = reached[0]
    before = max(after - 1, 0)
    return float(np.interp(level, values[[after, before]], costs[[after, before]]))


def beats(*pairs: tuple[float, float]) -> bool | None:
    """Whether the first of each pair is the lower. A lead within the margin is too close to call, and gives None."""
    if all(ours <= (1 - MARGIN) * theirs for ours, theirs in pairs):
        return True
    if all(ours < theirs for ours, theirs in pairs):
        return None
    return False


def alike(values: Sequence[float], within: float = 2 * MARGIN) -> bool:
    """Whether the largest value exceeds the smallest by at most the share `within`."""
    return max(values) <= (1 + within) * min(values)


def format_range(values: Iterable[float], form: str = ".3g") -> str:
    """Return "least to largest", or a single number if the two read the same."""
    ordered = sorted(values)
    least = format(ordered[0], form)
    largest = format(ordered[-1], form)
    return least if least == largest else f"{least} to {largest}"


def format_by_label(values: dict[str, float]) -> str:
    """Return a figure for each method, such as "DoCoM 0.1, BEER 0.2"."""
    return ", ".join(f"{label} {value:.3g}" for label, value in values.items())
