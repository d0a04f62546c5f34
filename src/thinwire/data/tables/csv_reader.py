"""Reading CSV and other text tables, as people and spreadsheets save them.

`header` finds where the rows start, and `csv_rows` cuts them into blocks. Arrow then parses each block in a thread. A
block with blank rows or rows of the wrong length is repaired, and parsed again.

Columns that start as plain numbers are converted while they are parsed, which is many times quicker. That changes no
value: if one of them later holds anything else, all columns are left as text for the `CellReader`.
"""

import codecs
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from thinwire.data.rows import Schema
from thinwire.data.samples import column_key, no_rows
from thinwire.data.settings import DataSettings
from thinwire.data.tables.csv_rows import (
    Block,
    NumberedRows,
    compose_accents,
    cut_into_blocks,
    drop_blank_rows,
    trim_row,
)
from thinwire.data.tables.header import Layout, find_layout
from thinwire.data.tables.numbers import are_finite, evident_decimal_mark, plain_numbers
from thinwire.data.tables.table import Table, first_match, label_names
from thinwire.data.tables.threads import in_threads
from thinwire.errors import InputError

_USUAL_GAPS = ("", "NA", "NaN", "nan", "?")
_NO_DECIMAL_MARK = "\x01"  # no number has it, so only whole numbers are converted while the mark is unknown
_FIRST_ACCENT_BYTE = 0xCC  # that of U+0300 in UTF-8. Composing accents changes no earlier character


@dataclass(frozen=True)
class _Conversion:
    """The columns that Arrow converts to numbers while it parses. By default all stay text."""

    columns: Sequence[int] = ()
    decimal_mark: str | None = None
    gaps: Sequence[str] = ()  # the texts that become null in those columns


@dataclass(frozen=True)
class _ParsedBlock:
    cells: pa.Table | None  # None if all its rows are blank
    lines: np.ndarray  # the line of each row in `cells`
    blank_lines: Sequence[int] = ()


def parse_csv(text: bytes, path: Path, settings: DataSettings, schema: Schema | None = None) -> Table:
    """Parse a text table from UTF-8. `schema` is a trained model's, if the rows are to be predicted for."""
    text = _with_tabs_for_spaces(text)
    layout = find_layout(text, path, settings, schema)
    blocks = cut_into_blocks(text, layout.lines_to_skip, layout.delimiter, path)
    if not blocks:
        raise no_rows(path)

    conversion = _choose_conversion(blocks[0], layout, settings, schema)
    try:
        parsed = in_threads(lambda block: _parse_block(block, layout, conversion), blocks)
    except pa.ArrowInvalid:  # a column does not go on as it started
        conversion = _Conversion()
        parsed = in_threads(lambda block: _parse_block(block, layout, conversion), blocks)

    parts = [block.cells for block in parsed if block.cells is not None]
    if not parts:
        raise no_rows(path)
    return Table(
        origin=str(path),
        columns=_name_columns(pa.concat_tables(parts).columns, layout),
        positions=np.concatenate([block.lines for block in parsed]),
        unit="line",
        delimiter=layout.delimiter,
        decimal_mark=conversion.decimal_mark,
        blank_lines=np.array([line for block in parsed for line in block.blank_lines], np.int64),
    )


def _with_tabs_for_spaces(text: bytes) -> bytes:
    """Put tabs between the cells of a table as R's `write.table` saves it by default. Other tables stay as they are.

    Such a table is known by its header: quoted names, with one space between them.
    """
    if not re.match(rb'"[^"\n]*"( "[^"\n]*")+\n', text):
        return text
    quoted_cell_or_space = rb'("[^"]*")| '
    return re.sub(quoted_cell_or_space, lambda match: match[1] or b"\t", text)


def _choose_conversion(first: Block, layout: Layout, settings: DataSettings, schema: Schema | None) -> _Conversion:
    """Choose the inputs that hold only plain numbers and gaps in the first block."""
    sample = _parse_block(first, layout, _Conversion()).cells
    if sample is None:
        return _Conversion()
    inputs = {position: sample.column(position) for position in _convertible_columns(layout.names, settings, schema)}
    mark = settings.decimal or evident_decimal_mark(inputs.values())
    gaps = () if settings.missing == "refuse" else _USUAL_GAPS

    def holds_numbers(cells: pa.ChunkedArray) -> bool:
        is_gap = pc.is_in(cells, pa.array(gaps, pa.string()))
        values = pc.utf8_trim_whitespace(cells.filter(pc.invert(is_gap)))
        return len(values) > 0 and plain_numbers(values, mark or ".") is not None

    columns = [position for position, cells in inputs.items() if holds_numbers(cells)]
    return _Conversion(columns, mark, gaps)


def _convertible_columns(names: list[str], settings: DataSettings, schema: Schema | None) -> list[int]:
    """Return the positions of the inputs whose spelling no later step needs, as it does for labels and codes."""
    keys = [column_key(name) for name in names]
    if schema is None:
        spelling_matters = ["", *label_names(settings), settings.site or "", *settings.named_columns]
        convertible = set(keys) - set(map(column_key, spelling_matters))
    else:
        spelling_matters = [*schema.categories, *schema.dictionary, *settings.text_columns]
        convertible = set(map(column_key, schema.columns or ())) - set(map(column_key, spelling_matters))
    return [position for position, key in enumerate(keys) if key in convertible]


def _parse_block(block: Block, layout: Layout, conversion: _Conversion) -> _ParsedBlock:
    """Parse a block, with repairs if it needs any. This raises `ArrowInvalid` if a cell cannot be converted."""
    width = len(layout.names)
    if block.requoted_rows is None:
        with suppress(pa.ArrowInvalid):
            cells = _split_cells(block.text, layout.cells_per_row, layout.delimiter, conversion)
            extra_columns = cells.columns[width:]
            if _has_full_column(cells) and all(map(_is_blank, extra_columns)):
                return _ParsedBlock(cells.select(range(width)), block.first_line + np.arange(len(cells)))

    rows, blank_lines = drop_blank_rows(block.rows(), layout.delimiter, width)
    lines = np.fromiter(rows, np.int64)
    return _ParsedBlock(_split_uneven_rows(rows, layout, conversion) if rows else None, lines, blank_lines)


def _split_uneven_rows(rows: NumberedRows, layout: Layout, conversion: _Conversion) -> pa.Table:
    """Split rows that may have the wrong length. Arrow reports those, and they are trimmed or refused."""
    lines = list(rows)
    wrong_lengths = {}

    def set_aside(row: csv.InvalidRow) -> str:
        wrong_lengths[lines[row.number - 1]] = row.actual_columns
        return "skip"

    def split() -> pa.Table:
        text = "\n".join(rows.values()) + "\n"
        return _split_cells(text.encode(), len(layout.names), layout.delimiter, conversion, set_aside)

    cells = split()
    if not wrong_lengths:
        return cells
    for line, length in wrong_lengths.items():
        rows[line] = trim_row(rows[line], length, layout.names, layout.delimiter, f"{layout.path}, line {line}")
    return split()


def _split_cells(
    text: bytes | memoryview,
    width: int,
    delimiter: str,
    conversion: _Conversion,
    on_wrong_length: Callable[[csv.InvalidRow], str] | None = None,
) -> pa.Table:
    """Have Arrow split whole rows into `width` columns. Every cell of every text table passes through here.

    Only rows that are being repaired come with `on_wrong_length`. In others, a wrong length raises `ArrowInvalid`.
    """
    if np.frombuffer(text, np.uint8).max() >= _FIRST_ACCENT_BYTE:
        text = compose_accents(str(text, "utf-8")).encode()
    if text[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8:
        text = codecs.BOM_UTF8 + text  # Arrow drops one such mark, and this one belongs to a cell

    keys = [str(position) for position in range(width)]
    types = dict.fromkeys(keys, pa.string())
    for position in conversion.columns:
        types[keys[position]] = pa.float64()
    is_repaired = on_wrong_length is not None
    cells = csv.read_csv(
        pa.py_buffer(text),
        # With threads of its own, Arrow would not number the rows that it reports.
        csv.ReadOptions(use_threads=False, block_size=len(text), column_names=keys),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=is_repaired,  # looking for those takes time, and other blocks have none
            ignore_empty_lines=False,
            invalid_row_handler=on_wrong_length,
        ),
        csv.ConvertOptions(
            column_types=types,
            null_values=conversion.gaps,
            decimal_point=conversion.decimal_mark or _NO_DECIMAL_MARK,
            check_utf8=False,
        ),
    )
    numbers = [chunk for position in conversion.columns for chunk in cells.column(position).chunks]
    if not are_finite(pa.chunked_array(numbers, pa.float64())):
        raise pa.ArrowInvalid("Arrow reads inf and nan as numbers, which they are not here")
    return cells


def _has_full_column(cells: pa.Table) -> bool:
    """Whether some column has a value in every row, which rules out blank rows."""
    texts = []
    for column in cells.columns:
        if column.type == pa.string():
            texts.append(column)
        elif not column.null_count:
            return True
    only_spaces_and_quotes = r'^[\pZ\pC"]*$'
    return any(first_match(pc.unique(column), only_spaces_and_quotes) is None for column in texts)


def _is_blank(cells: pa.ChunkedArray) -> bool:
    return pc.unique(pc.utf8_trim_whitespace(cells)).to_pylist() == [""]


def _name_columns(columns: list[pa.ChunkedArray], layout: Layout) -> dict[str, pa.ChunkedArray]:
    """Give each column its name. One without a name is left out if it is blank or holds row names, and else refused."""
    named = {}
    for position, (name, cells) in enumerate(zip(layout.names, columns, strict=True)):
        if name:
            named[name] = cells
            continue
        # pandas and R save row names first, and under no name.
        holds_row_names = position == 0 and len(pc.unique(pc.utf8_trim_whitespace(cells))) == len(cells)
        if not (holds_row_names or _is_blank(cells)):
            raise InputError(
                f"{layout.path}, line {layout.first_line}, column {position + 1}: the column has no name. Give it one"
            )
    return named
