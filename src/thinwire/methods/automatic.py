"""Reads and fixes the settings that `Method.prepare` works out.

A resumed run keeps their values, whatever the rules have become. So does a site that joins a run later.
"""

from typing import Any, TypeVar

from pydantic import TypeAdapter

from thinwire.methods.base import Method
from thinwire.methods.schedule import Schedule

M = TypeVar("M", bound=Method)


def automatic_values(given: Method, prepared: Method) -> dict[str, Any]:
    """Return, as JSON, the numbers, words and schedules that `prepared` has where `given` has "auto" or None."""
    values = prepared.model_dump(mode="json")
    return {key: values[key] for key in _left_open(given) if _can_be_pinned(getattr(prepared, key))}


def pinned(method: M, saved: dict[str, Any]) -> M:
    """Return the unprepared method, with earlier `automatic_values` for the settings that it leaves open."""
    kinds: dict[str, Any] = {key: field.annotation for key, field in type(method).model_fields.items()}
    values = {key: TypeAdapter(kinds[key]).validate_python(saved[key]) for key in _left_open(method) if key in saved}
    return method.model_copy(update=values)


def _left_open(method: Method) -> list[str]:
    settings = method.model_dump(mode="json", exclude={"label", "steps"})
    return [key for key, value in settings.items() if value in (None, "auto")]


def _can_be_pinned(value: Any) -> bool:
    return type(value) is Schedule or (isinstance(value, int | float | str) and value != "auto")
