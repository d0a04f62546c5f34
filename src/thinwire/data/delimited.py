"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.features import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import USUAL_LABELS, Table, missing_label
from thinwire.errors import InputError

_DELIMITERS = "\t;,|"
_LINES_SEARCHED = 100  # for the header
_CELLS_AT_ONCE = 500_000  # as Python strings, which take ten times the room


def parse_delimited(text: str, path: Path, settings: DataSettings) -> Table:
    text = unicodedata.normalize("NFC", text)  # an accent may be stored with its letter or after it
    *top, _ = (text + "\n").split("\n", _LINES_SEARCHED)
    above, delimiter = _find_header(top, path, settings)
    records = _records(text, above, delimiter, path)
    header_line, header = next(records)
    names = [" ".join(name.split()) for name in header]
    while not names[-1]:
        names.pop()
    _require_no_rows_above(top[:above], delimiter, len(names), path)
    for position, name in enumerate(keys := [column_key(name) for name in names]):
        if name and keys.index(name) < position:
            raise InputError(f"{path}, line {header_line}, column {position + 1}: {name!r} is repeated. Rename one")

    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch := list(islice(records, _CELLS_AT_ONCE // len(names) + 1)):
        for line, cells in batch:
            if len(cells) != len(names):
                _fit(cells, names, f"{path}, line {line}", delimiter)
            lines.append(line)
        for chunk, column in zip(chunks, zip(*(cells for _, cells in batch), strict=True), strict=True):
            chunk.append(pa.array(column, pa.string()))

    columns = {}
    for position, (name, chunk) in enumerate(zip(names, chunks, strict=True)):
        values = pa.chunked_array(chunk, pa.string())
        if name:
            columns[name] = values
        elif not _carries_nothing(values, position):
            raise InputError(f"{path}, line {header_line}, column {position + 1}: the column has no name. Give it one")
    return Table(str(path), columns, np.array(lines, np.int64), delimiter)


def _find_header(top: list[str], path: Path, settings: DataSettings) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter. The header is the first line to name the label."""
    wanted = {column_key(settings.label)} if settings.label else set(USUAL_LABELS)
    widest: list[str] = []
    for number, line in enumerate(top):
        for delimiter in _DELIMITERS:
            names = _filled_cells(line, delimiter)
            if len(names) > 1 and wanted & set(map(column_key, names)):
                return number, delimiter
            if len(names) > len(widest) and not any(map(_is_numeric, names)):
                widest = names
    if len(widest) < 2:
        raise InputError(
            f"{path} has no header. A table needs a line that names its columns, "
            "between commas, semicolons or tabs; a line of a LIBSVM file reads LABEL INDEX:VALUE ..."
        )
    raise missing_label(str(path), widest, settings)


def _filled_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells if cell.strip()]


def _is_numeric(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell))


def _require_no_rows_above(lines: list[str], delimiter: str, width: int, path: Path) -> None:
    """A title is skipped, but nothing that could be a row of the table."""
    for number, line in enumerate(lines, 1):
        cells = _filled_cells(line, delimiter)
        if len(cells) == width and any(map(_is_numeric, cells)) and not line.startswith("#"):
            raise InputError(
                f"{path}, line {number}: this looks like a row, but the header is line {len(lines) + 1}. "
                "Move the header to the top, or remove this line"
            )


def _records(text: str, skip: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    text = re.sub(f'" +(?=[{delimiter}\n]|$)', '"', text)  # strict parsing allows no space after a closing quote
    lines = (match[0] for match in islice(re.finditer(r".*\n|.+", text), skip, None))
    # Without `strict`, a quote that is never closed would swallow the rows below it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Close the quote that opens here, and double any quote inside a cell"
        ) from error


def _fit(cells: list[str], names: list[str], where: str, delimiter: str) -> None:
    """Drop empty cells beyond the last column, and refuse any other difference from the header."""
    if len(cells) < len(names):
        raise InputError(
            f"{where}, column {names[len(cells)]!r}: the row ends after {len(cells)} of {len(names)} cells. "
            "Complete or remove it, or copy the file again if it is cut off"
        )
    if any(map(str.strip, cells[len(names) :])):
        raise InputError(
            f"{where}, column {len(names) + 1}: the row has {len(cells)} cells, and the header {len(names)}. "
            f"Name every column, and put quotes around cells that hold {delimiter!r}"
        )
    del cells[len(names) :]


def _carries_nothing(cells: pa.ChunkedArray, position: int) -> bool:
    """Whether an unnamed column is blank, or is the row names that pandas and R write first."""
    distinct = pc.unique(pc.utf8_trim_whitespace(cells))
    return distinct.to_pylist() in ([], [""]) or (position == 0 and len(distinct) == len(cells))
