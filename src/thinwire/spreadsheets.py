"""CSV files in which users' text stays text."""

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
    """A leading apostrophe keeps a spreadsheet from taking a label for a formula."""
    return "'" + label if label.startswith(tuple("=+-@'\t\r")) else label


def as_cell(value: Any) -> Any:
    """A number such as -1 is no formula, even as text."""
    return as_text(value) if isinstance(value, str) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value) else value
