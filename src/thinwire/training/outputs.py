"""A results folder: `metrics.csv`, `summary.json` and the models."""

import csv
import io
import json
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from thinwire.data import Schema
from thinwire.errors import InputError, unknown
from thinwire.folders import Folder
from thinwire.folders.writing import writing
from thinwire.objectives.problem import Task
from thinwire.report.columns import ON_REQUEST
from thinwire.spreadsheets import as_text, csv_lines
from thinwire.training import optimum
from thinwire.training.evaluation import Metrics
from thinwire.training.models import write_model

FORMAT = 1
COLUMNS = (
    *("method", "seed", "step", "bytes_per_agent", "bytes_down_per_agent", "rounds", "samples_per_agent", "seconds"),
    *("loss", "grad_norm", "worst_loss", "worst_grad_norm", "consensus_gap", "test_loss"),
    *("accuracy", "test_accuracy", "worst_accuracy", "worst_test_accuracy"),
    *("local_loss", "local_test_accuracy", "average_gradient"),
)
PROMPT_RUNS = 50
SECONDS_BEHIND = 10


def columns_with(metrics: Iterable[str], has_optimum: bool) -> list[str]:
    columns = [*COLUMNS, *optimum.COLUMNS * has_optimum, *(side + name for name in metrics for side in ("", "test_"))]
    for name in columns:
        if columns.count(name) > 1 or name != name.strip():
            raise InputError(f"a metric cannot be called {name!r}, as that column is taken or has spaces around it")
    return columns


def require_column(key: str, column: str, columns: Sequence[str]) -> None:
    if column in ON_REQUEST and column not in columns:
        need = "an optimum" if column in optimum.COLUMNS else f"{column.removeprefix('test_')} among the metrics"
        raise InputError(f"{key} needs {column}, which is measured only with {need}")
    if column not in columns[2:]:
        raise unknown(f"metric in {key}", column, columns[2:])


def columns_of(task: Task) -> list[str]:
    return columns_with([*task.named_metrics, *task.metrics], task.optimum is not None)


class Outputs:
    """Rank 0's view of a job's folder, which it keeps up to date with `summary` and with the runs' rows.

    Whole files are written when a run begins or ends. With more than `PROMPT_RUNS` runs that is done for several at
    once, or the cost would grow with their square.
    """

    def __init__(self, folder: Folder, summary: dict[str, Any], columns: Sequence[str], runs: int) -> None:
        self.folder, self._summary, self._table = folder, summary, MetricsFile(folder, columns)
        self._batch = math.ceil(runs / PROMPT_RUNS)
        self._changes, self._written_at = 0, -math.inf

    def begin(self, label: str, seed: int, rows: Iterable[Metrics]) -> None:
        self._table.begin(label, seed, rows)

    def add(self, row: Metrics) -> None:
        self._table.add(row)

    def summary_changed(self) -> None:
        self._changes += 1
        self.keep_up()

    def keep_up(self) -> None:
        if self._changes >= self._batch or time.monotonic() - self._written_at > SECONDS_BEHIND:
            self.flush()

    def flush(self) -> None:
        if self._changes:
            self._table.flush()
            write_summary(self.folder, self._summary)
            self._changes, self._written_at = 0, time.monotonic()

    def write_model(self, name: str, module: nn.Module, schema: Schema | None, recipe: dict[str, Any]) -> None:
        with self.folder.replacing(name) as partial:
            write_model(partial, module, schema, recipe)


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / "summary.json").read_text("utf-8"))
    except (OSError, ValueError):  # checkpoints hold all that it said
        return None
    if summary.get("format", 0) > FORMAT:
        raise InputError(f"{folder} holds results of format {summary['format']}, which needs a newer thinwire")
    return summary


def write_summary(folder: Folder, summary: dict[str, Any]) -> None:
    folder.write("summary.json", (json.dumps(summary, indent=1) + "\n").encode())


class MetricsFile:
    """Rows are appended as they come. On resuming, each run's old rows stay until its checkpoint replaces them."""

    def __init__(self, folder: Folder, columns: Sequence[str]) -> None:
        self._folder, self._path, self._columns = folder, folder.path / "metrics.csv", columns
        self._lines: dict[tuple[str, str], list[bytes]] = {}
        self._is_current = False
        text = self._path.read_bytes().decode("utf-8", "replace") if self._path.exists() else ""
        for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")):
            line = csv_lines([[row.get(as_text(column)) for column in columns]])
            self._lines.setdefault((row["method"], row["seed"]), []).append(line)

    def begin(self, label: str, seed: int, rows: Iterable[Metrics]) -> None:
        run = as_text(label), str(seed)
        if self._lines.pop(run, None):
            self._is_current = False
        self._running = self._lines[run] = []
        self.add(*rows)

    def add(self, *rows: Metrics) -> None:
        lines = csv_lines([as_text(row["method"]), *map(row.get, self._columns[1:])] for row in rows)
        self._running.append(lines)
        if self._is_current:
            with writing(self._path), self._path.open("ab") as file:
                file.write(lines)

    def flush(self) -> None:
        if not self._is_current:
            body = (line for lines in self._lines.values() for line in lines)
            self._folder.write("metrics.csv", b"".join([csv_lines([map(as_text, self._columns)]), *body]))
            self._is_current = True
