"""The `Table` that every reader returns, and searches in its columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.samples import column_key, place
from thinwire.data.settings import DataSettings
from thinwire.data.tables.threads import in_threads
from thinwire.errors import InputError, unknown

Result = TypeVar("Result")

Where = Callable[[int, str], str]
"""Given a row and a column's name, says where that cell is in its file."""

_USUAL_LABELS = ("label", "target", "class", "y")


@dataclass(frozen=True)
class Table:
    """The cells of one file or DataFrame, before anything is made of them."""

    origin: str  # the file, for messages
    columns: dict[str, pa.ChunkedArray]  # of text, or of numbers where the reader knows them to be such
    positions: np.ndarray  # each row's line in a text file, or else its number
    unit: str  # what `positions` counts: "line" or "row"
    delimiter: str = ""
    decimal_mark: str | None = None  # if the reader has had to settle it
    blank_lines: np.ndarray | None = None  # of a text table: the blank rows, which `columns` leaves out

    def where(self, row: int, column: str) -> str:
        """Say where a cell is in its file, for a message."""
        return place(self.origin, self.unit, self.positions[row], column)

    def find(self, name: str) -> str | None:
        """Return this table's spelling of a column's name, or None if it has no such column."""
        key = column_key(name)
        return next((column for column in self.columns if column_key(column) == key), None)

    def map_columns(self, function: Callable[[str], Result]) -> dict[str, Result]:
        """Call a function with the name of each column, in threads."""
        results = in_threads(function, self.columns)
        return dict(zip(self.columns, results, strict=True))


def label_names(settings: DataSettings) -> tuple[str, ...]:
    """Return the names that the label column may have, in the order in which they are tried."""
    return (settings.label,) if settings.label else _USUAL_LABELS


def missing_label(origin: str, names: list[str], settings: DataSettings) -> InputError:
    """Make the error for a table in which none of the columns `names` is the label."""
    if settings.label:
        return InputError(f"{origin}: data.label names an {unknown('column', settings.label, names)}")
    return InputError(f"{origin}: which column holds the labels? Set data.label to one of: {', '.join(names)}")


def first_true(flags: pa.ChunkedArray) -> int | None:
    """Return the first row whose flag is set, if any is."""
    if not pc.any(flags).as_py():
        return None
    return pc.index(flags, True).as_py()


def first_match(cells: pa.ChunkedArray, pattern: str) -> int | None:
    """Return the first row whose text matches a regular expression, if any does."""
    return first_true(pc.match_substring_regex(cells, pattern))
