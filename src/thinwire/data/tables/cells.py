"""Reading a table's cells as numbers or as text, for training and for `predict` alike."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.dictionary import Entry
from thinwire.data.notes import note_own
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import GAP_AMONG_NUMBERS, GAP_ANYWHERE, GAP_OR_NA, Spellings, are_gaps, list_texts
from thinwire.data.tables.categories import require_categories
from thinwire.data.tables.numbers import find_decimal_mark, parse_numbers, plain_numbers
from thinwire.data.tables.table import Table, first_true
from thinwire.errors import InputError

Column: TypeAlias = pa.ChunkedArray | pa.DictionaryArray
"""A column that has been read: numbers, or text with its distinct values in order of appearance. A gap is null."""


class Kind(Enum):
    """What a column is known to hold, from the settings or from a saved model."""

    NUMBERS = auto()
    TEXT = auto()
    UNKNOWN = auto()  # its cells decide
    UNKNOWN_LABEL = auto()  # likewise, by the rules for labels


def is_text(column: Column) -> bool:
    return isinstance(column, pa.DictionaryArray)


class CellReader:
    """Reads the columns of one table.

    Args:
        table: the cells, as the file has them.
        kinds: the columns that are to be read, and what each is known to hold.
        entries: the dictionary's entries, under the table's names for their columns.
        settings: the `[data]` table, of which `decimal` and `missing` apply.
    """

    def __init__(
        self, table: Table, kinds: Mapping[str, Kind], entries: Mapping[str, Entry], settings: DataSettings
    ) -> None:
        self._kinds = kinds
        self._entries = entries
        self._is_private = settings.is_private
        self._expects_gaps = settings.missing != "refuse"
        chosen = replace(table, columns={name: table.columns[name] for name in kinds})
        columns = chosen.map_columns(lambda name: _as_floats_or_text(chosen, name, kinds[name]))
        self.table = replace(table, columns=columns)
        self.decimal_mark = settings.decimal or table.decimal_mark or self._find_decimal_mark()

    def read(self, name: str) -> Column:
        """Read one column, with its dictionary entry applied. Several threads may each read one."""
        kind = self._kinds[name]
        cells = self.table.columns[name]
        entry = self._entries.get(name)
        if entry and (entry.categories or entry.map or entry.missing):
            cells = self._apply_entry(name, cells, entry)

        if kind is Kind.TEXT:
            return trim_texts(cells)
        if cells.type != pa.string():
            return cells
        if (numbers := plain_numbers(cells, self.decimal_mark)) is not None:
            return numbers
        if kind is Kind.NUMBERS:
            return self._read_numbers(name, cells)
        return self._read_numbers_or_text(name, cells, is_label=kind is Kind.UNKNOWN_LABEL)

    def _find_decimal_mark(self) -> str:
        may_spell_numbers = {
            name: cells
            for name, cells in self.table.columns.items()
            if cells.type == pa.string() and self._kinds[name] is not Kind.TEXT
        }
        return find_decimal_mark(may_spell_numbers, self.table.delimiter, self.table.where)

    def _read_numbers(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        texts = trim_texts(cells, gap=f"{GAP_ANYWHERE}|{GAP_AMONG_NUMBERS}").dictionary_decode()
        numbers = parse_numbers(pa.chunked_array([texts]), self.decimal_mark, name, self.table.where)
        if numbers is None:
            row = first_true(pc.is_valid(texts)) or 0
            raise InputError(
                f"{self.table.where(row, name)}: the model takes a number here, not {texts[row].as_py()!r}"
            )
        return numbers

    def _read_numbers_or_text(self, name: str, cells: pa.ChunkedArray, is_label: bool) -> Column:
        # In an input of a table that claims to have no gaps, NA may be North America.
        na_is_a_gap = is_label or self._expects_gaps
        texts = trim_texts(cells, gap=GAP_OR_NA if na_is_a_gap else GAP_ANYWHERE)

        def where_first_used(distinct_text: int, name: str) -> str:
            row = pc.index(texts.indices, distinct_text).as_py()
            return self.table.where(row, name)

        distinct_numbers = parse_numbers(texts.dictionary, self.decimal_mark, name, where_first_used)
        if distinct_numbers is not None:
            return pa.chunked_array([distinct_numbers.take(texts.indices)])
        require_categories(texts, name, is_label, self.table.where)
        return texts

    def _apply_entry(self, name: str, cells: pa.ChunkedArray, entry: Entry) -> pa.ChunkedArray:
        """Apply an entry's `map`, and empty the cells that hold its `missing` codes.

        If it lists `categories`, each cell comes out as one of them or empty, and `_judge_unlisted` sees any other.
        """
        mark = self.decimal_mark
        if cells.type != pa.string():
            cells = pc.replace_substring(cells.cast(pa.string()), ".", mark)
        categories = entry.categories or ()
        mapped_codes = _Codes(entry.map, mark)
        missing_codes = _Codes(entry.missing, mark)
        listed_codes = _Codes(categories, mark)
        unlisted = []

        def translate(cell: str) -> str | None:
            text = cell.strip()
            if text in categories and text not in entry.map:
                return text
            if (key := mapped_codes.find(text)) is not None:
                text = entry.map[key]
                if _as_number(text, ".") is not None:
                    text = text.replace(".", mark)
            if missing_codes.find(text) is not None:
                return None
            if not categories:
                return text
            category = listed_codes.find(text)
            if category is None and not are_gaps([text]):
                unlisted.append(cell)
            return category

        encoded = cells.dictionary_encode().combine_chunks()
        translated = pa.array(map(translate, encoded.dictionary.to_pylist()), pa.string())
        if unlisted:
            self._judge_unlisted(name, cells, unlisted, categories)
        return pa.chunked_array([translated.take(encoded.indices)])

    def _judge_unlisted(
        self, name: str, cells: pa.ChunkedArray, unlisted: list[str], categories: Sequence[str]
    ) -> None:
        """Refuse values that are none of a column's categories. Under privacy a refusal would give one row away."""
        is_unlisted = pc.is_in(cells, pa.array(unlisted, pa.string()))
        count = pc.sum(is_unlisted).as_py()
        fault = (
            f"{self.table.where(first_true(is_unlisted) or 0, name)}: {unlisted[0].strip()!r} is none of the "
            f"categories in data.dictionary ({list_texts(categories)})"
        )
        if not self._is_private or count > len(cells) / 2:
            raise InputError(f"{fault}. Correct it, or add it to the column's categories, map or missing")
        note_own(f"{fault}. Such a value counts as a gap, in {count:,} of {len(cells):,} rows")


def trim_texts(cells: pa.ChunkedArray, gap: str = "") -> pa.DictionaryArray:
    """Remove stray spaces, and put null where that leaves nothing or a match of the regular expression `gap`.

    Each distinct text is examined once, however many rows have it.
    """
    encoded = cells.dictionary_encode().combine_chunks()
    trimmed = pc.utf8_trim_whitespace(encoded.dictionary)
    is_gap = pc.match_substring_regex(trimmed, f"(?i)^({gap})?$")
    return pc.if_else(is_gap, None, trimmed).dictionary_encode().take(encoded.indices)


def _as_floats_or_text(table: Table, name: str, kind: Kind) -> pa.ChunkedArray:
    """Cast a column to float64 if it is stored as numbers and need not be text, and else to text. NaN becomes null."""
    cells = table.columns[name]
    is_floating = pa.types.is_floating(cells.type)
    if is_floating and pc.any(pc.is_nan(cells)).as_py():
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    if (is_floating or pa.types.is_integer(cells.type)) and kind is not Kind.TEXT:
        cells = cells.cast(pa.float64(), safe=False)
        row = first_true(pc.is_inf(cells))
        if row is not None:
            raise InputError(f"{table.where(row, name)}: the value is infinite. Correct it, or remove the row")
        return cells
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"{table.origin}: column {name!r} holds {cells.type}. List it in data.ignore") from None


class _Codes:
    """Some of a dictionary entry's codes. A cell matches one by its spelling, or by its value if both are numbers."""

    def __init__(self, codes: Collection[str], decimal_mark: str) -> None:
        self._decimal_mark = decimal_mark
        self._spellings = Spellings(codes)
        self._by_value: dict[float, list[str]] = {}
        for code in codes:
            if (value := _as_number(code, ".")) is not None:
                self._by_value.setdefault(value, []).append(code)

    def find(self, text: str) -> str | None:
        """Return the one code that a cell's text stands for, if there is one."""
        if (code := self._spellings.find(text)) is not None:
            return code
        value = _as_number(text, self._decimal_mark)
        if value is None:
            return None
        equal_codes = self._by_value.get(value, [])
        return equal_codes[0] if len(equal_codes) == 1 else None


def _as_number(text: str, mark: str) -> float | None:
    if not re.fullmatch(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", text):
        return None
    return float(text.replace(mark, ".").replace("−", "-"))
