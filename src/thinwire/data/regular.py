"""The quick way through a regular table: one row a line, and columns that go on as they start.

Arrow then converts numbers as it parses, on all its threads. Any surprise is left to the line-by-line reader,
which gives the same values or names the fault.
"""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from thinwire.data.numbers import evident_mark, first_match, plain_numbers
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.table import USUAL_LABELS

_START = 1 << 16  # the bytes that show what each column holds
_NO_MARK = "\x01"  # until the decimal mark is known, only whole numbers may be converted
_USUAL_GAPS = ["", "NA", "NaN", "nan", "?"]


def read_regular(
    text: str, skip: int, names: list[str], delimiter: str, settings: DataSettings
) -> tuple[list[pa.ChunkedArray], str | None] | None:
    """The columns below the first `skip` lines and the decimal mark if it showed, or None if they are not regular."""
    data = (text if text.endswith("\n") else text + "\n").encode()
    begin, end = 0, len(data)
    for _ in range(skip):
        begin = data.find(b"\n", begin) + 1
    while data.endswith(b"\n\n", 0, end):
        end -= 1
    labels = [settings.label] if settings.label else USUAL_LABELS
    as_text = set(map(column_key, ["", *labels, settings.site or "", *settings.ignore, *settings.text_columns]))
    gaps = [] if settings.missing == "refuse" else _USUAL_GAPS
    keys = list(map(str, range(len(names))))

    def read(stop: int, numeric: list[int], mark: str) -> list[pa.ChunkedArray]:
        types = dict.fromkeys(keys, pa.string()) | {keys[position]: pa.float64() for position in numeric}
        return csv.read_csv(
            pa.py_buffer(memoryview(data)[begin:stop]),
            csv.ReadOptions(column_names=keys, block_size=1 << 22),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=gaps, decimal_point=mark, check_utf8=False),
        ).columns

    try:
        start = read(data.find(b"\n", begin + _START, end) + 1 or end, [], ".")
        inputs = {position: cells for position, cells in enumerate(start) if column_key(names[position]) not in as_text}
        mark = settings.decimal or evident_mark(inputs.values())
        numeric = [position for position, cells in inputs.items() if _are_numbers(cells, mark or ".", gaps)]
        columns = read(end, numeric, mark or _NO_MARK)
    except pa.ArrowInvalid:
        return None
    regular = all(map(_is_plain, columns)) and any(map(_is_full, columns))  # a full column rules out blank rows
    return (columns, mark) if regular else None


def _are_numbers(cells: pa.ChunkedArray, mark: str, gaps: list[str]) -> bool:
    filled = cells.filter(pc.invert(pc.is_in(cells, pa.array(gaps, pa.string()))))
    return len(filled) > 0 and plain_numbers(pc.utf8_trim_whitespace(filled), mark) is not None


def _is_plain(cells: pa.ChunkedArray) -> bool:
    """Finite numbers, or text with no trace of a quote that is left open or follows a space."""
    if cells.type == pa.string():
        return first_match(pc.unique(cells), r'^ +"|\n') is None
    return bool(pc.all(pc.is_finite(cells), min_count=0).as_py())


def _is_full(cells: pa.ChunkedArray) -> bool:
    return first_match(pc.unique(cells), r"^[\s\pZ]*$") is None if cells.type == pa.string() else not cells.null_count
