"""Records the settings that `Method.prepare` works out, and puts them back later.

A resumed run must keep the values that it started with, even if the rules for them have changed since. A site that
joins a run later must take the values that the others have.
"""

from typing import Any, TypeVar

from pydantic import TypeAdapter

from thinwire.methods.base import Method
from thinwire.methods.schedule import Schedule

M = TypeVar("M", bound=Method)


def automatic_values(given: Method, prepared: Method) -> dict[str, Any]:
    """Return, as JSON, the numbers, words and schedules that `prepared` has where `given` has "auto" or None."""
    values = prepared.model_dump(mode="json")
    return {key: values[key] for key in _automatic_keys(given) if _can_be_pinned(getattr(prepared, key))}


def pinned(method: M, saved: dict[str, Any]) -> M:
    """Return a copy of an unprepared method, with its automatic settings set to earlier `automatic_values`."""
    values = {}
    for key in _automatic_keys(method):
        if key in saved:
            annotation: Any = type(method).model_fields[key].annotation
            values[key] = TypeAdapter(annotation).validate_python(saved[key])
    return method.model_copy(update=values)


def _automatic_keys(method: Method) -> list[str]:
    """Return the names of the settings that the user has left for `prepare` to fill in."""
    settings = method.model_dump(mode="json", exclude={"label", "steps"})
    return [key for key, value in settings.items() if value in (None, "auto")]


def _can_be_pinned(value: Any) -> bool:
    """Whether a value is settled, and can be rebuilt from its JSON. A subclass of `Schedule` cannot be."""
    if isinstance(value, int | float | str):
        return value != "auto"
    return type(value) is Schedule
