"""Writes a trained model's answers for the rows of a file, for `thinwire predict`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.errors import InputError
from thinwire.experiments.document import overridden
from thinwire.frontends.predictor import READING_KEYS, load
from thinwire.spreadsheets import as_cell
from thinwire.writing import replacing


def write_answers(
    model: Path, file: Path, out: Path | None, assignments: Sequence[str], keep: Sequence[str], overwrite: bool
) -> None:
    """Predict for each row of `file`, and write the answers as CSV to `out`, or else to the standard output."""
    reading_options = _reading_options(assignments)
    if out:
        _check_output(out, inputs=(file, model), overwrite=overwrite)
    answers = load(model).predict(file, keep, **reading_options)
    for name, cells in answers.items():
        if cells.dtype.kind not in "if":  # a spreadsheet must not take a class's name or an id for a formula
            answers[name] = np.fromiter(map(as_cell, cells), object)
    answers.columns = [as_cell(name) for name in answers.columns]

    if out is None:
        answers.to_csv(sys.stdout, index=False)
        return
    with replacing(out) as partial:
        answers.to_csv(partial, index=False)
    print(f"Answers for {len(answers):,} rows: {out}")


def _reading_options(assignments: Sequence[str]) -> dict[str, Any]:
    """Return what `--set data.KEY=VALUE` says about how to read the file."""
    settings = overridden({"data": {}}, assignments)
    if settings.keys() != {"data"} or not isinstance(settings["data"], dict):
        allowed = ", ".join(f"data.{key}" for key in READING_KEYS)
        raise InputError(f"here --set takes only {allowed}")
    return settings["data"]


def _check_output(out: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if out.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"the answers are written as CSV, so {out} would mislead. Name a .csv file")
    if not out.exists():
        return
    if not out.is_file() or any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"the answers cannot take the place of {out}. Name a new file")
    if not overwrite:
        raise InputError(f"{out} exists. Name a new file, or add --overwrite")
