"""`metrics.csv`: a row for each evaluation of each run. All columns but the method's label hold numbers."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinwire.spreadsheets import as_text, csv_lines, from_text
from thinwire.store.folder import Folder
from thinwire.store.layout import METRICS
from thinwire.store.reading import damaged, read_csv, whole_lines
from thinwire.writing import writing

KEY_COLUMNS = ("method", "seed", "step")

Row = dict[str, Any]


class MetricsFile:
    """Writes the file while a job runs. On resuming, each run's old rows stay until its checkpoint replaces them.

    Args:
        runs: the label and seed of each of the job's runs, in their order.
    """

    def __init__(self, folder: Folder, columns: Sequence[str], runs: Sequence[tuple[str, int]]) -> None:
        self._folder = folder
        self._path = folder.path / METRICS
        self._columns = columns
        self._lines: dict[tuple[str, str], list[bytes]] = {_key(label, seed): [] for label, seed in runs}
        """By each run's label and seed, in the file's order. Old rows of runs that are not the job's come last."""
        if self._path.exists():
            self._keep_old_rows()
        self._positions = {run: position for position, run in enumerate(self._lines)}
        self._furthest = max((self._positions[run] for run, lines in self._lines.items() if lines), default=0)
        """The last position of any run that has had lines. Those of an earlier run would be appended out of order."""
        self._is_current = False
        """Whether the file holds all of `_lines`, so that new ones can be appended."""
        self._is_in_order = True
        """Whether the file's lines are in order. Runs that go side by side append theirs mixed."""

    def begin(self, label: str, seed: int, rows: Iterable[Row]) -> None:
        """Begin one of the job's runs with the rows that it has so far. They replace any that the file has for it."""
        old_lines = self._lines[_key(label, seed)]
        if old_lines:
            old_lines.clear()
            self._is_current = False
        self.add(*rows)

    def add(self, *rows: Row) -> None:
        """Add some rows of one run that has begun."""
        if not rows:
            return
        run = _key(rows[0]["method"], rows[0]["seed"])
        lines = csv_lines([as_text(row["method"]), *map(row.get, self._columns[1:])] for row in rows)
        self._lines[run].append(lines)
        if self._positions[run] < self._furthest:
            self._is_in_order = False
        else:
            self._furthest = self._positions[run]
        if self._is_current:
            with writing(self._path), self._path.open("ab") as file:
                file.write(lines)

    def flush(self) -> None:
        """Write the whole file, unless it is up to date."""
        if not (self._is_current and self._is_in_order):
            header = csv_lines([map(as_text, self._columns)])
            body = (line for lines in self._lines.values() for line in lines)
            self._folder.write(METRICS, b"".join([header, *body]))
            self._is_current = True
            self._is_in_order = True

    def _keep_old_rows(self) -> None:
        """Take the rows over as text. Damage must not stop a job, as its checkpoints hold the rows too."""
        text = whole_lines(self._path.read_bytes()).decode("utf-8", "replace")
        rows = csv.DictReader(io.StringIO(text, newline=""))
        whole_rows = (row for row in rows if None not in row.values())
        with suppress(csv.Error):
            for row in whole_rows:
                line = csv_lines([[row.get(as_text(column)) for column in self._columns]])
                self._lines.setdefault((row["method"], row["seed"]), []).append(line)


def _key(label: str, seed: int) -> tuple[str, str]:
    return as_text(label), str(seed)


def read_metrics(folder: Path) -> list[Row]:
    """Return the rows, with None for an empty cell."""
    path = folder / METRICS
    header, records = read_csv(path)
    if missing := [column for column in KEY_COLUMNS if column not in header]:
        raise damaged(path, f"its first line names no column {missing[0]!r}")
    if records and len(records[-1].cells) < len(header):
        records.pop()
    rows = []
    for line, cells in records:
        try:
            rows.append(_parse_row(header, cells))
        except ValueError as error:
            raise damaged(path, f"line {line} {error}") from None
    return rows


def _parse_row(header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ValueError(f"has {len(cells)} cells, not {len(header)}")
    row: Row = {}
    for column, cell in zip(header, cells, strict=True):
        try:
            if column == "method":
                row[column] = from_text(cell)
            elif column in KEY_COLUMNS:
                row[column] = int(cell)
            else:
                row[column] = float(cell) if cell else None
        except ValueError:
            raise ValueError(f"has {cell!r} for {column}, which should be a number") from None
    return row
