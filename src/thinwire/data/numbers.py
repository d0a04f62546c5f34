"""Numbers as tables spell them: with a decimal point or comma, and perhaps with thousands marked."""

import re
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.spellings import NO_NUMBER
from thinwire.errors import InputError

Where = Callable[[int, str], str]  # names the cell at a row and column

_OTHER = {".": ",", ",": "."}
_GAPS = " '’\xa0\u202f"  # these mark thousands under either convention
_EITHER_WAY = r"^[\s\pZ]*[-+−]?[1-9]\d{0,2}[.,]\d{3}[\s\pZ]*$"  # 1.234 is a little over one, or over a thousand


def first_match(cells: pa.ChunkedArray, pattern: str) -> int | None:
    return first_true(pc.match_substring_regex(cells, pattern))


def first_true(flags: pa.ChunkedArray) -> int | None:
    return pc.index(flags, True).as_py() if pc.any(flags).as_py() else None


def are_finite(values: pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.is_finite(values), min_count=0).as_py())


def evident_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """The decimal mark of the first number that can be read in only one way."""
    for cells in columns:
        if _holds(cells, ".") or _holds(cells, ","):
            cells = pc.utf8_trim_whitespace(cells)
            point, comma = (pc.match_substring_regex(cells, _pattern(mark)) for mark in ".,")
            if (row := first_true(pc.xor(point, comma))) is not None:
                return "." if point[row].as_py() else ","
    return None


def decimal_mark(columns: dict[str, pa.ChunkedArray], delimiter: str, where: Where) -> str:
    """The one mark that all of a file's columns must share."""
    if mark := evident_mark(columns.values()):
        return mark
    # Files with semicolons come from places where 1.234 may be a whole number. Elsewhere only 1,234 is in doubt.
    doubtful = _EITHER_WAY if delimiter == ";" else _EITHER_WAY.replace("[.,]", ",")
    for name, cells in columns.items():
        if (row := first_match(cells, doubtful)) is not None:
            raise InputError(
                f"{where(row, name)}: {cells[row].as_py().strip()!r} may have decimals or thousands. "
                'Set data.decimal to "." or ","'
            )
    return "."


def plain_numbers(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray | None:
    """The column's values if Arrow can read them as they stand, which is many times quicker than `parse_numbers`."""
    if mark == ",":
        if _holds(cells, "."):
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        values = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return values if are_finite(values) else None


def parse_numbers(cells: pa.ChunkedArray, mark: str, name: str, where: Where) -> pa.ChunkedArray | None:
    """The column's values, or None if no cell is a number. A column that mixes the two is refused."""
    if (values := plain_numbers(cells, mark)) is not None:
        return values
    valid = pc.match_substring_regex(cells, _pattern(mark))
    number = first_true(valid)
    if number is not None:
        cells = pc.if_else(pc.match_substring_regex(cells, f"(?i)^({NO_NUMBER})$"), None, cells)
    if (row := first_true(pc.and_(pc.invert(valid), pc.is_valid(cells)))) is not None:
        other = first_match(cells.slice(row, 1), _pattern(_OTHER[mark])) is not None
        cell = f"{where(row, name)}: {cells[row].as_py()!r}"
        if other:
            raise InputError(f"{cell} does not fit the decimal mark {mark!r}. Use one mark, and check data.decimal")
        if number is None:
            return None
        raise InputError(
            f"{cell} is not a number, but {cells[number].as_py()!r} in the same column is. "
            "Correct it, or list the column in data.text_columns or data.ignore"
        )
    plain = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER[mark]}{_GAPS}]", "")
    values = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-").cast(pa.float64())
    if (row := first_true(pc.is_inf(values))) is not None:
        raise InputError(f"{where(row, name)}: {cells[row].as_py()} is too large for float64. Correct it")
    return values


def without_style(number: str, mark: str) -> str:
    """The same digits, however a file writes signs, thousands and the decimal mark."""
    plain = re.sub(f"[+{_OTHER[mark]}{_GAPS}]", "", number.strip())
    return plain.replace(mark, ".").replace("−", "-")


def _holds(cells: pa.ChunkedArray, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER[mark]}{_GAPS}]\d{{3}})+)"
    return rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
