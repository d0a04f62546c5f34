"""Numbers as tables spell them: with a decimal point or comma, and perhaps with thousands marked."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire.errors import InputError

Where = Callable[[int, str], str]  # names the cell at a row and column

_OTHER = {".": ",", ",": "."}
_GAPS = " '’\xa0\u202f"  # these mark thousands under either convention
_EITHER_WAY = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is a little over one, or over a thousand


def first_match(cells: pa.ChunkedArray, pattern: str) -> int | None:
    return _first(pc.match_substring_regex(cells, pattern))


def decimal_mark(columns: dict[str, pa.ChunkedArray], delimiter: str, where: Where) -> str:
    """The mark of the first number that can be read in only one way. All of a file's columns must share it."""
    doubtful = None
    for name, cells in columns.items():
        point, comma = (pc.match_substring_regex(cells, _pattern(mark)) for mark in ".,")
        if (row := _first(pc.xor(point, comma))) is not None:
            return "." if point[row].as_py() else ","
        # Files with semicolons come from places where 1.234 may be a whole number. Elsewhere only 1,234 is in doubt.
        row = first_match(cells, _EITHER_WAY if delimiter == ";" else _EITHER_WAY.replace("[.,]", ","))
        if row is not None and doubtful is None:
            doubtful = f"{where(row, name)}: {cells[row].as_py()!r}"
    if doubtful:
        raise InputError(f'{doubtful} may have decimals or thousands. Set data.decimal to "." or ","')
    return "."


def parse_numbers(cells: pa.ChunkedArray, mark: str, name: str, where: Where) -> np.ndarray | None:
    """The column's values, or None if no cell is a number. A column that mixes the two is refused."""
    valid = pc.match_substring_regex(cells, _pattern(mark))
    if (row := _first(pc.invert(valid))) is not None:
        other = first_match(cells.slice(row, 1), _pattern(_OTHER[mark])) is not None
        cell = f"{where(row, name)}: {cells[row].as_py()!r}"
        if other:
            raise InputError(f"{cell} does not fit the decimal mark {mark!r}. Use one mark, and check data.decimal")
        if (number := _first(valid)) is None:
            return None
        raise InputError(
            f"{cell} is not a number, but {cells[number].as_py()!r} in the same column is. "
            "Correct it, or list the column in data.text_columns or data.ignore"
        )
    plain = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER[mark]}{_GAPS}]", "")
    values = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-").cast(pa.float64())
    if (row := _first(pc.invert(pc.is_finite(values)))) is not None:
        raise InputError(f"{where(row, name)}: {cells[row].as_py()} is too large for float64. Correct it")
    return values.to_numpy()


def _pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER[mark]}{_GAPS}]\d{{3}})+)"
    return rf"^[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _first(flags: pa.ChunkedArray) -> int | None:
    row = pc.index(flags, True).as_py()
    return None if row < 0 else row
