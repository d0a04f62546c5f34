"""Turning a table into samples to predict for. The saved model says what each column holds, so nothing is guessed."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.rows import Schema
from thinwire.data.samples import Categories, Samples
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import GAP_ANYWHERE, GAP_OR_NA, Spellings, list_texts, loose_key
from thinwire.data.tables.cells import CellReader, Kind, trim_texts
from thinwire.data.tables.table import Table, first_true
from thinwire.errors import InputError, unknown

log = logging.getLogger("thinwire")

_GAP = -1  # the code of a missing value among categories
_COLUMNS_LISTED = 20
_ROWS_TO_JUDGE = 5


def prediction_samples(table: Table, schema: Schema, settings: DataSettings) -> tuple[Samples, np.ndarray]:
    """Return the rows that can be answered, and for every row of the table whether it is one of them."""
    table, is_blank = _with_blank_rows(table)
    table = _with_model_columns(table, schema)
    kinds = {name: Kind.TEXT if name in schema.categories else Kind.NUMBERS for name in table.columns}
    reader = CellReader(table, kinds, schema.dictionary, settings)

    def read(name: str) -> np.ndarray | Categories:
        column = reader.read(name)
        if name in schema.categories:
            return _match_categories(column, name, table, schema, settings)
        return column.to_numpy()

    columns = table.map_columns(read)
    is_answered = ~is_blank
    for name, column in columns.items():
        is_gap = column.codes == _GAP if isinstance(column, Categories) else np.isnan(column)
        is_gap &= is_answered
        if not is_gap.any():
            continue
        if settings.missing == "drop":
            is_answered &= ~is_gap
            continue
        _require_fill(is_gap, name, table, schema, settings)
        log.warning("%s: filled %d of %d values in the column %r", table.origin, is_gap.sum(), len(is_gap), name)
        if isinstance(column, Categories):  # the encoder fills gaps among numbers, as it does in training
            codes = np.where(is_gap, len(column.names), column.codes)
            columns[name] = Categories([*column.names, str(schema.fill[name])], codes)

    answered = int(is_answered.sum())
    if left_out := len(is_answered) - answered:
        log.warning("%s: %d of %d rows lack values, and get empty answers", table.origin, left_out, len(is_answered))
    inputs = {name: column[is_answered] for name, column in columns.items()}
    for name, column in inputs.items():
        if not isinstance(column, Categories):
            _require_same_units(name, column[~np.isnan(column)], table, schema)
    return Samples.unlabelled(table.origin, inputs, answered), is_answered


def cells_of(table: Table, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return these columns as the table has them, with a cell for each row that `prediction_samples` counts."""
    table, _ = _with_blank_rows(table)
    kept = {}
    for name in names:
        found = table.find(name)
        if found is None:
            raise InputError(f"{table.origin}: keep names an {unknown('column', name, table.columns)}")
        cells = table.columns[found]
        if cells.type == pa.string():
            cells = trim_texts(cells)
        kept[found] = np.fromiter(cells.to_pylist(), object)  # so a gap does not turn long ids into floats
    return kept


def _with_blank_rows(table: Table) -> tuple[Table, np.ndarray]:
    """Return the table with its blank rows in their places, and for every row whether it is blank.

    Answers can then be pasted beside the rows. Blank lines below the last row of a text table are no part of it.
    """
    if table.blank_lines is None:
        return table, _are_blank(table)
    inner_blank_lines = table.blank_lines[table.blank_lines < table.positions[-1]]
    if not len(inner_blank_lines):
        return table, np.zeros(len(table.positions), bool)
    lines = np.union1d(table.positions, inner_blank_lines)
    is_blank = np.isin(lines, inner_blank_lines)
    rows_or_null = pa.array(np.searchsorted(table.positions, lines), mask=is_blank)
    columns = {name: cells.take(rows_or_null) for name, cells in table.columns.items()}
    return replace(table, columns=columns, positions=lines), is_blank


def _are_blank(table: Table) -> np.ndarray:
    is_blank = np.ones(len(table.positions), bool)
    for cells in table.columns.values():
        values = trim_texts(cells) if cells.type == pa.string() else cells
        is_blank &= np.asarray(pc.is_null(values, nan_is_null=True), bool)
        if not is_blank.any():
            break
    return is_blank


def _with_model_columns(table: Table, schema: Schema) -> Table:
    """Keep only the columns that the model takes, under its names for them."""
    columns = {}
    lacking = []
    for name in schema.columns or ():
        found = table.find(name)
        if found is None:
            lacking.append(repr(name))
        else:
            columns[name] = table.columns[found]
    if lacking:
        noun = "column" if len(lacking) == 1 else "columns"
        listed = ", ".join(lacking[:_COLUMNS_LISTED])
        if len(lacking) > _COLUMNS_LISTED:
            listed += f" and {len(lacking) - _COLUMNS_LISTED:,} more"
        raise InputError(f"{table.origin} lacks the {noun} {listed}, which the model takes")
    return replace(table, columns=columns)


def _match_categories(
    texts: pa.DictionaryArray, name: str, table: Table, schema: Schema, settings: DataSettings
) -> Categories:
    """Spell a column of text as the model knows it. A value that the model has no input for is refused."""
    known = schema.categories[name]
    spellings = Spellings(known)
    by_loose_key = {loose_key(text): text for text in known}
    # Training then took NA for a value, and may have counted it among the other ones.
    na_is_a_value = settings.missing == "refuse" and schema.has_other
    gap = GAP_ANYWHERE if na_is_a_value else GAP_OR_NA

    names: list[str] = []
    codes = []
    for text in texts.dictionary.to_pylist():
        if text not in known and re.fullmatch(gap, text, re.IGNORECASE):
            codes.append(_GAP)
            continue
        category = spellings.find(text) or by_loose_key.get(loose_key(text))
        if category is None and not schema.has_other:
            row = first_true(pc.equal(texts, text)) or 0
            raise InputError(
                f"{table.where(row, name)}: no training row had the category {text!r}. "
                f"The model knows {list_texts(known)}"
            )
        codes.append(len(names))
        names.append(category or text)
    index_of_empty_cells = len(codes)
    codes.append(_GAP)
    indices = texts.indices.fill_null(index_of_empty_cells).to_numpy()
    return Categories(names, np.array(codes)[indices])


def _require_same_units(name: str, values: np.ndarray, table: Table, schema: Schema) -> None:
    """Refuse a column that is ten times as large or as small as in training, by the rule that compares sites' tables.

    Only a standardised model knows how large it was. A few rows may well be small, so those are refused only if large.
    """
    if not (len(values) and schema.mean and schema.scale):
        return
    place = schema.places()[name]
    trained = np.ravel(schema.mean)[place].item()
    if abs(trained) <= 2 * np.ravel(schema.scale)[place].item():
        return
    typical = float(values[np.argsort(np.abs(values))[(len(values) - 1) // 2]])  # over half are at least as large
    is_far_from_zero = len(values) >= _ROWS_TO_JUDGE and abs(typical) > 2 * values.std()
    if abs(typical) >= 10 * abs(trained) or (is_far_from_zero and 10 * abs(typical) <= abs(trained)):
        raise InputError(
            f"{table.origin}, column {name!r}: it seems to be in other units, as it is around {typical:.3g}, and in "
            f"training was around {trained:.3g}. Convert it"
        )


def _require_fill(is_gap: np.ndarray, name: str, table: Table, schema: Schema, settings: DataSettings) -> None:
    if settings.missing != "fill" or name not in schema.fill:
        raise InputError(
            f"{table.where(int(is_gap.argmax()), name)}: the value is missing, and the model has learnt nothing to put "
            'in its place. Fill it in, or set data.missing = "drop" to leave such rows unanswered'
        )
