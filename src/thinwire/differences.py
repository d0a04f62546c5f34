"""Where two sets of settings differ."""

from collections.abc import Iterator
from typing import Any


def differences(ours: Any, theirs: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key at which two JSON values differ, with its two values."""
    if isinstance(ours, list) and isinstance(theirs, list) and key == "method":
        ours, theirs = by_place(ours), by_place(theirs)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in ours | theirs:
            yield from differences(ours.get(name), theirs.get(name), f"{key}.{name}".lstrip("."))
    elif ours != theirs:
        yield key, ours, theirs


def by_place(methods: list[Any]) -> dict[str, Any]:
    return {str(place): method for place, method in enumerate(methods)}


def short(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
