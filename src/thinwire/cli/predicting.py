"""What `predict` does."""

import sys
from collections.abc import Sequence
from pathlib import Path

from thinwire.errors import InputError
from thinwire.experiments.document import overridden
from thinwire.frontends.predictor import READING_KEYS, load
from thinwire.spreadsheets import as_cell
from thinwire.writing import replacing


def write_answers(model: Path, file: Path, out: Path | None, assignments: Sequence[str], overwrite: bool) -> None:
    given = overridden({"data": {}}, assignments)
    if given.keys() != {"data"} or not isinstance(given["data"], dict):
        raise InputError(f"here --set takes only {', '.join(f'data.{key}' for key in READING_KEYS)}")
    if out and out.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"the answers are written as CSV, so {out} would mislead. Name a .csv file")
    if out and out.exists():
        if not out.is_file() or any(other.exists() and out.samefile(other) for other in (file, model)):
            raise InputError(f"the answers cannot take the place of {out}. Name a new file")
        if not overwrite:
            raise InputError(f"{out} exists. Name a new file, or add --overwrite")
    answers = load(model).predict(file, **given["data"])
    if answers["prediction"].dtype.kind not in "if":
        answers["prediction"] = answers["prediction"].map(as_cell)
    if out is None:
        answers.to_csv(sys.stdout, index=False)
        return
    with replacing(out) as partial:
        answers.to_csv(partial, index=False)
    print(f"Answers for {len(answers):,} rows: {out}")
