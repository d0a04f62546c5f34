"""Keeps a job's summary up to date, and at rank 0 its files too."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from thinwire.data import Schema
from thinwire.metrics.evaluation import Metrics
from thinwire.store.folder import Folder, sha256_of
from thinwire.store.layout import SUMMARY, model_name
from thinwire.store.metrics import MetricsFile
from thinwire.store.models import write_model
from thinwire.store.summary import Summary, encode_summary

PROMPT_RUNS = 50
"""With up to so many runs, the files are written whenever one begins or ends."""
SECONDS_BEHIND = 10
"""With more runs, they are at most this far behind. To write them for each would cost the square of the runs."""


class Outputs:
    """Takes a job's results as they come. `folder` is None at a process that writes no files.

    Args:
        runs: the label and seed of each of the job's runs, in their order.
    """

    def __init__(
        self, folder: Folder | None, summary: Summary, columns: Sequence[str], runs: Sequence[tuple[str, int]]
    ) -> None:
        self._folder = folder
        self._summary = summary
        self._metrics = MetricsFile(folder, columns, runs) if folder else None
        self._changes_per_write = math.ceil(len(runs) / PROMPT_RUNS)
        self._changes = 0
        self._written_at = -math.inf
        self._places = {run: place for place, run in enumerate(runs)}

    def entry_of(self, label: str, seed: int) -> dict[str, Any]:
        """Return what the summary says of a run, perhaps from an earlier attempt. That may be nothing."""
        runs = self._summary["methods"][label]["runs"]
        return next((entry for entry in runs if entry["seed"] == seed), {})

    def record(self, label: str, entry: dict[str, Any]) -> None:
        """Put a run's entry into the summary, in place of any that it had."""
        method = self._summary["methods"][label]
        by_seed = {other["seed"]: other for other in method["runs"]} | {entry["seed"]: entry}
        method["runs"] = sorted(by_seed.values(), key=lambda run: self._places.get((label, run["seed"]), -1))
        self._changes += 1
        self.keep_up()

    def begin(self, label: str, seed: int, rows: Iterable[Metrics]) -> None:
        """Begin a run's metrics with the rows that it has so far."""
        if self._metrics:
            self._metrics.begin(label, seed, rows)

    def add(self, row: Metrics) -> None:
        if self._metrics:
            self._metrics.add(row)

    def keep_up(self) -> None:
        """Write the files if that is due."""
        if self._changes >= self._changes_per_write or time.monotonic() - self._written_at > SECONDS_BEHIND:
            self.flush()

    def flush(self) -> None:
        if self._changes and self._folder and self._metrics:
            self._metrics.flush()
            self._folder.write(SUMMARY, encode_summary(self._summary))
        if self._changes:
            self._changes = 0
            self._written_at = time.monotonic()

    def write_model(self, run: str, seed: int, module: nn.Module, schema: Schema | None) -> str | None:
        """Write a run's model, with the settings that built it. Returns the file's SHA-256."""
        if not self._folder:
            return None
        given = self._summary["given"]
        recipe = {"model": given["model"], "data": given["data"], "seed": seed}
        if given.get("privacy"):
            recipe["privacy"] = given["privacy"]
        if "folder" in self._summary and "site" not in given:  # all sites must write the same bytes
            recipe["folder"] = self._summary["folder"]
        with self._folder.replacing(model_name(run)) as partial:
            write_model(partial, module, schema, recipe)
            return sha256_of(partial)


class ToldOutputs(Outputs):
    """Stands in for a job's outputs in a worker. It writes the models, and tells the real ones all else.

    Args:
        tell: takes the name of a method of `Outputs`, and its arguments.
    """

    def __init__(self, folder: Folder, summary: Summary, tell: Callable[..., None]) -> None:
        super().__init__(None, summary, columns=(), runs=())
        self._folder = folder
        self._tell = tell

    def record(self, label: str, entry: dict[str, Any]) -> None:
        self._tell("record", label, entry)

    def begin(self, label: str, seed: int, rows: Iterable[Metrics]) -> None:
        self._tell("begin", label, seed, list(rows))

    def add(self, row: Metrics) -> None:
        self._tell("add", row)
