"""Where a text table starts, and what separates its cells."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import USUAL_LABELS, missing_label
from thinwire.errors import InputError

DELIMITERS = "\t;,|"
LINES_SEARCHED = 100


def split_cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without stray spaces."""
    # The csv module refuses long cells, and no name is that long.
    line = re.sub(rf'([^"{delimiter}]{{1000}})[^"{delimiter}]+', r"\1", line) if len(line) > 1000 else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def find_header(top: list[str], path: Path, settings: DataSettings) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter. The header is the first line to name the label."""
    wanted = {column_key(settings.label)} if settings.label else set(USUAL_LABELS)
    top = _join_wrapped(top)
    widest: list[str] = []
    for number, line in enumerate(top):
        for delimiter in DELIMITERS:
            names = _filled_cells(line, delimiter)
            labels = wanted & set(map(column_key, names))
            if len(names) > 1 and labels and not _is_row(top, number, delimiter, labels, settings):
                return number, delimiter
            if len(names) > len(widest) and not _has_values(names):
                widest = names
    if len(widest) < 2:
        raise InputError(
            f"{path} has no header. Add a line that names the columns, or name them in data.columns. If it has one, "
            "set data.label. Commas, semicolons, tabs or | separate cells; a line of a LIBSVM file reads "
            "LABEL INDEX:VALUE ..."
        )
    raise InputError(f"{missing_label(str(path), widest, settings)}. If the file has no header, set data.columns")


def find_inputs(
    top: list[str], path: Path, settings: DataSettings, inputs: Sequence[str]
) -> tuple[int, str, Sequence[str] | None]:
    """For a file that need have no label: the lines above it, its delimiter, and its columns if it has no header.

    The header is the first line to name the most `inputs`.
    """
    wanted = set(map(column_key, inputs))
    named = {
        (number, delimiter): len(wanted & set(map(column_key, split_cells(line, delimiter))))
        for number, line in enumerate(_join_wrapped(top))
        for delimiter in DELIMITERS
    }
    most = max(named.values(), default=0)
    if settings.columns and most <= len(wanted) // 2:
        with suppress(InputError):
            return *find_first_row(top, path, len(settings.columns)), settings.columns
        unlabelled = [name for name in settings.columns if column_key(name) != column_key(settings.label or "")]
        return *find_first_row(top, path, len(unlabelled)), unlabelled
    if not most:
        raise InputError(
            f"{path} names none of the model's columns, such as {inputs[0]!r}. Add a header, or set data.columns"
        )
    return *max(named, key=named.__getitem__), None


def find_first_row(top: list[str], path: Path, width: int) -> tuple[int, str]:
    """The number of lines above a table that has no header, and its delimiter."""
    lines = {number: line for number, line in enumerate(top) if line.strip() and not line.startswith("#")}
    for line in lines.values():
        for delimiter in DELIMITERS:
            cells = split_cells(line, delimiter)
            if len(cells) >= width and not any(cells[width:]):
                # A title has one cell. Any other line is a row, even if its length is wrong.
                rows = (number for number, row in lines.items() if _could_be_row(row, delimiter))
                return next(rows, 0), delimiter
    number, line = next(iter(lines.items()), (0, ""))
    found = max(len(split_cells(line, delimiter)) for delimiter in DELIMITERS)
    raise InputError(
        f"{path}, line {number + 1}: data.columns names {width} columns, but commas, semicolons, tabs or | divide "
        f"this line into {found}. Name every column, the label too"
    )


def has_unnamed_row_names(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the rows under a header of `width` cells begin with row names, as R's `write.table` saves them.

    Every row is then one cell longer than the header. So it is if the last column lacks its name, and reading that
    as row names would move every column. So they must be quoted, as R does by default, unless tabs separate the cells.
    """
    filled = [line for line in _join_wrapped(lines) if line.strip() and not line.count('"') % 2]
    rows = [split_cells(line, delimiter) for line in filled]
    if not rows or any(len(row) != width + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    are_distinct = len({row[0] for row in rows}) == len(rows)
    return are_distinct and (delimiter == "\t" or all(line.startswith('"') for line in filled))


def require_no_rows_above(lines: list[str], delimiter: str, width: int, path: Path) -> None:
    """A title is skipped, but nothing that could be a row of the table."""
    for number, line in enumerate(lines, 1):
        cells = _filled_cells(line, delimiter)
        if len(cells) == width and any(map(_is_numeric, cells)) and not line.startswith("#"):
            raise InputError(
                f"{path}, line {number}: this looks like a row, but the header is line {len(lines) + 1}. "
                "Move the header to the top, or remove this line"
            )


def _join_wrapped(lines: list[str]) -> list[str]:
    """Each line with those that continue its quoted cell, as a wrapped name does. These are left empty."""
    joined, first = list(lines), 0
    for number in range(1, len(lines)):
        if joined[first].count('"') % 2 and re.search(f'(^|[{DELIMITERS}]) *"[^"]*$', joined[first]):
            joined[first], joined[number] = f"{joined[first]}\n{lines[number]}", ""
        else:
            first = number
    return joined


def _is_row(top: list[str], number: int, delimiter: str, labels: set[str], settings: DataSettings) -> bool:
    """Whether the line holds the label's name as a mere value, as it may hold a number, or Y for yes."""
    cells = _filled_cells(top[number], delimiter)
    if all(map(_is_numeric, labels)):
        return _has_values(cells)
    if labels != {"y"}:
        return False
    under_another = any(len(_filled_cells(line, delimiter)) >= len(cells) for line in top[:number] if line[:1] != "#")
    if any(map(_is_numeric, cells)):
        return under_another or (_has_values(cells) and not (settings.label or _heads_numbers(top[number:], delimiter)))
    numbers_follow = any(_is_numeric(cell) for line in top[number + 1 :] for cell in _filled_cells(line, delimiter))
    return under_another and not numbers_follow


def _heads_numbers(lines: list[str], delimiter: str) -> bool:
    """Whether only numbers stand under the first line's y, which is then no value of its column."""
    header, *rows = (split_cells(line, delimiter) for line in lines)
    position = list(map(column_key, header)).index("y")
    below = [cell for row in rows for cell in row[position : position + 1] if cell]
    return bool(below) and all(map(_is_numeric, below))


def _has_values(cells: list[str]) -> bool:
    """Whether there are numbers, other than the names of columns: several years, or 0, 1, 2, ... from pandas."""
    numbers = list(filter(_is_numeric, cells))
    years = len(set(numbers)) == len(numbers) and all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers)
    return len(numbers) == 1 or not (years or numbers == list(map(str, range(len(numbers)))))


def _could_be_row(line: str, delimiter: str) -> bool:
    cells = _filled_cells(line, delimiter)
    return len(cells) > 1 or any(map(_is_numeric, cells))


def _filled_cells(line: str, delimiter: str) -> list[str]:
    return list(filter(None, split_cells(line, delimiter)))


def _is_numeric(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell))
