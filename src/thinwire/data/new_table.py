"""A table of rows to predict for. The saved model says what each column holds, so nothing is guessed."""

import logging
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.described import apply_entry
from thinwire.data.dictionary import Entry
from thinwire.data.encoding import encode_inputs
from thinwire.data.numbers import decimal_mark, first_true
from thinwire.data.rows import Schema
from thinwire.data.samples import Categories, Samples
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MARKS_OF_MISSING, Spellings, loose_key
from thinwire.data.table import Table, as_stored, numbers_only, tidy_texts
from thinwire.errors import InputError

log = logging.getLogger("thinwire")

_GAP = -1  # the code of a missing value


def encode_table(table: Table, schema: Schema, settings: DataSettings) -> tuple[np.ndarray, np.ndarray]:
    """The inputs of the rows that can be answered, and for every row whether it is one of them."""
    answered = ~_are_blank(table)
    table = _own_columns(table, schema)
    spelled = {name: cells for name, cells in table.columns.items() if name not in schema.categories}
    spelled = {name: cells for name, cells in spelled.items() if cells.type == pa.string()}
    mark = settings.decimal or table.mark or decimal_mark(spelled, table.delimiter, table.where)

    def read(name: str) -> np.ndarray | Categories:
        cells = apply_entry(table.columns[name], schema.dictionary.get(name, Entry()), mark, name, table.where)
        if name in schema.categories:
            return _categories(table, name, cells, schema, settings)
        return numbers_only(table, name, cells, mark).to_numpy()

    columns = table.by_column(read)
    for name, column in columns.items():
        is_gap = column.codes == _GAP if isinstance(column, Categories) else np.isnan(column)
        gaps = is_gap & answered
        if gaps.any() and settings.missing == "drop":
            answered &= ~gaps
        elif gaps.any():
            columns[name] = _filled(column, gaps, _fill(table, name, gaps, schema, settings))
    if left_out := int((~answered).sum()):
        log.warning("%s: %d of %d rows lack values, and get empty answers", table.origin, left_out, len(answered))
    kept = {name: _rows_of(column, answered) for name, column in columns.items()}
    return encode_inputs(Samples(table.origin, kept, answered[answered]), schema), answered


def _filled(column: np.ndarray | Categories, gaps: np.ndarray, fill: float | str) -> np.ndarray | Categories:
    if isinstance(column, Categories):
        return Categories([*column.names, str(fill)], np.where(gaps, len(column.names), column.codes))
    return np.where(gaps, fill, column)


def _rows_of(column: np.ndarray | Categories, rows: np.ndarray) -> np.ndarray | Categories:
    return Categories(column.names, column.codes[rows]) if isinstance(column, Categories) else column[rows]


def _are_blank(table: Table) -> np.ndarray:
    blank = np.ones(len(table.positions), bool)
    for cells in table.columns.values():
        is_empty = pc.is_null(tidy_texts(cells, "") if cells.type == pa.string() else cells, nan_is_null=True)
        if not (blank := blank & np.asarray(is_empty, bool)).any():
            break
    return blank


def _own_columns(table: Table, schema: Schema) -> Table:
    """Under the model's names."""
    found = {name: table.find(name) for name in schema.columns or ()}
    if lacking := [repr(name) for name, column in found.items() if column is None]:
        listed = ", ".join(lacking[:20]) + f" and {len(lacking) - 20:,} more" * (len(lacking) > 20)
        raise InputError(f"{table.origin} lacks the column{'s' * (len(lacking) > 1)} {listed}, which the model takes")
    table = replace(table, columns={name: table.columns[column] for name, column in found.items() if column})
    return replace(table, columns=table.by_column(lambda name: as_stored(table, name, name in schema.categories)))


def _categories(table: Table, name: str, cells: pa.ChunkedArray, schema: Schema, settings: DataSettings) -> Categories:
    """A column of text, spelt as the model knows it. A value that the model has no input for is refused."""
    known = schema.categories[name]
    texts = tidy_texts(cells, "")
    spellings = Spellings(known)
    by_loose_key = {loose_key(text): text for text in known}
    marks = MARKS_OF_MISSING
    if settings.missing != "refuse" or not schema.has_other:  # else NA is a value, as it was in training
        marks += "|(?-i:NA)"
    names: list[str] = []
    codes = []
    for text in texts.dictionary.to_pylist():
        if text not in known and re.fullmatch(marks, text, re.IGNORECASE):
            codes.append(_GAP)
            continue
        category = spellings.find(text) or by_loose_key.get(loose_key(text))
        if category is None and not schema.has_other:
            seen = ", ".join(map(repr, known[:20])) + (", …" if len(known) > 20 else "")
            where = table.where(first_true(pc.equal(texts, text)) or 0, name)
            raise InputError(f"{where}: no training row had the category {text!r}. The model knows {seen}")
        codes.append(len(names))
        names.append(category or text)
    # An empty cell has no index, and takes the last code.
    return Categories(names, np.array([*codes, _GAP])[texts.indices.fill_null(-1).to_numpy()])


def _fill(table: Table, name: str, gaps: np.ndarray, schema: Schema, settings: DataSettings) -> float | str:
    if settings.missing != "fill" or name not in schema.fill:
        raise InputError(
            f"{table.where(int(gaps.argmax()), name)}: the value is missing, and the model has learnt nothing to put "
            'in its place. Fill it in, or set data.missing = "drop" to leave such rows unanswered'
        )
    log.warning("%s: filled %d of %d values in the column %r", table.origin, gaps.sum(), len(gaps), name)
    return schema.fill[name]
