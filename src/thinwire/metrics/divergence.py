"""Tells a run that has blown up, though its numbers are finite. Only the end is judged, as a spike may pass."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from thinwire.metrics.evaluation import Metrics

LOSS_RISE = 100
"""A loss has exploded if it has risen by this many times its start, or times 1 if that is more."""
STEADY_GROWTH = 1000
"""Or if it grows at every late evaluation, to this many times its early values."""
SPREAD = 1000
"""The agents have flown apart if each is this many times as far from the mean as that is long."""
GAP_GROWTH = 10
"""And if their gap is this many times its early values."""


def explosion(rows: Sequence[Metrics], agents: int, mean_norm: Callable[[], float]) -> str | None:
    """Say what has exploded by a run's last evaluation, if anything. `mean_norm()` is the length of the mean point."""
    first = rows[0]
    last = rows[-1]
    start = first["loss"] if "loss" in first else first["local_loss"]  # the same, as all agents start at one point
    for column, words in (("loss", "the loss"), ("local_loss", "the agents' own loss")):
        if column in last and _has_exploded(start, last[column], *_halves(rows, column)):
            return f"{words} grew from {start:.3g} to {last[column]:.3g} by step {last['step']}"
    gap = last.get("consensus_gap", 0.0)
    early_gaps, _ = _halves(rows, "consensus_gap")
    has_grown = gap > max(GAP_GROWTH * max(early_gaps, default=0), SPREAD * agents)
    # A gap starts at zero, so its yardstick is the point. That costs an exchange, and is asked for last.
    if has_grown and gap > SPREAD * agents * mean_norm():
        return f"the consensus gap grew to {gap:.3g} by step {last['step']}"
    return None


def _has_exploded(start: float, end: float, early: list[float], late: list[float]) -> bool:
    if end - start > LOSS_RISE * max(abs(start), 1):
        return True
    # Near zero any noise is a large factor, so a small loss must also keep on growing.
    is_steady = len(early) > 1 and len(late) > 1 and all(before < after for before, after in pairwise(late))
    return is_steady and end > STEADY_GROWTH * max(map(abs, early)) > 0


def _halves(rows: Sequence[Metrics], column: str) -> tuple[list[float], list[float]]:
    """Return a column's values in the first half of the steps, and in the second."""
    middle = rows[-1]["step"] / 2
    measured = [row for row in rows if column in row]
    early = [row[column] for row in measured if row["step"] <= middle]
    late = [row[column] for row in measured if row["step"] > middle]
    return early, late
