"""The title, unit and meaning of each column of `metrics.csv`, as a report shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from thinwire.report.number_formats import Unit, format_for
from thinwire.report.results import Results


@dataclass(frozen=True)
class Column:
    """How a report presents one column."""

    title: str
    """The full name, for a figure's axis."""
    heading: str
    """A short name, for a table."""
    unit: Unit = "number"
    meaning: str = ""
    """Where and on what the metric is measured, for a figure's caption."""
    is_score: bool = False
    """Whether more is better, although it is not shown as a percentage."""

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
"""What a run has spent so far. Metrics are drawn against these."""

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
"""The standard metrics, in the order in which a report shows them."""

_POOLED = "At the agents' mean point, over all sites' rows."
_PREDICTION_METRICS = {
    "auc": Column("AUC", "AUC", meaning=_POOLED, is_score=True),
    "balanced_accuracy": Column("balanced accuracy", "bal. acc.", meaning=_POOLED, is_score=True),
    "f1": Column("F1", "F1", meaning=_POOLED, is_score=True),
    "precision": Column("precision", "precision", meaning=_POOLED, is_score=True),
    "recall": Column("recall", "recall", meaning=_POOLED, is_score=True),
    "rmse": Column("RMSE", "RMSE", meaning=_POOLED),
    "mae": Column("MAE", "MAE", meaning=_POOLED),
}


def _prediction_metrics(key_prefix: str, title_prefix: str, heading_prefix: str) -> dict[str, Column]:
    """Return the columns of the prediction metrics on one kind of rows, test or training."""
    columns = {}
    for key, column in _PREDICTION_METRICS.items():
        title = f"{title_prefix} {column.title}"
        heading = f"{heading_prefix} {column.heading}"
        columns[key_prefix + key] = replace(column, title=title, heading=heading)
    return columns


ON_REQUEST = {
    "optimality_gap": Column("Optimality gap", "Opt. gap", meaning="f − min f, at the agents' mean point."),
    "distance": Column("Distance from the optimum", "Distance", meaning="|x − x*|, at the agents' mean point."),
    **_prediction_metrics("test_", "Test", "Test"),
    **_prediction_metrics("", "Training", "Train"),
}
"""The metrics that a user asks for by name. A user's own column may have the same name: see `built_in_columns`."""

KNOWN = COSTS | METRICS | ON_REQUEST


def describe(column: str) -> Column:
    """Return how to present a column. A user's own column goes by its own name."""
    return KNOWN.get(column) or Column(column, column)


def meaning(column: str, results: Sequence[Results]) -> str:
    """Say where a metric was measured in these results. Of a user's own column nothing is known."""
    is_built_in = all(column in result.built_in_columns for result in results)
    if column in ON_REQUEST and not is_built_in:
        return ""
    if all(result.site for result in results):
        return _SITE
    if any(result.site for result in results):
        return f"{describe(column).meaning} {_SITE}"
    return describe(column).meaning


def all_columns(results: Sequence[Results]) -> list[str]:
    """List the columns that any of the results has, each once."""
    return list(dict.fromkeys(column for result in results for column in result.columns))


def filled_metrics(results: Sequence[Results]) -> list[str]:
    """List the metrics that have a value somewhere: first the standard ones, then the others."""
    columns = dict.fromkeys([*METRICS, *all_columns(results)])
    metrics = [column for column in columns if column not in ("method", "seed", *COSTS)]
    every_series = [series for result in results for series in result.series.values()]
    return [metric for metric in metrics if any(series.has(metric) for series in every_series)]
