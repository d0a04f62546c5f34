"""The base of all settings: frozen, checked on creation, and refused in plain words."""

from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from thinwire.errors import InputError, unknown

SHOULD_BE = "Input should be "
"""How most of pydantic's messages begin."""


class Settings(BaseModel):
    """A pydantic model that raises `InputError`, and takes choices in any letter case and numbers from NumPy."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True)

    _table: ClassVar[str] = ""
    """What messages put before a key, such as "model."."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explain(error, type(self), self._table) from None

    @model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        settings = dict(settings)
        for key, field in cls.model_fields.items():
            value = settings.get(key)
            if isinstance(value, str) and value.lower() in _choices(field.annotation):
                settings[key] = value.lower()
        return settings

    @model_validator(mode="before")
    @classmethod
    def _numpy_as_python(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        untyped = {key for key, field in cls.model_fields.items() if field.annotation is Any}
        return {key: value if key in untyped else _from_numpy(value) for key, value in settings.items()}


def _from_numpy(value: Any) -> Any:
    """Turn NumPy's numbers and arrays into Python's, also within lists. NumPy itself is slow to import."""
    if type(value) in (list, tuple):
        return type(value)(map(_from_numpy, value))
    is_from_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    return value.tolist() if is_from_numpy else value


def _choices(annotation: Any) -> list[Any]:
    """Return the values of every `Literal` within a type."""
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [choice for part in parts for choice in _choices(part)]


def explain(error: ValidationError, model: type[BaseModel], table: str = "") -> InputError:
    """Put pydantic's first fault into plain words, with its key.

    An unknown key comes before all else, as a misspelt key also shows up as a missing one.
    """
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    first = faults[0]
    name = str(first["loc"][0]) if first["loc"] else ""
    key = table + name
    if first["type"] == "extra_forbidden":
        return unknown("key", key, (table + valid for valid in model.model_fields))
    if first["type"] == "missing":
        return InputError(f"{key} is missing, and has no default")
    if first["type"] == "value_error":
        cause = str(first["ctx"]["error"])
        return InputError(f"{key}: {cause}" if name else cause)
    return _explain_wrong_value(key, [fault for fault in faults if fault["loc"][:1] == first["loc"][:1]])


def _explain_wrong_value(key: str, faults: list[ErrorDetails]) -> InputError:
    """Say what a key must be. It has a fault for each type that it could have."""
    # A value that is out of range has one of the key's types, so to name the others would only confuse.
    if any(fault["type"].startswith(("greater", "less")) for fault in faults):
        faults = [fault for fault in faults if not fault["type"].endswith("_type")]
    messages = list(dict.fromkeys(fault["msg"] for fault in faults))
    wanted = " or ".join(message.removeprefix(SHOULD_BE) for message in messages)
    start = f"{key} must be" if messages[0].startswith(SHOULD_BE) else f"{key}:"
    return InputError(f"{start} {wanted}, not {faults[0]['input']!r}")
