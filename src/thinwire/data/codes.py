"""Refusing labels such as 250.1 and 250.10, or 07 and 7, that would become one class. 1, +1 and 1.0 are one."""

import re

from thinwire.errors import InputError


def require_distinct_codes(codes: list[tuple[str, float, str]]) -> None:
    """Each of `codes` is a label's text, its value and its place."""
    if all(value.is_integer() and abs(value) < 2**53 and not re.match(r"0\d", text) for text, value, _ in codes):
        return
    spellings: dict[float, tuple[str, str]] = {}
    for text, value, where in codes:
        first, origin = spellings.setdefault(value, (text, where))
        if first != text:
            raise InputError(
                f"{where}: {text!r} is the same number as {first!r} ({origin}). If they are different classes, list "
                'the column in data.text_columns. If not, spell them alike, or set data.task = "regression" for '
                "measurements"
            )
