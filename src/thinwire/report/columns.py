"""What the columns of `metrics.csv` are called, and how their values read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from thinwire.report.formats import Unit, format_for
from thinwire.report.results import Results


@dataclass(frozen=True)
class Column:
    title: str
    heading: str
    unit: Unit = "number"
    meaning: str = ""
    is_score: bool = False

    @property
    def more_is_better(self) -> bool:
        return self.is_score or self.unit == "fraction"

    def format(self, value: float | None) -> str:
        return format_for(self.unit, [value])(value)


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

_POOLED = "At the agents' mean point, over all sites' rows."
_NAMED = {
    "auc": Column("AUC", "AUC", meaning=_POOLED, is_score=True),
    "balanced_accuracy": Column("balanced accuracy", "bal. acc.", meaning=_POOLED, is_score=True),
    "f1": Column("F1", "F1", meaning=_POOLED, is_score=True),
    "precision": Column("precision", "precision", meaning=_POOLED, is_score=True),
    "recall": Column("recall", "recall", meaning=_POOLED, is_score=True),
    "rmse": Column("RMSE", "RMSE", meaning=_POOLED),
    "mae": Column("MAE", "MAE", meaning=_POOLED),
}
ON_REQUEST = {
    "optimality_gap": Column("Optimality gap", "Opt. gap", meaning="f − min f, at the agents' mean point."),
    "distance": Column("Distance from the optimum", "Distance", meaning="|x − x*|, at the agents' mean point."),
    **{f"test_{key}": replace(c, title=f"Test {c.title}", heading=f"Test {c.heading}") for key, c in _NAMED.items()},
    **{key: replace(c, title=f"Training {c.title}", heading=f"Train {c.heading}") for key, c in _NAMED.items()},
}
"""A user's own column may have one of these names too. `Results.built_in` tells."""
KNOWN = COSTS | METRICS | ON_REQUEST


def describe(column: str) -> Column:
    """A user's own column goes by its own name."""
    return KNOWN.get(column) or Column(column, column)


def meaning(column: str, results: Sequence[Results]) -> str:
    if column in ON_REQUEST and not all(column in result.built_in for result in results):
        return ""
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
