"""Step sizes that may change over a run."""

import re
from bisect import bisect_right
from numbers import Real
from typing import Annotated, Any

from pydantic import AfterValidator, Field, StrictInt, model_serializer, model_validator
from pydantic_core import to_jsonable_python

from thinwire.errors import InputError
from thinwire.settings import Settings


class Schedule(Settings):
    """`value`, reached linearly over `warmup` steps, and multiplied by `decay` at each step in `decay_at`.

    Wherever a schedule is wanted, a number or a dict of these keys will do. Call it with the step for its value.
    """

    value: float = Field(gt=0, strict=True)
    warmup: StrictInt = Field(default=0, ge=0)
    decay_at: Annotated[tuple[StrictInt, ...], AfterValidator(lambda steps: tuple(sorted(steps)))] = ()
    decay: float = Field(default=0.1, gt=0, le=1)

    def __call__(self, t: int) -> float:
        return self.value * self.factor(t)

    def factor(self, t: int) -> float:
        warm = min(1.0, max(t, 1) / self.warmup) if self.warmup else 1.0
        return warm * self.decay ** bisect_right(self.decay_at, t)

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        if isinstance(given, dict | Schedule):
            return given
        if not isinstance(given, Real) or isinstance(given, bool) or not 0 < float(given) < float("inf"):
            raise InputError(
                f"must be a number above 0, or a schedule such as {{ value = 0.1, warmup = 50 }}, not {given!r}"
            )
        return {"value": float(given)}

    @model_serializer(mode="wrap")
    def _as_number(self, serialize: Any) -> Any:
        if isinstance(self, Auto):
            return "auto"
        if type(self) is not Schedule:
            return {"class": type(self).__name__, **to_jsonable_python(dict(self), fallback=_in_words)}
        return serialize(self) if self.warmup or self.decay_at else self.value


def base_value(setting: Any) -> Any:
    """A schedule's `value`. Any other setting is its own."""
    return setting.value if isinstance(setting, Schedule) else setting


def _in_words(value: Any) -> Any:
    """A subclass's setting that JSON lacks. Addresses are left out, as they differ between processes."""
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))


def _at_most_one(schedule: Schedule) -> Schedule:
    if schedule.value > 1:
        raise InputError(f"must be above 0 and at most 1, not {schedule.value}")
    return schedule


Share = Annotated[Schedule, AfterValidator(_at_most_one)]
"""A schedule within (0, 1]."""


class Auto(Schedule):
    """Stands for a value that `Method.prepare` works out."""

    value: float = 1.0
