"""Refusing text that would pass for categories but is something else."""

import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from thinwire.data.numbers import Where, first_match, first_true
from thinwire.errors import InputError

_FEW_CATEGORIES = 20
_FEW_AMOUNTS = 4  # 3G, 4G and 5G are categories
_TEXTS_EXAMINED = 1000
_REMEDY = "If these are categories, list the column in data.text_columns"

_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(rf"\d[-/]\d+[-/]\d|\d[-/. ]*{_MONTH}[-/, ]*\d|^{_MONTH}[-/ ]\d|^\d\d?-{_MONTH}$|\d:\d\d")
_QUANTITY = re.compile(rf"[$€£¥]\s?-?\d|\d\s?[%$€£¥]|\d[.,:]\d|^\d+ [^\W\d_]+$|{_DATE.pattern}")
_ONE_AMOUNT = re.compile(r"[-+−(]?([^\w\s]?)\s?[-−]?\d[\d.,'’ ]*+(?!th$)(\D*?)\)?")  # and its unit; 5th has none


def require_categories(cells: pa.DictionaryArray, name: str, is_label: bool, where: Where) -> None:
    distinct = cells.dictionary
    if (infinite := first_match(distinct, r"(?i)^[-+]?inf(inity)?$")) is not None:
        raise InputError(f"{_cell(cells, distinct[infinite].as_py(), name, where)} is infinite. Correct it. {_REMEDY}")
    if is_label and len(distinct) <= _FEW_CATEGORIES:
        return
    texts = distinct[:_TEXTS_EXAMINED].to_pylist()
    if amounts := _amounts(texts):
        regression = ', with data.task = "regression"' if is_label else ", or list the column in data.ignore"
        raise InputError(
            f"{_cell(cells, amounts[0], name, where)} and the cells like it are amounts, dates or times, but not plain "
            f"numbers. Save them as numbers{regression}. {_REMEDY}"
        )
    rows = len(cells) - cells.null_count
    if not is_label and len(distinct) > max(_FEW_CATEGORIES, 0.9 * rows):
        raise InputError(
            f"{_cell(cells, texts[0], name, where)} is one of {len(distinct):,} different texts in {rows:,} rows, "
            f"like names or notes. List the column in data.ignore. {_REMEDY}"
        )


def _amounts(texts: list[str]) -> list[str]:
    """The amounts or dates that make up a column, whatever stands for its gaps. Empty if it holds something else."""
    telling = [text for text in texts if re.search(r"\w", text) and text.casefold() not in ("na", "none")]
    if all(map(_QUANTITY.search, telling)):
        return telling
    forms = {text: form for text in telling if (form := _form(text))}
    commonest = Counter(forms.values()).most_common(1)
    if commonest and commonest[0][1] > _FEW_AMOUNTS and len(forms) > len(telling) / 2:
        return list(forms)
    return []


def _form(text: str) -> object:
    """What amounts of one kind have in common."""
    if _DATE.search(text):
        return "date"
    match = _ONE_AMOUNT.fullmatch(text)
    return match and match.groups()


def _cell(cells: pa.DictionaryArray, text: str, name: str, where: Where) -> str:
    return f"{where(first_true(pc.equal(cells, text)) or 0, name)}: {text!r}"
