"""Finds where two sets of settings differ, so that an error can name the key."""

from collections.abc import Iterator
from typing import Any

Difference = tuple[str, Any, Any]
"""A dotted key, and the two values that it has."""

LONGEST_VALUE = 60


def differences(ours: Any, theirs: Any, key: str = "") -> Iterator[Difference]:
    """Yield each place at which two JSON values differ. A list of methods is compared method by method."""
    if isinstance(ours, list) and isinstance(theirs, list) and key == "method":
        ours = by_place(ours)
        theirs = by_place(theirs)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in ours | theirs:
            yield from differences(ours.get(name), theirs.get(name), f"{key}.{name}".lstrip("."))
    elif ours != theirs:
        yield key, ours, theirs


def first_difference(ours: Any, theirs: Any) -> Difference | None:
    return next(differences(ours, theirs), None)


def by_place(methods: list[Any]) -> dict[str, Any]:
    """Turn a list into a dict with the keys "0", "1" and so on."""
    return {str(place): method for place, method in enumerate(methods)}


def short(value: Any) -> str:
    """Return a setting's value as a message shows it."""
    text = "not set" if value is None else repr(value)
    return text if len(text) <= LONGEST_VALUE else text[: LONGEST_VALUE - 3] + "..."
