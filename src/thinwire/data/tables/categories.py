"""Refusing text that would pass for categories but is something else: amounts, dates, names or notes."""

import re
from collections import Counter
from collections.abc import Hashable

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.tables.table import Where, first_match, first_true
from thinwire.errors import InputError

_FEW_CATEGORIES = 20
_FEW_AMOUNTS = 4  # 3G, 4G and 5G are categories
_TEXTS_EXAMINED = 1000
_REMEDY = "If these are categories, list the column in data.text_columns"

_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE_PATTERNS = (
    r"\d[-/]\d+[-/]\d",  # 2024-01-02
    rf"\d[-/. ]*{_MONTH}[-/, ]*\d",  # 01-Jan-24
    rf"^{_MONTH}[-/ ]\d",  # Jan 2024
    rf"^\d\d?-{_MONTH}$",  # 1-Jan
    r"\d:\d\d",  # 9:30
)
_QUANTITY_PATTERNS = (
    r"[$€£¥]\s?-?\d",  # $5
    r"\d\s?[%$€£¥]",  # 5%
    r"\d[.,:]\d",  # 1.5kg
    r"^\d+ [^\W\d_]+$",  # 5 kg
)
_DATE = re.compile("|".join(_DATE_PATTERNS))
_QUANTITY_OR_DATE = re.compile("|".join(_QUANTITY_PATTERNS + _DATE_PATTERNS))
# One number, with the currency before it and the unit after it as groups. The ending of 5th is no unit.
_AMOUNT = re.compile(r"[-+−(]?([^\w\s]?)\s?[-−]?\d[\d.,'’ ]*+(?!th$)(\D*?)\)?")


def require_categories(cells: pa.DictionaryArray, name: str, is_label: bool, where: Where) -> None:
    """Refuse a column of text that the user has not declared, unless its texts look like categories."""
    distinct = cells.dictionary

    def quote(text: str) -> str:
        row = first_true(pc.equal(cells, text)) or 0
        return f"{where(row, name)}: {text!r}"

    infinite = first_match(distinct, r"(?i)^[-+]?inf(inity)?$")
    if infinite is not None:
        raise InputError(f"{quote(distinct[infinite].as_py())} is infinite. Correct it. {_REMEDY}")
    if is_label and len(distinct) <= _FEW_CATEGORIES:
        return

    texts = distinct[:_TEXTS_EXAMINED].to_pylist()
    if amounts := _find_amounts(texts):
        advice = ', with data.task = "regression"' if is_label else ", or list the column in data.ignore"
        raise InputError(
            f"{quote(amounts[0])} and the cells like it are amounts, dates or times, but not plain "
            f"numbers. Save them as numbers{advice}. {_REMEDY}"
        )
    rows = len(cells) - cells.null_count
    if not is_label and len(distinct) > max(_FEW_CATEGORIES, 0.9 * rows):
        raise InputError(
            f"{quote(texts[0])} is one of {len(distinct):,} different texts in {rows:,} rows, "
            f"like names or notes. List the column in data.ignore. {_REMEDY}"
        )


def _find_amounts(texts: list[str]) -> list[str]:
    """Return the amounts or dates that make up a column, whatever stands for its gaps. Other columns have none."""
    values = [text for text in texts if re.search(r"\w", text) and text.casefold() not in ("na", "none")]
    if all(map(_QUANTITY_OR_DATE.search, values)):
        return values
    amounts = [text for text in values if _kind_of_amount(text)]
    kinds = Counter(map(_kind_of_amount, amounts))
    many_are_alike = max(kinds.values(), default=0) > _FEW_AMOUNTS
    if many_are_alike and len(amounts) > len(values) / 2:
        return amounts
    return []


def _kind_of_amount(text: str) -> Hashable:
    """Return what amounts of one kind have in common: "date", or their currency and unit. Other text has None."""
    if _DATE.search(text):
        return "date"
    match = _AMOUNT.fullmatch(text)
    return match.groups() if match else None
