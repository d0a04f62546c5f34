"""A results folder: `metrics.csv`, `summary.json` and the models."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor, nn

from thinwire.errors import InputError
from thinwire.training.evaluation import Metrics
from thinwire.training.files import replacing, save_tensors, writing

FORMAT = 1
COLUMNS = (
    *("method", "seed", "step", "bytes_per_agent", "bytes_down_per_agent", "rounds", "samples_per_agent", "seconds"),
    *("loss", "grad_norm", "worst_loss", "worst_grad_norm", "consensus_gap", "test_loss"),
    *("accuracy", "test_accuracy", "worst_accuracy", "worst_test_accuracy"),
    *("local_loss", "local_test_accuracy", "average_gradient"),
)
RESTARTS = "TORCHELASTIC_RESTART_COUNT"
OURS = ("metrics.csv", "summary.json", "report.html", "figures", "models", "checkpoints")


def claim_folder(folder: Path, *, resume: bool, overwrite: bool, names: Sequence[str] = OURS) -> None:
    """Refuse a folder that holds results, unless asked to go on with them or to replace them."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the results")
    found = [name for name in names if (folder / name).exists()]
    if found and not (resume or overwrite):
        resuming = "continue them with --resume, " * ("checkpoints" in names)
        raise InputError(
            f"{folder} already holds results ({found[0]}). Name another folder, {resuming}or replace them with "
            "--overwrite (in Python these are arguments of run)"
        )


def clear_folder(folder: Path) -> None:
    """Remove the results, and nothing else that the folder holds."""
    figures = (
        f"figures/{name}.{kind}" for name in (*COLUMNS, "graph", "classes", "metric-*") for kind in ("png", "pdf")
    )
    patterns = (*figures, "models/*-seed-*.safetensors")
    for path in (*(folder / name for name in OURS[:3]), *(path for p in patterns for path in folder.glob(p))):
        path.unlink(missing_ok=True)
    for run in folder.glob("checkpoints/*-seed-*"):
        shutil.rmtree(run, ignore_errors=True)


def mark_launch(folder: Path) -> None:
    """Under `torchrun`, note that the folder is this launch's, so that a restart may resume it unasked."""
    if RESTARTS in os.environ:
        with writing(folder):
            (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            _launch_mark(folder).touch()


def is_restart(folder: Path) -> bool:
    return os.environ.get(RESTARTS, "0") != "0" and _launch_mark(folder).exists()


def _launch_mark(folder: Path) -> Path:
    launcher = psutil.Process(os.getppid())
    return folder / "checkpoints" / f".launch-{launcher.pid}-{launcher.create_time():.0f}"


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / "summary.json").read_text("utf-8"))
    except (OSError, ValueError):  # checkpoints hold all that it said
        return None
    if summary.get("format", 0) > FORMAT:
        raise InputError(f"{folder} holds results of format {summary['format']}, which needs a newer thinwire")
    return summary


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with replacing(folder / "summary.json") as partial:
        partial.write_text(json.dumps(summary, indent=1) + "\n", "utf-8")


def write_model(path: Path, module: nn.Module, schema: dict[str, Any] | None) -> None:
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    save_tensors(path, tensors, {"format": "pt", "thinwire_format": str(FORMAT), "schema": json.dumps(schema)})


def safe_name(text: str) -> str:
    """A label as part of a file name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]


class MetricsFile:
    """Written as the run goes. On resuming, each run's old rows stay until its checkpoint replaces them."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self._columns = path, columns

    def begin(self, label: str, seed: int, rows: Iterable[Metrics]) -> None:
        text = self._path.read_bytes().decode("utf-8", "replace") if self._path.exists() else ""
        old = list(csv.reader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))[1:]
        others = [cells for cells in old if cells[:2] != [as_text(label), str(seed)]]
        with replacing(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([list(map(as_text, self._columns)), *others, *map(self._cells, rows)])

    def add(self, row: Metrics) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(self._cells(row))

    def _cells(self, row: Metrics) -> list[Any]:
        return [as_text(row["method"]), *(row.get(column) for column in self._columns[1:])]


def as_text(label: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking a label for a formula."""
    return "'" + label if label.startswith(tuple("=+-@'\t\r")) else label
