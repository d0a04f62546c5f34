"""`Table`, a table of text: how one is built from each seed's numbers, and how it is written as CSV."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire.report.columns import Column
from thinwire.report.number_formats import format_for
from thinwire.report.results import Series, median
from thinwire.spreadsheets import as_cell, csv_lines


@dataclass
class Table:
    """One of a report's tables. Its cells are text, so the terminal, the page and LaTeX all show the same.

    `header` has a heading for each column, and `rows` a list of cells for each row. `tables` returns these:

    >>> from pathlib import Path
    >>> from thinwire.report import Results, tables
    >>> row = {"method": "DoCoM", "seed": 0, "step": 1000, "bytes_per_agent": 2e6, "seconds": 3.0, "loss": 0.25}
    >>> table = tables([Results(Path("runs/example"), summary={}, rows=[row])])[0]
    >>> table.header
    ['Method', 'Steps', 'Sent', 'Time', 'Loss']
    >>> table.rows
    [['DoCoM', '1,000', '2 MB', '3 s', '0.2500']]
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    name: str = ""
    """The name of its CSV and LaTeX files. A table with no name gets none."""
    spreads: list[list[str]] = field(default_factory=list)
    """For each cell, the lowest and the highest seed's value, or an empty text where they agree."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """The rows with their numbers unrounded, for the CSV file."""
    text_columns: int = 1
    """How many columns, from the left, hold words and not numbers."""

    def spreads_of(self, row: int) -> list[str]:
        """Return a spread for each cell of this row, even if the table has no spreads."""
        return self.spreads[row] if self.spreads else [""] * len(self.header)


class RowValues(NamedTuple):
    """What one row of a numeric table is made from."""

    texts: Mapping[str, str]
    """The cells that hold words, by heading."""
    numbers: Mapping[str, Sequence[float]]
    """Each seed's value, by column."""
    diverged: bool = False


class _OverSeeds(NamedTuple):
    """One cell's numbers. All are None if no seed has a value."""

    median: float | None = None
    low: float | None = None
    high: float | None = None


def numeric_table(name: str, title: str, columns: Mapping[str, Column], rows: Sequence[RowValues]) -> Table:
    """Build a table whose rows have their words first, and then the median over the seeds for each column."""
    text_headings = list(rows[0].texts) if rows else ["Method"]
    table = Table(title, list(text_headings), rows=[], name=name, text_columns=len(text_headings))
    for row in rows:
        table.rows.append(list(row.texts.values()))
        table.spreads.append([""] * len(text_headings))
        table.records.append({heading.lower(): text for heading, text in row.texts.items()})
    for key, column in columns.items():
        _append_column(table, key, column, rows)
    return table


def median_remark(methods: Mapping[str, Series]) -> str:
    """Return the end of a title that says over how many seeds the medians are, if over more than one."""
    seed_counts = {len(series.seeds) for series in methods.values() if series.seeds}
    if len(seed_counts) > 1:
        return ", median over seeds"
    count = max(seed_counts, default=1)
    return f", median of {count} seeds" if count > 1 else ""


def _append_column(table: Table, key: str, column: Column, rows: Sequence[RowValues]) -> None:
    cells = [_over_seeds(row.numbers.get(key, ())) for row in rows]
    # What has blown up has no say in the format.
    sound_cells = [cell for cell, row in zip(cells, rows, strict=True) if not row.diverged]
    largest = max(_magnitudes(sound_cells), default=math.inf)
    write = format_for(column.unit, [magnitude for magnitude in _magnitudes(cells) if magnitude <= largest])

    table.header.append(column.heading)
    for index, cell in enumerate(cells):
        low = write(cell.low)
        high = write(cell.high)
        table.rows[index].append(write(cell.median))
        table.spreads[index].append(f"[{low}, {high}]" if low != high else "")
        table.records[index] |= {key: cell.median, f"{key}_min": cell.low, f"{key}_max": cell.high}


def _over_seeds(values: Sequence[float]) -> _OverSeeds:
    if len(values) == 0:
        return _OverSeeds()
    ranked = np.sort(values)  # NaN ranks highest
    return _OverSeeds(float(median(values)), float(ranked[0]), float(ranked[-1]))


def _magnitudes(cells: Sequence[_OverSeeds]) -> list[float]:
    """Return the absolute values of the cells' numbers that are finite and not zero."""
    numbers = [number for cell in cells for number in cell]
    return [abs(number) for number in numbers if number and math.isfinite(number)]


def to_csv(table: Table) -> bytes:
    """Write the unrounded numbers as CSV."""
    if not table.records:
        return b""
    header = list(table.records[0])
    rows = [list(record.values()) for record in table.records]
    return csv_lines(map(as_cell, row) for row in [header, *rows])


def printable(text: str) -> str:
    """Replace line breaks and other control characters with spaces."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
