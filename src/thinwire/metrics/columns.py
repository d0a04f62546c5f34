"""The columns of a run's metrics."""

from collections.abc import Iterable, Sequence

from thinwire.errors import InputError, unknown
from thinwire.objectives.problem import NAMED_METRICS, Task

COSTS = ("step", "bytes_per_agent", "bytes_down_per_agent", "rounds", "samples_per_agent", "seconds")
LOSSES = ("loss", "grad_norm", "worst_loss", "worst_grad_norm", "consensus_gap", "test_loss")
ACCURACIES = ("accuracy", "test_accuracy", "worst_accuracy", "worst_test_accuracy")
ALWAYS = ("method", "seed", *COSTS, *LOSSES, *ACCURACIES, "local_loss", "local_test_accuracy", "average_gradient")
"""Every `metrics.csv` has these, even if they stay empty."""
FROM_OPTIMUM = ("optimality_gap", "distance")


def columns_with(metrics: Iterable[str], has_optimum: bool) -> list[str]:
    """Return all columns of a run with these further metrics. Each of those fills `NAME` and `test_NAME`."""
    columns = list(ALWAYS)
    if has_optimum:
        columns += FROM_OPTIMUM
    for name in metrics:
        columns += [name, f"test_{name}"]
    for name in columns:
        if columns.count(name) > 1 or name != name.strip():
            raise InputError(f"a metric cannot be called {name!r}, as that column is taken or has spaces around it")
    return columns


def columns_of(task: Task) -> list[str]:
    return columns_with([*task.named_metrics, *task.metrics], task.optimum is not None)


def require_column(key: str, column: str, columns: Sequence[str]) -> None:
    """Refuse a setting, named `key`, that refers to a column of numbers which is not among these."""
    measured = columns[2:]
    if column in measured:
        return
    metric = column.removeprefix("test_")
    if column in FROM_OPTIMUM:
        raise InputError(f"{key} needs {column}, which is measured only with an optimum")
    if metric in NAMED_METRICS:
        raise InputError(f"{key} needs {column}, which is measured only with {metric} among the metrics")
    raise unknown(f"metric in {key}", column, measured)
