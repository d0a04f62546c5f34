"""What the columns of `metrics.csv` are called, and how their values read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from thinwire.memory import format_bytes
from thinwire.report.results import Results


@dataclass(frozen=True)
class Column:
    title: str
    heading: str
    unit: Literal["bytes", "count", "seconds", "fraction", "number"] = "number"
    meaning: str = ""

    def format(self, value: float | None) -> str:
        if value is None:
            return ""
        if not math.isfinite(value):
            return str(value)
        if self.unit == "bytes":
            return format_bytes(value)
        if self.unit == "seconds":
            return format_seconds(value)
        if self.unit == "count":
            return f"{value:,.0f}"
        if self.unit == "fraction":
            return f"{value:.1%}"
        if value == 0:
            return "0"
        return f"{value:#.4g}" if 0.01 <= abs(value) < 999 else f"{value:.2e}"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.3f} s"
    if seconds < 6000:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:,.1f} h"


COSTS = {
    "bytes_per_agent": Column("Sent per agent", "Sent", "bytes"),
    "samples_per_agent": Column("Samples per agent", "Samples", "count"),
    "step": Column("Steps", "Steps", "count"),
    "seconds": Column("Training time", "Time", "seconds"),
    "bytes_down_per_agent": Column("Received per agent", "Received", "bytes"),
    "rounds": Column("Rounds of messages", "Rounds", "count"),
}

_MEAN = "At the agents' mean point, on all training data."
_WORST = "The worst over the agents' own points."
_LOCAL = "Each agent's own point on its own data, averaged."
_SITE = "A site measures on its own data: its own model, and at the last step the sites' mean model."

METRICS = {
    "loss": Column("Loss", "Loss", meaning=_MEAN),
    "test_accuracy": Column("Test accuracy", "Test acc.", "fraction", "At the agents' mean point."),
    "accuracy": Column("Training accuracy", "Train acc.", "fraction", _MEAN),
    "grad_norm": Column("Gradient norm", "Grad. norm", meaning=_MEAN),
    "consensus_gap": Column("Consensus gap", "Cons. gap", meaning="The sum of the agents' distances from their mean."),
    "average_gradient": Column(
        "Average gradient G",
        "Avg. grad.",
        meaning="G(T, D): the squared gradient in the norm of the normalised step size, averaged over the steps.",
    ),
    "worst_loss": Column("Worst agent's loss", "Worst loss", meaning=_WORST),
    "worst_test_accuracy": Column("Worst test accuracy", "Worst test", "fraction", _WORST),
    "worst_accuracy": Column("Worst training accuracy", "Worst train", "fraction", _WORST),
    "worst_grad_norm": Column("Worst gradient norm", "Worst grad.", meaning=_WORST),
    "test_loss": Column("Test loss", "Test loss", meaning="At the agents' mean point, without the penalties."),
    "local_loss": Column("Local loss", "Local loss", meaning=_LOCAL),
    "local_test_accuracy": Column("Local test accuracy", "Local test", "fraction", _LOCAL),
}


def describe(column: str) -> Column:
    """A user's own column goes by its own name."""
    return COSTS.get(column) or METRICS.get(column) or Column(column, column)


def meaning(column: str, results: Sequence[Results]) -> str:
    at_sites = [bool(result.site) for result in results]
    return _SITE if all(at_sites) else describe(column).meaning + f" {_SITE}" * any(at_sites)


def filled_metrics(results: Sequence[Results]) -> list[str]:
    """The metrics that have a value somewhere: the built-in ones, then the user's."""
    names = dict.fromkeys([*METRICS, *(column for result in results for column in result.columns)])
    return [
        column
        for column in names
        if column not in {"method", "seed", *COSTS}
        and any(series.has(column) for result in results for series in result.series.values())
    ]
