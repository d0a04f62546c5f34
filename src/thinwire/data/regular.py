"""The quick way through a regular table: one row a line, and columns that go on as they start.

Arrow then converts numbers as it parses, a block of lines to a thread. Any surprise is left to the line-by-line
reader, which gives the same values or names the fault.
"""

import codecs
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from thinwire.data.arrow import in_threads
from thinwire.data.numbers import are_finite, evident_mark, first_match, plain_numbers
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import USUAL_LABELS

_START = 1 << 16  # the bytes that show what each column holds
_BLOCK = 1 << 20
_NO_MARK = "\x01"  # until the decimal mark is known, only whole numbers may be converted
_USUAL_GAPS = ["", "NA", "NaN", "nan", "?"]


def read_regular(
    text: bytes, skip: int, names: list[str], delimiter: str, settings: DataSettings
) -> tuple[list[pa.ChunkedArray], str | None] | None:
    """The columns below the first `skip` lines and the decimal mark if it showed, or None if they are not regular."""
    begin, end = 0, len(text)
    for _ in range(skip):
        begin = text.find(b"\n", begin) + 1 or end
    while text.endswith(b"\n", 0, end):
        end -= 1
    if begin >= end:
        return None
    labels = [settings.label] if settings.label else USUAL_LABELS
    as_text = set(map(column_key, ["", *labels, settings.site or "", *settings.named_columns]))
    gaps = [] if settings.missing == "refuse" else _USUAL_GAPS
    keys = list(map(str, range(len(names))))

    def read(block: slice, numeric: list[int], mark: str) -> pa.Table:
        data = _composed(text[block])
        if data.startswith(codecs.BOM_UTF8):
            raise pa.ArrowInvalid("Arrow would drop this mark")
        if b'"' in data and not (_quotes_end_cells(data, delimiter) or are_tidy(pa.array([data]), delimiter)[0]):
            raise pa.ArrowInvalid("a quote is out of place")
        types = dict.fromkeys(keys, pa.string()) | {keys[position]: pa.float64() for position in numeric}
        return csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data), column_names=keys),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=gaps, decimal_point=mark, check_utf8=False),
        )

    try:
        start = read(next(_blocks(text, begin, end, _START)), [], ".").columns
        inputs = {position: cells for position, cells in enumerate(start) if column_key(names[position]) not in as_text}
        mark = settings.decimal or evident_mark(inputs.values())
        numeric = [position for position, cells in inputs.items() if _are_numbers(cells, mark or ".", gaps)]
        tables = in_threads(lambda block: read(block, numeric, mark or _NO_MARK), _blocks(text, begin, end, _BLOCK))
    except pa.ArrowInvalid:
        return None
    columns = pa.concat_tables(tables).columns
    finite = all(in_threads(are_finite, [columns[position] for position in numeric]))
    return (columns, mark) if finite and any(map(_is_full, columns)) else None  # a full column rules out blank rows


def are_tidy(texts: pa.Array, delimiter: str) -> list[bool]:
    """Whether Arrow splits each text rightly: a quoted cell starts with its quote, ends with it, and has one line."""
    cell = f'("([^"\n]|"")*" *| *([^" \n{delimiter}][^\n{delimiter}]*)?)'
    return pc.match_substring_regex(texts, f"^{cell}([\n{delimiter}]{cell})*$").to_pylist()


def _quotes_end_cells(text: bytes, delimiter: str) -> bool:
    """The usual way to be tidy, and quicker to see: on each line quotes come in pairs, with no text beside a pair."""
    codes = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    if len(quotes) % 2 or (np.searchsorted(quotes, np.flatnonzero(codes == ord("\n"))) % 2).any():
        return False
    beside = codes.take(quotes[::2] - 1, mode="clip").tobytes() + codes.take(quotes[1::2] + 1, mode="clip").tobytes()
    return not beside.translate(None, f'\n"{delimiter}'.encode())


def _blocks(text: bytes, begin: int, end: int, size: int) -> Iterator[slice]:
    """Runs of whole lines."""
    while begin < end:
        stop = text.find(b"\n", begin + size, end) + 1 or end + 1
        yield slice(begin, stop)
        begin = stop


def _composed(text: bytes) -> bytes:
    """With accents joined to their letters. Nothing before U+0300, whose first byte is 0xCC, can change."""
    return text if np.frombuffer(text, np.uint8).max() < 0xCC else unicodedata.normalize("NFC", text.decode()).encode()


def _are_numbers(cells: pa.ChunkedArray, mark: str, gaps: list[str]) -> bool:
    filled = cells.filter(pc.invert(pc.is_in(cells, pa.array(gaps, pa.string()))))
    return len(filled) > 0 and plain_numbers(pc.utf8_trim_whitespace(filled), mark) is not None


def _is_full(cells: pa.ChunkedArray) -> bool:
    if cells.type == pa.string():
        return first_match(pc.unique(cells), r'^[\pZ\pC"]*$') is None
    return not cells.null_count
