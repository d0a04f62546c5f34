"""Writes CSV files in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def as_text(label: str) -> str:
    """Put an apostrophe before a label that a spreadsheet would take for a formula."""
    return "'" + label if label.startswith(tuple("=+-@'\t\r")) else label


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell.removeprefix("'")


def as_cell(value: Any) -> Any:
    """Apply `as_text` to a value, unless it is a number such as -1, which is no formula even as text."""
    is_text = isinstance(value, str) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value)
    return as_text(value) if is_text else value
