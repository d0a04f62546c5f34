"""The data dictionary: what the sites have agreed about a column before anyone reads a table."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from thinwire.data.samples import column_key


def _as_text(value: Any) -> Any:
    """Spell a code as a table would. In TOML it may also be a number, `true` or `false`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    return value.strip() if isinstance(value, str) else value


Code = Annotated[str, BeforeValidator(_as_text)]
"""A value of a column or a class, as the settings name it."""


class Entry(BaseModel):
    """What the dictionary says of one column."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    range: tuple[FiniteFloat, FiniteFloat] | None = None  # numbers are clipped to it, and scaled to [-1, 1]
    categories: Annotated[tuple[Code, ...], Field(min_length=1)] | None = None  # one input for each
    missing: tuple[Code, ...] = ()  # further codes for a gap
    map: dict[Code, Code] = {}  # other spellings, which are replaced before the keys above apply

    @property
    def is_complete(self) -> bool:
        """Whether it settles the column's inputs, so that a site need say nothing about its values."""
        return self.range is not None or self.categories is not None

    @property
    def middle(self) -> float:
        """The middle of the range, which fills a gap."""
        assert self.range
        lowest, highest = self.range
        return lowest / 2 + highest / 2

    @field_validator("range", mode="before")
    @classmethod
    def _two_ends(cls, given: Any) -> Any:
        is_pair = isinstance(given, list | tuple) and len(given) == 2
        if given is not None and not is_pair:
            raise ValueError("give its two ends, as in [0, 120]")
        return given

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.range and self.categories:
            raise ValueError("range is for numbers and categories for codes. Remove one")
        if self.range and not 0 < self.range[1] - self.range[0] < math.inf:
            raise ValueError("range must be [lowest, highest], with the lower one first")
        if self.categories and len(set(self.categories)) < len(self.categories):
            raise ValueError("a category is listed twice. Remove one")
        if both := sorted(set(self.categories or ()) & set(self.missing)):
            raise ValueError(f"{both[0]!r} is listed both in categories and in missing. Remove one")
        return self


def entries_for(columns: Iterable[str], dictionary: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the entries of those columns that have one, under the names that the columns have here."""
    by_key = {column_key(name): entry for name, entry in dictionary.items()}
    return {name: by_key[column_key(name)] for name in columns if column_key(name) in by_key}
