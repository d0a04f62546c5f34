"""`Schedule`: a step size, or another positive setting, that may change over a run."""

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
"""The keys that stored format 1 had, which are always saved.

The others are left out at their defaults, so that the settings of a run in that format still compare equal.
"""


class Schedule(Settings):
    """A setting that changes over a run, such as a step size that warms up and then decays.

    Wherever a schedule is wanted, a number or a dict of its keys will do. Call it with the step for its value, which is
    `value` times each of these factors whose keys are given:

        min(1, t / warmup)                      a linear warm-up
        (warmup / t) ** decay_power             after the warm-up; t ** -decay_power if there is none
        half a cosine from 1 to cosine_to       from the end of the warm-up to the step cosine_until, and flat after it
        decay ** n                              once n of the steps in decay_at have been reached

    Example:
        >>> schedule = Schedule(value=2.0, warmup=4, decay_at=[10], decay=0.25)
        >>> [schedule(t) for t in (1, 2, 4, 9, 10)]
        [0.5, 1.0, 2.0, 2.0, 0.5]
        >>> DSGD(lr={"value": 0.1, "cosine_until": 100}).lr(50)
        0.05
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
        """Return what `value` is multiplied by at step `t`. Step 0, which `init` may ask for, warms up as step 1."""
        factor = 1.0
        if self.warmup:
            factor = min(1.0, max(t, 1) / self.warmup)
        if self.decay_power:
            start = max(self.warmup, 1)
            factor *= (start / max(t, start)) ** self.decay_power
        if self.cosine_until and t > self.warmup:
            progress = min(1.0, (t - self.warmup) / (self.cosine_until - self.warmup))
            factor *= self.cosine_to + (1 - self.cosine_to) * (1 + math.cos(math.pi * progress)) / 2
        decays_reached = bisect_right(self.decay_at, t)
        return factor * self.decay**decays_reached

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
        is_number = isinstance(given, Real) and not isinstance(given, bool)
        if not is_number or not 0 < float(given) < math.inf:
            raise InputError(
                f"must be a number above 0, or a schedule such as {{ value = 0.1, warmup = 50 }}, not {given!r}"
            )
        return {"value": float(given)}

    @model_serializer
    def _to_json(self) -> Any:
        """Return the shortest form that says it all: "auto", a number for a constant, or else a dict."""
        if isinstance(self, Auto):
            return "auto"
        unused = [key for key in Schedule.model_fields if key not in FIRST_KEYS and not getattr(self, key)]
        used = {key: value for key, value in self if key not in unused}
        keys = to_jsonable_python(used, fallback=_describe)
        if type(self) is not Schedule:
            return {"class": type(self).__name__, **keys}
        changes = self.warmup or self.decay_at or self.decay_power or self.cosine_until
        return keys if changes else self.value


def base_value(setting: Any) -> Any:
    """Return a schedule's `value`, and any other setting as it is."""
    return setting.value if isinstance(setting, Schedule) else setting


def _describe(value: Any) -> Any:
    """Return a stand-in for a subclass's setting that JSON cannot hold, such as an array or a function."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return re.sub(r" at 0x\w+", "", repr(value))  # memory addresses differ between processes


def _at_most_one(schedule: Schedule) -> Schedule:
    if schedule.value > 1:
        raise InputError(f"must be above 0 and at most 1, not {schedule.value}")
    return schedule


Share = Annotated[Schedule, AfterValidator(_at_most_one)]
"""A schedule within (0, 1]."""


class Auto(Schedule):
    """The default of a schedule that the user has left out. `Method.prepare` replaces it with a real one."""

    value: float = 1.0
