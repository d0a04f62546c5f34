"""What a reader returns: one file's rows, before the sites have agreed how to encode them."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Categories:
    """A table's column of text. Its columns of numbers are arrays, with NaN for a missing value."""

    names: list[str]
    codes: np.ndarray  # each row's position in `names`


@dataclass(frozen=True)
class Samples:
    origin: str  # the file or the name, for messages
    inputs: Any  # an array; a sparse array with a LIBSVM file's own indices; or a table's columns by name
    labels: np.ndarray  # numbers or text
    users: np.ndarray | None = None  # the user or site of each row
    lines: np.ndarray | None = None  # each row's place in its file, if that is not simply its number
    label: str | None = None  # the name of the label column
    classes: int = 0  # if known in advance: labels count from 0 to below this, though some may not occur
    pixel_scale: tuple[float, float] | None = None
    gaps: dict[str, int] = field(default_factory=dict)  # the number of missing values in each column that has any
    dropped: int = 0  # the number of rows left out for them
    codes: dict[str, float] = field(default_factory=dict)  # how a table spells classes that are numbers
    unit: str = "line"  # what `lines` counts
    lacks: tuple[str, ...] = ()  # the columns that the settings name and a table does not have
    label_map_keys: tuple[str, ...] = ()  # those that have renamed a label

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, row: int, column: str | None = None) -> str:
        if self.lines is None:
            return place(self.origin, "row", row + 1, column)
        return place(self.origin, self.unit, self.lines[row], column)

    def take(self, rows: np.ndarray) -> "Samples":
        """Some of the rows of an array."""
        users = None if self.users is None else self.users[rows]
        return replace(self, inputs=self.inputs[rows], labels=self.labels[rows], users=users, lines=None)


Split = tuple[Samples, Samples | None]
"""Training rows, and the test rows that come with them."""


def column_key(name: str) -> str:
    """Column names match whatever their letter case, spacing and way of storing accents."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def place(origin: str, unit: str, position: int, column: str | None) -> str:
    """Where a row or a cell is, in the terms of its file."""
    return f"{origin}, {unit} {position}" + ("" if column is None else f", column {column!r}")


def factorize(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of appearance, and each value's position among them."""
    if values.dtype.kind in "iuf":
        distinct, first, codes = np.unique(values, return_index=True, return_inverse=True)
        order = np.argsort(first)
        return distinct[order].tolist(), np.argsort(order)[codes]
    items = values.tolist()
    positions = {item: position for position, item in enumerate(dict.fromkeys(items))}
    return list(positions), np.fromiter(map(positions.__getitem__, items), np.int64, len(items))


def first_rows(codes: np.ndarray) -> np.ndarray:
    """Where each code first occurs, if they are numbered in order of appearance."""
    until_the_last_is_seen = codes[: codes.argmax() + 1] if len(codes) else codes
    return np.flatnonzero(np.diff(np.maximum.accumulate(until_the_last_is_seen), prepend=-1))
