"""CSV and TSV files, as people and spreadsheets save them.

Arrow splits the cells. It cannot tell a row's line, and lets a stray quote swallow rows, so rows are found here.
"""

import io
import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from thinwire.data.header import (
    LINES_SEARCHED,
    find_first_row,
    find_header,
    find_inputs,
    has_unnamed_row_names,
    require_no_rows_above,
    split_cells,
)
from thinwire.data.regular import are_tidy, read_regular
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import Table
from thinwire.errors import InputError

_BLANK = '"' + "".join(filter(str.isspace, map(chr, range(0x3001))))  # no later character is a space
_BLOCK = 1 << 23  # the bytes that Arrow parses at once, unless a row is longer


def parse_delimited(text: bytes, path: Path, settings: DataSettings, inputs: Sequence[str] = ()) -> Table:
    """`text` is UTF-8, which Arrow reads as it is. `inputs` are a trained model's, if the rows are to be answered."""
    text = _with_tabs_for_spaces(text)
    top = [_composed(line.decode().removesuffix("\n")) for line in islice(io.BytesIO(text), LINES_SEARCHED)]
    given: Sequence[str] | None = settings.columns
    if inputs:
        above, delimiter, given = find_inputs(top, path, settings, inputs)
    else:
        above, delimiter = find_first_row(top, path, len(given)) if given else find_header(top, path, settings)
    where = f"{path}, line {above + 1}"
    first = _tidy_row(dict(enumerate(top, 1)), above + 1, delimiter, path)
    header = [" ".join(name.split()) for name in split_cells(first, delimiter)]
    below = top[above + first.count("\n") + 1 :]
    if not given and has_unnamed_row_names(below, delimiter, len(header)):
        header.insert(0, "")
    width = len(header)
    while header and not header[-1]:
        header.pop()
    names = list(map(_composed, given)) if given else header
    keys = list(map(column_key, names))
    if not given:
        require_no_rows_above(top[:above], delimiter, len(names), path)
        _require_distinct(keys, where)
    skip = above + first.count("\n") + 1 if keys == list(map(column_key, header)) else above

    if inputs:
        settings = settings.model_copy(update={"ignore": tuple(set(keys) - set(map(column_key, inputs)))})
    padded = names + [""] * (width - len(names))
    regular = read_regular(text, skip, padded, delimiter, settings)
    if regular and all(map(_is_blank, regular[0][len(names) :])):
        columns, mark = regular
        lines = skip + 1 + np.arange(len(columns[0]))
    else:
        rows = _rows(_composed(text.decode()).split("\n"), skip, delimiter, path)
        filled = {number: row for number, row in rows.items() if row.lstrip(_BLANK + delimiter)}
        rows = _with_blank_rows(rows, filled, delimiter, len(names)) if inputs else filled
        columns, mark = _split(rows, names, delimiter, path), None
        lines = np.fromiter(rows, np.int64)
    for position, (name, cells) in enumerate(zip(names, columns, strict=False)):
        if not (name or _is_blank(cells) or (position == 0 and _are_row_names(cells))):
            raise InputError(f"{where}, column {position + 1}: the column has no name. Give it one")
    named = {name: cells for name, cells in zip(names, columns, strict=False) if name}
    return Table(str(path), named, lines, "line", delimiter, mark)


def _with_tabs_for_spaces(text: bytes) -> bytes:
    """Read a table as R's `write.table` saves it by default: its header is quoted names with one space between them."""
    if not re.match(rb'"[^"\n]*"( "[^"\n]*")+\n', text):
        return text
    return re.sub(rb'("[^"]*")| ', lambda match: match[1] or b"\t", text)


def _composed(text: str) -> str:
    """An accent may be stored with its letter or after it."""
    return unicodedata.normalize("NFC", text)


def _require_distinct(keys: list[str], where: str) -> None:
    first: dict[str, int] = {}
    for position, key in enumerate(keys):
        if key and first.setdefault(key, position) < position:
            raise InputError(
                f"{where}, column {position + 1}: {key!r} is repeated. Rename one, or set data.columns if the file "
                "has no header"
            )


def _rows(lines: list[str], skip: int, delimiter: str, path: Path) -> dict[int, str]:
    """Each row, by the line on which it starts."""
    rows = dict(enumerate(lines[skip:], skip + 1))
    quoted = [number for number, row in rows.items() if '"' in row]
    tidy = are_tidy(pa.array([rows[number] for number in quoted], pa.large_string()), delimiter)
    for number, is_tidy in zip(quoted, tidy, strict=True):
        if not is_tidy and number in rows:
            rows[number] = _tidy_row(rows, number, delimiter, path)
    return rows


def _with_blank_rows(rows: dict[int, str], filled: dict[int, str], delimiter: str, width: int) -> dict[int, str]:
    """A spreadsheet's blank row inside the table keeps its place, so that answers can be pasted beside the rows."""
    last, blank = max(filled, default=0), delimiter.join(['""'] * width)
    inside = (number for number, row in rows.items() if number <= last and (delimiter in row or width == 1))
    return {number: filled.get(number, blank) for number in sorted({*filled, *inside})}


def _tidy_row(rows: dict[int, str], number: int, delimiter: str, path: Path) -> str:
    """The row without spaces before its quotes. The further lines that it spans are taken out of `rows`."""
    cell = f'(?:"(?:[^"]++|"")*+" *+|(?!")[^{delimiter}]*+)'
    closed = re.compile(f"(?:[{delimiter}] *+{cell})*+")
    left_open = re.compile(f'{closed.pattern}[{delimiter}] *+"(?:[^"]++|"")*+')
    # Each line is checked alone: one that goes on with a quoted cell reads as if the cell opened there.
    parts = [rows[number]]
    line = delimiter + parts[0]
    while left_open.fullmatch(line) and number + len(parts) in rows:
        parts.append(rows.pop(number + len(parts)))
        line = f'{delimiter}"{parts[-1]}'
    if not closed.fullmatch(line):
        raise InputError(
            f"{path}, line {number}: a quoted cell does not end at a delimiter. "
            "Close the quote that opens here, and double any quote inside a cell"
        )
    return delimiter.join(re.findall(f"[{delimiter}] *+({cell})", delimiter + "\n".join(parts)))


def _split(rows: dict[int, str], names: list[str], delimiter: str, path: Path) -> list[pa.ChunkedArray]:
    """The columns, as text."""
    if not rows:
        raise InputError(f"{path} has no rows. Every data file needs at least one")
    misfits = {}

    def set_aside(row: csv.InvalidRow) -> str:
        misfits[row.number - 1] = row.actual_columns
        return "skip"

    keys = list(map(str, range(len(names))))
    block = max(_BLOCK, 4 * max(map(len, rows.values())) + 1)
    table = csv.read_csv(
        io.BytesIO("\n".join([*rows.values(), ""]).encode()),
        csv.ReadOptions(use_threads=False, block_size=block, column_names=keys),  # threads would not number the rows
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=set_aside),
        csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    if not misfits:
        return table.columns
    lines = list(rows)
    for row, length in misfits.items():
        rows[lines[row]] = _fit(rows[lines[row]], length, names, delimiter, f"{path}, line {lines[row]}")
    return _split(rows, names, delimiter, path)


def _fit(row: str, length: int, names: list[str], delimiter: str, where: str) -> str:
    """Drop empty cells beyond the last column, and refuse any other difference from the header."""
    if length < len(names):
        raise InputError(
            f"{where}, column {names[length]!r}: the row ends after {length} of {len(names)} cells. "
            "Complete or remove it, or copy the file again if it is cut off"
        )
    row, *beyond = row.rsplit(delimiter, length - len(names))
    if any("".join(cell.split()) not in ("", '""') for cell in beyond):
        raise InputError(
            f"{where}, column {len(names) + 1}: the row has {length} cells, and the header {len(names)}. "
            f"Name every column, and put quotes around cells that hold {delimiter!r}"
        )
    return row


def _is_blank(cells: pa.ChunkedArray) -> bool:
    return pc.unique(pc.utf8_trim_whitespace(cells)).to_pylist() == [""]


def _are_row_names(cells: pa.ChunkedArray) -> bool:
    """As pandas and R write them, first and under no name."""
    return len(pc.unique(pc.utf8_trim_whitespace(cells))) == len(cells)
