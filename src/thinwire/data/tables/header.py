"""Finding the layout of a text table: where it starts, what separates its cells, and what its columns are called.

The header is the first line that names the columns which are sought: the label in training, and the model's inputs in
`predict`. Lines above it are titles. A file without a header has its names in `data.columns`.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from thinwire.data.rows import Schema
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.tables.csv_rows import compose_accents, decode_line, requote_row
from thinwire.data.tables.table import label_names, missing_label
from thinwire.errors import InputError

_DELIMITERS = "\t;,|"
_LINES_SEARCHED = 100


@dataclass(frozen=True)
class Layout:
    """How the rows of a text table are to be read."""

    path: Path
    delimiter: str
    names: list[str]  # of the columns; empty for a column that has none
    cells_per_row: int  # more than the names, if the first line ends in empty cells
    first_line: int  # that of the header, or of the first row if there is none
    lines_to_skip: int  # the titles and the header


@dataclass(frozen=True)
class _Start:
    """The line on which a table starts."""

    lines_above: int
    delimiter: str
    stated_names: Sequence[str] | None = None  # from `data.columns`, if that line need not be a header


@dataclass(frozen=True)
class _Candidate:
    """A line that may be the header, split at one of the delimiters."""

    index: int
    delimiter: str
    cells: list[str]  # those that are not empty
    matches: set[str]  # the keys of the sought columns that it names


def find_layout(text: bytes, path: Path, settings: DataSettings, schema: Schema | None) -> Layout:
    """Work out a table's layout from its first lines. `schema` is a trained model's, if the rows are for `predict`."""
    lines = [decode_line(line) for line in islice(io.BytesIO(text), _LINES_SEARCHED)]
    if schema is None:
        start = _start_for_training(lines, path, settings)
    else:
        start = _start_for_prediction(lines, path, settings, schema)
    delimiter = start.delimiter
    above = start.lines_above
    where = f"{path}, line {above + 1}"

    first_row = requote_row(lines[above], lines[above + 1 :], delimiter, where)
    end_of_first_row = above + first_row.count("\n") + 1
    header = [" ".join(name.split()) for name in _split_line(first_row, delimiter)]
    if not start.stated_names and _have_unnamed_row_names(lines[end_of_first_row:], delimiter, len(header)):
        header.insert(0, "")
    cells_per_row = len(header)
    while header and not header[-1]:
        header.pop()

    if start.stated_names:
        names = [compose_accents(name) for name in start.stated_names]
    else:
        names = header
        _require_no_rows_above(lines[:above], delimiter, len(names), path)
        _require_distinct(names, where)
    has_header = list(map(column_key, names)) == list(map(column_key, header))
    lines_to_skip = end_of_first_row if has_header else above
    return Layout(path, delimiter, names, max(cells_per_row, len(names)), above + 1, lines_to_skip)


def _start_for_training(lines: list[str], path: Path, settings: DataSettings) -> _Start:
    if settings.columns:
        return _start_without_header(lines, path, settings.columns)
    lines = _join_wrapped_lines(lines)

    def can_be_header(candidate: _Candidate) -> bool:
        return len(candidate.cells) > 1 and not _holds_label_as_value(candidate, lines, settings)

    header = _find_header(lines, label_names(settings), enough=1, can_be_header=can_be_header)
    if header is None:
        raise _no_header_with_label(lines, path, settings)
    return _Start(header.index, header.delimiter)


def _start_for_prediction(lines: list[str], path: Path, settings: DataSettings, schema: Schema) -> _Start:
    """Find the start of rows to predict for. They may lack the label, and have a header where training had none."""
    inputs = schema.columns or ()
    header = _find_header(_join_wrapped_lines(lines), inputs, enough=len(inputs))
    names_most_inputs = header is not None and len(header.matches) > len(inputs) // 2
    if settings.columns and not names_most_inputs:
        if _delimiter_for_width(lines, len(settings.columns)):
            return _start_without_header(lines, path, settings.columns)
        unlabelled = [name for name in settings.columns if column_key(name) != column_key(schema.label or "")]
        return _start_without_header(lines, path, unlabelled)
    if header is None:
        raise InputError(
            f"{path} names none of the model's columns, such as {inputs[0]!r}. Add a header, or set data.columns"
        )
    return _Start(header.index, header.delimiter)


def _find_header(
    lines: list[str], sought: Iterable[str], enough: int, can_be_header: Callable[[_Candidate], bool] = lambda _: True
) -> _Candidate | None:
    """Return the first line that names `enough` of the sought columns, or else the first that names the most."""
    best = None
    most = 0
    for candidate in _candidates(lines, sought):
        if len(candidate.matches) > most and can_be_header(candidate):
            best = candidate
            most = len(candidate.matches)
        if most >= enough:
            break
    return best


def _candidates(lines: list[str], sought: Iterable[str]) -> Iterator[_Candidate]:
    keys = set(map(column_key, sought))
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _filled_cells(line, delimiter)
            yield _Candidate(index, delimiter, cells, keys.intersection(map(column_key, cells)))


def _no_header_with_label(lines: list[str], path: Path, settings: DataSettings) -> InputError:
    """Make the error for a file in which no line names the label. It lists the columns, if a line seems to name any."""
    possible_headers = [line.cells for line in _candidates(lines, ()) if not _has_values(line.cells)]
    widest = max(possible_headers, key=len, default=[])
    if len(widest) < 2:
        return InputError(
            f"{path} has no header. Add a line that names the columns, or name them in data.columns. If it has one, "
            "set data.label. Commas, semicolons, tabs or | separate cells; a line of a LIBSVM file reads "
            "LABEL INDEX:VALUE ..."
        )
    return InputError(f"{missing_label(str(path), widest, settings)}. If the file has no header, set data.columns")


# Tables without a header


def _start_without_header(lines: list[str], path: Path, names: Sequence[str]) -> _Start:
    """Find the first row of a table whose columns are `names`."""
    content = _without_comments(lines)
    delimiter = _delimiter_for_width(lines, len(names))
    if delimiter is None:
        index = min(content, default=0)
        width = max(len(_split_line(content.get(index, ""), tried)) for tried in _DELIMITERS)
        raise InputError(
            f"{path}, line {index + 1}: data.columns names {len(names)} columns, but commas, semicolons, tabs or | "
            f"divide this line into {width}. Name every column, the label too"
        )
    for index, line in content.items():
        # A title has one cell of text. Any other line is a row, even if its length is wrong.
        cells = _filled_cells(line, delimiter)
        if len(cells) > 1 or _has_numbers(cells):
            return _Start(index, delimiter, names)
    return _Start(0, delimiter, names)


def _delimiter_for_width(lines: list[str], width: int) -> str | None:
    """Return the first delimiter that splits some line into `width` cells, apart from empty ones at its end."""
    for line in _without_comments(lines).values():
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            if len(cells) >= width and not any(cells[width:]):
                return delimiter
    return None


def _without_comments(lines: list[str]) -> dict[int, str]:
    """Return the lines that are neither empty nor comments, by their index."""
    return {index: line for index, line in enumerate(lines) if line.strip() and not line.startswith("#")}


# Telling a header from a row


def _holds_label_as_value(candidate: _Candidate, lines: list[str], settings: DataSettings) -> bool:
    """Whether a line that names the label is a row after all. A row may well hold a number, or Y for yes."""
    cells = candidate.cells
    delimiter = candidate.delimiter
    if all(map(_is_number, candidate.matches)):
        return _has_values(cells)
    if candidate.matches != {"y"}:
        return False

    lines_above = [line for line in lines[: candidate.index] if not line.startswith("#")]
    is_under_a_header = any(len(_filled_cells(line, delimiter)) >= len(cells) for line in lines_above)
    if not _has_numbers(cells):
        numbers_follow = any(_has_numbers(_filled_cells(line, delimiter)) for line in lines[candidate.index + 1 :])
        return is_under_a_header and not numbers_follow
    if is_under_a_header:
        return True
    if settings.label or not _has_values(cells):
        return False
    return not _y_heads_numbers(lines[candidate.index :], delimiter)


def _y_heads_numbers(lines: list[str], delimiter: str) -> bool:
    """Whether only numbers stand under the y of the first line. Then that y is no value of its column."""
    header, *rows = (_split_line(line, delimiter) for line in lines)
    position = list(map(column_key, header)).index("y")
    below = [row[position] for row in rows if position < len(row) and row[position]]
    return bool(below) and all(map(_is_number, below))


def _has_values(cells: list[str]) -> bool:
    """Whether some cells are numbers that cannot be names. Names may be several years, or 0, 1, 2, ... from pandas."""
    numbers = [cell for cell in cells if _is_number(cell)]
    if len(numbers) < 2:
        return bool(numbers)
    are_distinct = len(set(numbers)) == len(numbers)
    are_years = are_distinct and all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers)
    count_from_zero = numbers == [str(position) for position in range(len(numbers))]
    return not (are_years or count_from_zero)


def _have_unnamed_row_names(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the rows under a header of `width` cells begin with row names, as R's `write.table` saves them.

    Every row is then one cell longer than the header. So it is if the last column lacks its name, and reading that
    as row names would move every column. So they must be quoted, as R does by default, unless tabs separate the cells.
    """
    whole_lines = [line for line in _join_wrapped_lines(lines) if line.strip() and line.count('"') % 2 == 0]
    rows = [_split_line(line, delimiter) for line in whole_lines]
    are_one_longer = all(len(row) == width + 1 for row in rows) and any(row[-1] for row in rows)
    if not are_one_longer:
        return False
    are_distinct = len({row[0] for row in rows}) == len(rows)
    are_quoted = all(line.startswith('"') for line in whole_lines)
    return are_distinct and (are_quoted or delimiter == "\t")


def _require_no_rows_above(lines: list[str], delimiter: str, width: int, path: Path) -> None:
    """Refuse a line above the header that could be a row of the table. Only titles may be skipped."""
    for index, line in _without_comments(lines).items():
        cells = _filled_cells(line, delimiter)
        if len(cells) == width and _has_numbers(cells):
            raise InputError(
                f"{path}, line {index + 1}: this looks like a row, but the header is line {len(lines) + 1}. "
                "Move the header to the top, or remove this line"
            )


def _require_distinct(names: list[str], where: str) -> None:
    seen = set()
    for position, key in enumerate(map(column_key, names)):
        if key and key in seen:
            raise InputError(
                f"{where}, column {position + 1}: {key!r} is repeated. Rename one, or set data.columns if the file "
                "has no header"
            )
        seen.add(key)


# Looking at single lines, whose delimiter is not known yet


def _join_wrapped_lines(lines: list[str]) -> list[str]:
    """Join to each line those that continue its quoted cell, as a wrapped name does. These are left empty."""
    ends_in_open_cell = re.compile(f'(^|[{_DELIMITERS}]) *"[^"]*$')
    joined = list(lines)
    start = 0
    for index in range(1, len(lines)):
        if joined[start].count('"') % 2 and ends_in_open_cell.search(joined[start]):
            joined[start] += "\n" + lines[index]
            joined[index] = ""
        else:
            start = index
    return joined


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split one line into cells, without stray spaces. A line that cannot be split has none."""
    if len(line) > 1000:  # the csv module refuses long cells, so they are shortened. No name is that long
        line = re.sub(rf'([^"{delimiter}]{{1000}})[^"{delimiter}]+', r"\1", line)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _filled_cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in _split_line(line, delimiter) if cell]


def _has_numbers(cells: list[str]) -> bool:
    return any(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", cell))
