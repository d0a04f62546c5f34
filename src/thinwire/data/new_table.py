"""A table of rows to predict for. The saved model says what each column holds, so nothing is guessed."""

import logging
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.features import encode_inputs
from thinwire.data.numbers import NO_NUMBER, decimal_mark, first_true, parse_numbers, plain_numbers
from thinwire.data.rows import Schema
from thinwire.data.samples import MISSING, Categories, Samples, spelling_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import MARKS_OF_MISSING, Table, as_stored, tidy_texts
from thinwire.errors import InputError

log = logging.getLogger("thinwire")

_MARKS = f"{MARKS_OF_MISSING}|(?-i:NA)"


def encode_table(table: Table, schema: Schema, settings: DataSettings) -> tuple[np.ndarray, np.ndarray]:
    """The inputs of the rows that can be answered, and for every row whether it is one of them."""
    answered, table = ~_are_blank(table), _own_columns(table, schema)
    spelled = {name: cells for name, cells in table.columns.items() if name not in schema.categories}
    spelled = {name: cells for name, cells in spelled.items() if cells.type == pa.string()}
    mark = settings.decimal or table.mark or decimal_mark(spelled, table.delimiter, table.where)
    values = table.by_column(
        lambda name: (
            _codes(table, name, known) if (known := schema.categories.get(name)) else _numbers(table, name, mark)
        )
    )
    for name, column in values.items():
        if (gaps := np.isnan(column) & answered).any():
            if settings.missing == "drop":
                answered &= ~gaps
            else:
                values[name] = np.where(gaps, _fill(table, name, gaps, schema, settings), column)
    if left_out := int((~answered).sum()):
        log.warning("%s: %d of %d rows lack values, and get empty answers", table.origin, left_out, len(answered))
    kept: dict[str, np.ndarray | Categories] = {name: column[answered] for name, column in values.items()}
    for name, known in schema.categories.items():
        kept[name] = Categories(list(known), values[name][answered].astype(np.int64))
    return encode_inputs(Samples(table.origin, kept, answered[answered]), schema), answered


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


def _numbers(table: Table, name: str, mark: str) -> np.ndarray:
    """NaN for a missing value."""
    cells = table.columns[name]
    if (numbers := plain_numbers(cells, mark) if cells.type == pa.string() else cells) is None:
        texts = tidy_texts(cells, f"{_MARKS}|{NO_NUMBER}").dictionary_decode()
        if (numbers := parse_numbers(pa.chunked_array([texts]), mark, name, table.where)) is None:
            row = first_true(pc.is_valid(texts)) or 0
            raise InputError(f"{table.where(row, name)}: the model takes a number here, not {texts[row].as_py()!r}")
    return numbers.to_numpy()


def _codes(table: Table, name: str, known: tuple[str, ...]) -> np.ndarray:
    """Each row's place in `known`, or NaN for a missing value."""
    texts = tidy_texts(table.columns[name], "")
    exact = {text: place for place, text in enumerate(known)}
    places = {spelling_key(text): place for text, place in exact.items()}

    def place_of(text: str) -> float:
        if text in exact or re.fullmatch(_MARKS, text, re.IGNORECASE):
            return exact.get(text, np.nan)
        if spelling_key(text) not in places:
            seen = ", ".join(map(repr, known[:20])) + ", …" * (len(known) > 20)
            where = table.where(first_true(pc.equal(texts, text)) or 0, name)
            raise InputError(f"{where}: no training row had the category {text!r}. The model knows {seen}")
        return places[spelling_key(text)]

    codes = np.array([*map(place_of, texts.dictionary.to_pylist()), np.nan])
    return codes[texts.indices.fill_null(-1).to_numpy()]


def _fill(table: Table, name: str, gaps: np.ndarray, schema: Schema, settings: DataSettings) -> float:
    if settings.missing != "fill" or name not in schema.fill:
        raise InputError(
            f"{table.where(int(gaps.argmax()), name)}: the value is missing, and the model has learnt nothing to put "
            'in its place. Fill it in, or set data.missing = "drop" to leave such rows unanswered'
        )
    log.warning("%s: filled %d of %d values in the column %r", table.origin, gaps.sum(), len(gaps), name)
    return schema.categories[name].index(MISSING) if name in schema.categories else float(schema.fill[name])
