"""Reading the cells of a column that has an entry in the dictionary, for training and for `predict`."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.dictionary import Entry
from thinwire.data.numbers import Where, first_true
from thinwire.data.spellings import Spellings, are_gaps
from thinwire.errors import InputError

_CATEGORIES_LISTED = 20


class _Codes:
    """Some of an entry's codes. A cell matches one by its spelling, or by its value if both are numbers."""

    def __init__(self, codes: Iterable[str], mark: str) -> None:
        codes = list(codes)
        self._mark = mark
        self._spellings = Spellings(codes)
        self._by_value: dict[float, list[str]] = {}
        for code in codes:
            if (value := _number(code, ".")) is not None:
                self._by_value.setdefault(value, []).append(code)

    def find(self, text: str) -> str | None:
        if (found := self._spellings.find(text)) is not None:
            return found
        value = _number(text, self._mark)
        equal = [] if value is None else self._by_value.get(value, [])
        return equal[0] if len(equal) == 1 else None


def apply_entry(cells: pa.ChunkedArray, entry: Entry, mark: str, name: str, where: Where) -> pa.ChunkedArray:
    """The cells with the entry's `map` applied and its `missing` codes emptied.

    If it has `categories`, each cell comes out as one of them or empty, and any other is refused. `mark` is the file's
    decimal mark.
    """
    if not (entry.categories or entry.map or entry.missing):
        return cells
    if cells.type != pa.string():
        cells = pc.replace_substring(cells.cast(pa.string()), ".", mark)
    mapped = _Codes(entry.map, mark)
    missing = _Codes(entry.missing, mark)
    listed = _Codes(entry.categories or (), mark)

    def translate(cell: str) -> str | None:
        text = cell.strip()
        if text in (entry.categories or ()) and text not in entry.map:
            return text
        if (key := mapped.find(text)) is not None:
            text = entry.map[key]
            if _number(text, ".") is not None:
                text = text.replace(".", mark)
        if missing.find(text) is not None:
            return None
        if not entry.categories:
            return text
        category = listed.find(text)
        if category is None and not are_gaps([text]):
            row = first_true(pc.equal(cells, cell)) or 0
            raise _unlisted(text, entry.categories, where(row, name))
        return category

    encoded = cells.dictionary_encode().combine_chunks()
    translated = pa.array(map(translate, encoded.dictionary.to_pylist()), pa.string())
    return pa.chunked_array([translated.take(encoded.indices)])


def _unlisted(text: str, categories: tuple[str, ...], where: str) -> InputError:
    listed = ", ".join(map(repr, categories[:_CATEGORIES_LISTED]))
    if len(categories) > _CATEGORIES_LISTED:
        listed += ", …"
    return InputError(
        f"{where}: {text!r} is none of the categories in data.dictionary ({listed}). Correct it, or add it to the "
        "column's categories, map or missing"
    )


def _number(text: str, mark: str) -> float | None:
    if not re.fullmatch(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", text):
        return None
    return float(text.replace(mark, ".").replace("−", "-"))
