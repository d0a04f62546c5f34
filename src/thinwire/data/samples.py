"""What every reader returns: one file's rows, before the agents have agreed how to encode them."""

import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.errors import InputError


@dataclass(frozen=True)
class Categories:
    """A table's column of text. Its columns of numbers are plain arrays, with NaN for a missing value."""

    names: list[str]
    codes: np.ndarray  # each row's position in `names`

    def __getitem__(self, rows: np.ndarray) -> "Categories":
        return Categories(self.names, self.codes[rows])

    def first_row(self, code: int) -> int:
        """Return the first row that has the text `names[code]`."""
        return int((self.codes == code).argmax())


@dataclass(frozen=True)
class Samples:
    """The rows of one file or named set."""

    origin: str  # the file or the name, for messages
    inputs: Any  # an array; a sparse array with a LIBSVM file's own indices; or a table's columns by name
    labels: np.ndarray  # numbers or text
    users: np.ndarray | None = None  # each row's user, writer, or value in the agent column
    positions: np.ndarray | None = None  # each row's place in its file, if that is not simply its number
    unit: str = "line"  # what `positions` counts
    pixel_scale: tuple[float, float] | None = None  # as in `Schema`
    is_kept: np.ndarray | None = None  # for each row of the file, whether it is here. None if all are
    # Labels
    label: str | None = None  # the name of the label column
    classes: int = 0  # if known in advance: labels count from 0 to below this, though some may not occur
    label_spellings: dict[str, float] = field(default_factory=dict)  # how a table spells classes that are numbers
    label_map_keys: tuple[str, ...] = ()  # those that have renamed a label
    # Tables
    gaps: dict[str, int] = field(default_factory=dict)  # the number of missing values in each column that has any
    dropped: int = 0  # the number of rows left out for them
    lacks: tuple[str, ...] = ()  # the columns that the settings name and the table does not have

    @classmethod
    def unlabelled(cls, origin: str, inputs: Any, rows: int) -> "Samples":
        """Make samples to predict for."""
        return cls(origin, inputs, labels=np.zeros(rows, bool))

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, row: int, column: str | None = None) -> str:
        """Say where a row or a cell is in its file, for a message."""
        if self.positions is None:
            return place(self.origin, "row", row + 1, column)
        return place(self.origin, self.unit, self.positions[row], column)

    @property
    def kept_rows(self) -> np.ndarray:
        """For each row of the file, whether it is among these."""
        return np.ones(len(self), bool) if self.is_kept is None else self.is_kept

    def take(self, rows: np.ndarray) -> "Samples":
        """Keep some of the rows."""
        if isinstance(self.inputs, dict):
            inputs: Any = {name: column[rows] for name, column in self.inputs.items()}
        else:
            inputs = self.inputs[rows]
        users = None if self.users is None else self.users[rows]
        positions = None if self.positions is None else self.positions[rows]
        return replace(self, inputs=inputs, labels=self.labels[rows], users=users, positions=positions, is_kept=None)


Split = tuple[Samples, Samples | None]
"""Training rows, and the test rows that come with them."""


def column_key(name: str) -> str:
    """Return the key by which column names match, whatever their letter case, spacing and way of storing accents."""
    words = unicodedata.normalize("NFC", name).split()
    return " ".join(words).casefold()


def place(origin: str, unit: str, position: int, column: str | None) -> str:
    """Name a row or a cell in the terms of its file, as in "a.csv, line 7, column 'age'"."""
    row = f"{origin}, {unit} {position}"
    return row if column is None else f"{row}, column {column!r}"


def no_rows(origin: str | Path) -> InputError:
    """Make the error for a file without rows."""
    return InputError(f"{origin} has no rows. Every data file needs at least one")


def factorize(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values in order of appearance, and each value's position among them."""
    if values.dtype.kind in "iuf":
        in_sorted_order, first_seen, sorted_codes = np.unique(values, return_index=True, return_inverse=True)
        order = np.argsort(first_seen)
        return in_sorted_order[order].tolist(), np.argsort(order)[sorted_codes]
    items = values.tolist()
    distinct = list(dict.fromkeys(items))
    position_of = {item: position for position, item in enumerate(distinct)}
    return distinct, np.fromiter(map(position_of.__getitem__, items), np.int64, len(items))


def first_rows(codes: np.ndarray) -> np.ndarray:
    """Return the row in which each code first occurs. The codes must be numbered in order of appearance."""
    if len(codes):
        codes = codes[: codes.argmax() + 1]  # no new code follows the largest
    largest_so_far = np.maximum.accumulate(codes)
    return np.flatnonzero(np.diff(largest_so_far, prepend=-1))
