"""Step sizes that may change over a run."""

import math
import re
from bisect import bisect_right
from numbers import Real
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StrictInt, model_serializer, model_validator
from pydantic_core import to_jsonable_python

from thinwire.errors import InputError
from thinwire.settings import Settings

FIRST_KEYS = ("value", "warmup", "decay_at", "decay")
"""Always saved. The others are left out at their defaults, so that format 1's runs still compare equal."""


class Schedule(Settings):
    """`value`, reached linearly over `warmup` steps, and then multiplied by each of these that is given:

    - `decay` at each step in `decay_at`;
    - `(warmup / t) ** decay_power`, or `t ** -decay_power` without a warm-up;
    - half a cosine, which falls from 1 to `cosine_to` at the step `cosine_until`, and stays there.

    Wherever a schedule is wanted, a number or a dict of these keys will do. Call it with the step for its value.
    """

    value: float = Field(gt=0, strict=True)
    warmup: StrictInt = Field(default=0, ge=0)
    decay_at: Annotated[tuple[StrictInt, ...], AfterValidator(lambda steps: tuple(sorted(steps)))] = ()
    decay: float = Field(default=0.1, gt=0, le=1)
    decay_power: float = Field(default=0.0, ge=0)
    cosine_until: StrictInt | None = None
    cosine_to: float = Field(default=0.0, ge=0, le=1)

    def __call__(self, t: int) -> float:
        return self.value * self.factor(t)

    def factor(self, t: int) -> float:
        factor = min(1.0, max(t, 1) / self.warmup) if self.warmup else 1.0
        if self.decay_power:
            factor *= (max(self.warmup, 1) / max(t, self.warmup, 1)) ** self.decay_power
        if self.cosine_until and t > self.warmup:
            progress = min(1.0, (t - self.warmup) / (self.cosine_until - self.warmup))
            factor *= self.cosine_to + (1 - self.cosine_to) * (1 + math.cos(math.pi * progress)) / 2
        return factor * self.decay ** bisect_right(self.decay_at, t)

    @model_validator(mode="after")
    def _cosine_follows_warmup(self) -> Self:
        if self.cosine_until is not None and self.cosine_until <= self.warmup:
            raise InputError(f"cosine_until must be a step after the warm-up, so above {self.warmup}")
        if self.cosine_to and self.cosine_until is None:
            raise InputError("cosine_to needs cosine_until, the step at which the cosine ends")
        return self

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

    @model_serializer
    def _as_number(self) -> Any:
        if isinstance(self, Auto):
            return "auto"
        unused = [key for key in Schedule.model_fields if key not in FIRST_KEYS and not getattr(self, key)]
        keys = to_jsonable_python({key: value for key, value in self if key not in unused}, fallback=_in_words)
        if type(self) is not Schedule:
            return {"class": type(self).__name__, **keys}
        return keys if self.warmup or self.decay_at or self.decay_power or self.cosine_until else self.value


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
