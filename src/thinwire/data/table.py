"""A table of cells, and the part that each of its columns plays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.arrow import in_threads
from thinwire.data.categories import require_categories
from thinwire.data.codes import require_distinct_codes
from thinwire.data.described import apply_entry
from thinwire.data.dictionary import Entry, entries_for
from thinwire.data.numbers import decimal_mark, first_true, parse_numbers, plain_numbers, without_style
from thinwire.data.samples import Categories, Samples, column_key, first_rows, place
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MARKS_OF_MISSING, MISSING, NO_NUMBER, require_one_spelling
from thinwire.errors import InputError, unknown

USUAL_LABELS = ("label", "target", "class", "y")  # tried in this order when `data.label` is not given

Values: TypeAlias = pa.ChunkedArray | pa.DictionaryArray
"""A column's numbers, or its distinct texts in order of appearance. A missing value is null."""


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, pa.ChunkedArray]  # of text, or of numbers where the file stores them as such
    positions: np.ndarray  # each row's line in a text file, or else its number from 1
    unit: str  # "line" or "row"
    delimiter: str = ""
    mark: str | None = None  # the decimal mark, if the reader has had to settle it

    def where(self, row: int, column: str) -> str:
        return place(self.origin, self.unit, self.positions[row], column)

    def by_column(self, function: Callable[[str], Any]) -> dict[str, Any]:
        return dict(zip(self.columns, in_threads(function, self.columns), strict=True))

    def find(self, name: str) -> str | None:
        return next((column for column in self.columns if column_key(column) == column_key(name)), None)


def missing_label(origin: str, names: list[str], settings: DataSettings) -> InputError:
    if settings.label:
        return InputError(f"{origin}: data.label names an {unknown('column', settings.label, names)}")
    return InputError(f"{origin}: which column holds the labels? Set data.label to one of: {', '.join(names)}")


def table_samples(table: Table, settings: DataSettings, for_test: bool) -> Samples:
    """Numbers, categories, labels and sites, with every cell accounted for."""
    label = next(filter(None, map(table.find, [settings.label] if settings.label else USUAL_LABELS)), None)
    if label is None:
        raise missing_label(table.origin, list(table.columns), settings)
    site = table.find(settings.site) if settings.site else None
    if settings.site and site is None and not for_test:
        raise InputError(f"{table.origin}: data.site names an {unknown('column', settings.site, table.columns)}")
    lacks = tuple(name for name in settings.named_columns if table.find(name) is None)
    if lacks and not for_test and not settings.has_own_source:  # of several sites, only some may have a column
        key = settings.named_columns[lacks[0]]
        raise InputError(f"{table.origin}: data.{key} names an {unknown('column', lacks[0], table.columns)}")
    entries = entries_for(table.columns, settings.dictionary)
    if label in entries or site in entries:
        raise InputError(
            f"data.dictionary is for inputs, and {label if label in entries else site!r} is none. For the labels, use "
            "data.classes and data.label_map"
        )
    ignored = {table.find(name) for name in settings.ignore} - {label, site}
    declared = {table.find(name) for name in settings.text_columns} | {site}
    declared |= {name for name, entry in entries.items() if entry.categories}
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in ignored})
    if not table.columns.keys() - {label, site}:
        raise InputError(f"{table.origin} has no column of inputs. Check data.ignore, data.label and data.site")

    stored_labels = table.columns[label]
    table = replace(table, columns=table.by_column(lambda name: as_stored(table, name, name in declared)))
    open_text = {
        name: cells for name, cells in table.columns.items() if cells.type == pa.string() and name not in declared
    }
    mark = settings.decimal or table.mark or decimal_mark(open_text, table.delimiter, table.where)

    def values(name: str) -> Values:
        entry = entries.get(name, Entry())
        cells = apply_entry(table.columns[name], entry, mark, name, table.where)
        if name in declared:
            cells = tidy_texts(cells, "")
        elif entry.range:
            cells = numbers_only(table, name, cells, mark)
            _require_within(table, name, cells, entry.range)
        elif cells.type == pa.string():
            cells = _numbers_or_text(table, name, cells, mark, name == label, settings)
        if settings.missing == "refuse":
            _require_no_gaps(table, name, cells, has_codes=bool(entry.missing or entry.categories))
        return cells

    columns = table.by_column(values)
    codes = _codes(stored_labels, columns[label], mark) if settings.task == "classification" else {}
    require_distinct_codes([(text, value, table.where(row, label)) for text, (value, row) in codes.items()])
    samples = _samples(replace(table, columns=columns), label, site, settings)
    return replace(samples, codes={text: value for text, (value, _) in codes.items()}, lacks=lacks)


def _codes(stored: pa.ChunkedArray, values: Values, mark: str) -> dict[str, tuple[float, int]]:
    """Each spelling of labels that are numbers, with its value and first row."""
    if _is_text(values) or pa.types.is_floating(stored.type):
        return {}
    encoded = stored.cast(pa.string()).combine_chunks().dictionary_encode(null_encoding="encode")
    rows = first_rows(encoded.indices.to_numpy())
    codes: dict[str, tuple[float, int]] = {}
    for text, value, row in zip(encoded.dictionary.to_pylist(), values.take(rows).to_pylist(), rows, strict=True):
        if value is not None:  # files may differ in their marks, but not in their digits
            codes.setdefault(without_style(text, mark), (value, row))
    return codes


def as_stored(table: Table, name: str, as_text: bool) -> pa.ChunkedArray:
    """Float64 with null for NaN, where the file stores numbers; or else text."""
    cells = table.columns[name]
    if pa.types.is_floating(cells.type) and pc.any(pc.is_nan(cells)).as_py():
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)) and not as_text:
        cells = cells.cast(pa.float64(), safe=False)
        if (row := first_true(pc.is_inf(cells))) is not None:
            raise InputError(f"{table.where(row, name)}: the value is infinite. Correct it, or remove the row")
        return cells
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"{table.origin}: column {name!r} holds {cells.type}. List it in data.ignore") from None


def numbers_only(table: Table, name: str, cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    """The values of a column that is known to hold numbers, with null for a gap."""
    if cells.type != pa.string():
        return cells
    if (numbers := plain_numbers(cells, mark)) is not None:
        return numbers
    texts = tidy_texts(cells, f"{MARKS_OF_MISSING}|{NO_NUMBER}").dictionary_decode()
    if (numbers := parse_numbers(pa.chunked_array([texts]), mark, name, table.where)) is None:
        row = first_true(pc.is_valid(texts)) or 0
        raise InputError(f"{table.where(row, name)}: the model takes a number here, not {texts[row].as_py()!r}")
    return numbers


def _require_within(table: Table, name: str, numbers: pa.ChunkedArray, bounds: tuple[float, float]) -> None:
    """Refuse a column that lies mostly outside its range, as clipping would leave nothing of it."""
    lowest, highest = bounds
    is_outside = pc.or_(pc.less(numbers, lowest), pc.greater(numbers, highest))
    outside = pc.sum(is_outside, min_count=0).as_py()
    known = len(numbers) - numbers.null_count
    if outside > known / 2:
        row = first_true(is_outside) or 0
        raise InputError(
            f"{table.where(row, name)}: {numbers[row].as_py():g} is outside the range {lowest:g} to {highest:g}, as "
            f"{outside:,} of {known:,} values are. Convert the column's units, or change its range or missing in "
            "data.dictionary"
        )


def _numbers_or_text(
    table: Table, name: str, cells: pa.ChunkedArray, mark: str, is_label: bool, settings: DataSettings
) -> Values:
    if (numbers := plain_numbers(cells, mark)) is not None:
        return numbers
    marks = MARKS_OF_MISSING
    if is_label or settings.missing != "refuse":  # in a table that claims to have no gaps, NA may be North America
        marks += "|(?-i:NA)"
    texts = tidy_texts(cells, marks)

    def where(text: int, name: str) -> str:
        return table.where(pc.index(texts.indices, text).as_py(), name)

    if (numbers := parse_numbers(texts.dictionary, mark, name, where)) is not None:
        return pa.chunked_array([numbers.take(texts.indices)])
    require_categories(texts, name, is_label, table.where)
    return texts


def tidy_texts(cells: pa.ChunkedArray, marks: str) -> pa.DictionaryArray:
    """Without stray spaces, and null where that leaves nothing or one of the marks. Each text is examined once."""
    stored = cells.dictionary_encode().combine_chunks()
    trimmed = pc.utf8_trim_whitespace(stored.dictionary)
    tidy = pc.if_else(pc.match_substring_regex(trimmed, f"(?i)^({marks})?$"), None, trimmed).dictionary_encode()
    return tidy.take(stored.indices)


def _is_text(values: Values) -> bool:
    return isinstance(values, pa.DictionaryArray)


def _require_no_gaps(table: Table, name: str, values: Values, has_codes: bool) -> None:
    if not values.null_count:
        return
    row = first_true(pc.is_null(values)) or 0
    cell = table.columns[name][row].as_py()
    text = "" if cell is None else str(cell).strip()
    fault = f"{text!r} is a missing value" if _is_text(values) or has_codes else f"{text!r} is not a number"
    remedy = 'Set data.missing to "drop" or "fill", or list the column in data.ignore'
    if text and _is_text(values) and not has_codes:
        remedy += f". If {text!r} is a category, list it in data.text_columns"
    raise InputError(
        f"{table.where(row, name)}: {fault if text else 'the cell is empty'}. The column lacks {values.null_count:,} "
        f"of {len(values):,} values. {remedy}"
    )


def _samples(table: Table, label: str, site: str | None, settings: DataSettings) -> Samples:
    """The rows that `data.missing` keeps. No fill can stand in for a label or a site."""
    gaps = {name: cells.null_count for name, cells in table.columns.items() if cells.null_count}
    needed = [pc.is_valid(table.columns[name]) for name in gaps if settings.missing == "drop" or name in (label, site)]
    rows = np.flatnonzero(reduce(pc.and_, needed)) if needed else np.arange(len(table.columns[label]))
    dropped = len(table.columns[label]) - len(rows)
    if dropped and not len(rows):
        name = max(gaps, key=gaps.__getitem__)
        raise InputError(
            f"{table.origin}: every row is dropped for a missing value, and the column {name!r} alone lacks "
            f'{gaps[name]:,}. List such columns in data.ignore, or set data.missing = "fill" if they are inputs'
        )
    kept = replace(table, positions=table.positions[rows])
    listed = {name for name, entry in entries_for(table.columns, settings.dictionary).items() if entry.categories}

    def as_array(name: str) -> np.ndarray | Categories:
        cells = table.columns[name].take(rows) if dropped else table.columns[name]
        if not _is_text(cells):
            return cells.to_numpy()
        if dropped or cells.null_count:  # a text may have gone, or come
            cells = cells.dictionary_decode().fill_null(MISSING).dictionary_encode()
        column = Categories(cells.dictionary.to_pylist(), cells.indices.to_numpy())
        # data.label_map may yet join the spellings of a label, and the dictionary has settled those that it lists.
        if name != label and name not in listed:
            _require_one_spelling(column, kept, name)
        return column

    values = table.by_column(as_array)
    labels, users = _expand(values[label]), _expand(values[site]) if site else None
    inputs = {name: column for name, column in values.items() if name not in (label, site)}
    return Samples(
        table.origin, inputs, labels, users, kept.positions, label, gaps=gaps, dropped=dropped, unit=table.unit
    )


def _require_one_spelling(column: Categories, table: Table, name: str) -> None:
    places = {text: table.where(row, name) for text, row in zip(column.names, first_rows(column.codes), strict=True)}
    require_one_spelling(places, "Spell them alike")


def _expand(column: np.ndarray | Categories) -> np.ndarray:
    return np.array(column.names, object)[column.codes] if isinstance(column, Categories) else column
