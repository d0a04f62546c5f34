"""Numbers as tables spell them: with a decimal point or comma, and perhaps with thousands marked."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.spellings import GAP_AMONG_NUMBERS
from thinwire.data.tables.table import Where, first_match, first_true
from thinwire.errors import InputError

_OTHER_MARK = {".": ",", ",": "."}  # of the two, the one that is not the decimal mark may mark thousands
_THOUSANDS_MARKS = " '’\xa0\u202f"  # these may mark thousands beside either decimal mark


def evident_decimal_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """Return the decimal mark of the first number that can be read in only one way, if there is one."""
    for cells in columns:
        if not (_contains(cells, ".") or _contains(cells, ",")):
            continue
        trimmed = pc.utf8_trim_whitespace(cells)
        fits_point = pc.match_substring_regex(trimmed, _number_pattern("."))
        fits_comma = pc.match_substring_regex(trimmed, _number_pattern(","))
        row = first_true(pc.xor(fits_point, fits_comma))
        if row is not None:
            return "." if fits_point[row].as_py() else ","
    return None


def find_decimal_mark(columns: dict[str, pa.ChunkedArray], delimiter: str, where: Where) -> str:
    """Return the one decimal mark of a file's columns. If it matters and nothing settles it, the user is asked."""
    if mark := evident_decimal_mark(columns.values()):
        return mark
    # Files with semicolons come from places where 1.234 may be a whole number. Elsewhere only 1,234 is in doubt.
    doubtful_marks = ".," if delimiter == ";" else ","
    doubtful_number = rf"^[\s\pZ]*[-+−]?[1-9]\d{{0,2}}[{doubtful_marks}]\d{{3}}[\s\pZ]*$"
    for name, cells in columns.items():
        row = first_match(cells, doubtful_number)
        if row is not None:
            raise InputError(
                f"{where(row, name)}: {cells[row].as_py().strip()!r} may have decimals or thousands. "
                'Set data.decimal to "." or ","'
            )
    return "."


def plain_numbers(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray | None:
    """Convert a column if Arrow can read every cell as it stands. That is many times quicker than `parse_numbers`."""
    if mark == ",":
        if _contains(cells, "."):
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        values = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return values if are_finite(values) else None


def parse_numbers(cells: pa.ChunkedArray, mark: str, name: str, where: Where) -> pa.ChunkedArray | None:
    """Convert a column of numbers in any style. Return None if no cell is a number, and refuse a mixture."""
    if (values := plain_numbers(cells, mark)) is not None:
        return values
    is_number = pc.match_substring_regex(cells, _number_pattern(mark))
    first_number = first_true(is_number)
    if first_number is not None:
        is_gap = pc.match_substring_regex(cells, f"(?i)^({GAP_AMONG_NUMBERS})$")
        cells = pc.if_else(is_gap, None, cells)

    first_text = first_true(pc.and_(pc.invert(is_number), pc.is_valid(cells)))
    if first_text is not None:
        fits_other_mark = first_match(cells.slice(first_text, 1), _number_pattern(_OTHER_MARK[mark])) is not None
        cell = f"{where(first_text, name)}: {cells[first_text].as_py()!r}"
        if fits_other_mark:
            raise InputError(f"{cell} does not fit the decimal mark {mark!r}. Use one mark, and check data.decimal")
        if first_number is None:
            return None
        raise InputError(
            f"{cell} is not a number, but {cells[first_number].as_py()!r} in the same column is. "
            "Correct it, or list the column in data.text_columns or data.ignore. If it marks a gap in an input, list "
            "it as missing in data.dictionary"
        )

    plain = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER_MARK[mark]}{_THOUSANDS_MARKS}]", "")
    plain = pc.replace_substring(plain, mark, ".")
    plain = pc.replace_substring(plain, "−", "-")
    values = plain.cast(pa.float64())
    row = first_true(pc.is_inf(values))
    if row is not None:
        raise InputError(f"{where(row, name)}: {cells[row].as_py()} is too large for float64. Correct it")
    return values


def without_style(number: str, mark: str) -> str:
    """Rewrite a number with the same digits, however its file writes signs, thousands and the decimal mark."""
    plain = re.sub(f"[+{_OTHER_MARK[mark]}{_THOUSANDS_MARKS}]", "", number.strip())
    return plain.replace(mark, ".").replace("−", "-")


def are_finite(values: pa.ChunkedArray) -> bool:
    """Whether no value is infinite or NaN. Nulls do not count."""
    return bool(pc.all(pc.is_finite(values), min_count=0).as_py())


def _contains(cells: pa.ChunkedArray, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _number_pattern(mark: str) -> str:
    """Return the regular expression for a cell that is a number with this decimal mark."""
    in_thousands = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_THOUSANDS_MARKS}]\d{{3}})+"
    with_whole_part = rf"(\d+|{in_thousands})([{mark}]\d*)?"
    only_decimals = rf"[{mark}]\d+"
    exponent = r"[eE][-+]?\d+"
    return rf"^[-+−]?({with_whole_part}|{only_decimals})({exponent})?$"
