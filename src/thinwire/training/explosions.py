"""Telling a run that has blown up, though its numbers are finite. Only the end is judged, as a spike may pass."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from thinwire.training.evaluation import Metrics

LOSS_RISE = 100
STEADY_GROWTH = 1000
SPREAD = 1000
GAP_GROWTH = 10


def explosion(rows: Sequence[Metrics], agents: int, mean_norm: Callable[[], float]) -> str | None:
    """What has exploded by a run's last evaluation, if anything. `mean_norm()` is the length of the mean point."""
    first, last = rows[0], rows[-1]
    start = first["loss"] if "loss" in first else first["local_loss"]  # the same, as all agents start at one point
    for column, words in (("loss", "the loss"), ("local_loss", "the agents' own loss")):
        if column in last and _loss_exploded(start, last[column], *_halves(rows, column)):
            return f"{words} grew from {start:.3g} to {last[column]:.3g} by step {last['step']}"
    gap, (early, _) = last.get("consensus_gap", 0.0), _halves(rows, "consensus_gap")
    # A gap starts at zero, so its yardstick is the point. That costs an exchange, and is asked for last.
    if gap > max(GAP_GROWTH * max(early, default=0), SPREAD * agents) and gap > SPREAD * agents * mean_norm():
        return f"the consensus gap grew to {gap:.3g} by step {last['step']}"
    return None


def _loss_exploded(start: float, end: float, early: list[float], late: list[float]) -> bool:
    if end - start > LOSS_RISE * max(abs(start), 1):
        return True
    # Near zero any noise is a large factor, so a small loss must also keep on growing.
    is_steady = len(early) > 1 and len(late) > 1 and all(before < after for before, after in pairwise(late))
    return is_steady and end > STEADY_GROWTH * max(map(abs, early)) > 0


def _halves(rows: Sequence[Metrics], column: str) -> tuple[list[float], list[float]]:
    middle, measured = rows[-1]["step"] / 2, [row for row in rows if column in row]
    early = [row[column] for row in measured if row["step"] <= middle]
    return early, [row[column] for row in measured[len(early) :]]
