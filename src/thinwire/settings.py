"""The base of all settings: frozen, checked on creation, and refused in plain words."""

from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from thinwire.errors import InputError, unknown


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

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
        choices = {key: _choices(field.annotation) for key, field in cls.model_fields.items()}
        return {
            key: value.lower() if isinstance(value, str) and value.lower() in choices.get(key, ()) else value
            for key, value in settings.items()
        }

    @model_validator(mode="before")
    @classmethod
    def _numpy_as_python(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        untyped = {key for key, field in cls.model_fields.items() if field.annotation is Any}
        return {key: value if key in untyped else _from_numpy(value) for key, value in settings.items()}


def _from_numpy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_from_numpy, value))
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _choices(annotation: Any) -> list[Any]:
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [choice for part in parts for choice in _choices(part)]


def explain(error: ValidationError, model: type[BaseModel], table: str = "") -> InputError:
    """The first fault, named by its key. Unknown keys come first, as a misspelt key also shows up as a missing one."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    fault = faults[0]
    name = str(fault["loc"][0]) if fault["loc"] else ""
    key = table + name
    if fault["type"] == "extra_forbidden":
        return unknown("key", key, (table + valid for valid in model.model_fields))
    if fault["type"] == "missing":
        return InputError(f"{key} is missing, and has no default")
    if fault["type"] == "value_error":
        return InputError(f"{key}: " * bool(name) + str(fault["ctx"]["error"]))
    alike = [other for other in faults if other["loc"][:1] == fault["loc"][:1]]
    # A value that is out of range has one of the key's types, so to name the others would only confuse.
    if any(other["type"].startswith(("greater", "less")) for other in alike):
        alike = [other for other in alike if not other["type"].endswith("_type")]
    fault, wishes = alike[0], dict.fromkeys(other["msg"] for other in alike)
    wanted = " or ".join(wish.removeprefix("Input should be ") for wish in wishes)
    verb = " must be" if fault["msg"].startswith("Input should be ") else ":"
    return InputError(f"{key}{verb} {wanted}, not {fault['input']!r}")
