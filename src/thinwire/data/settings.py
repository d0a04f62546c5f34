"""The `[data]` table of an experiment file."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from thinwire.data.dictionary import Code, Entry
from thinwire.data.named_sets import NAMED_SETS
from thinwire.data.partitions import parse_partition
from thinwire.data.samples import column_key
from thinwire.plugins import is_plugin
from thinwire.settings import explain

AGENT = "{agent}"
SITE = "{site}"


def is_own(pattern: str) -> bool:
    """Whether a path names another file for each agent."""
    return AGENT in pattern or SITE in pattern


def path_of(pattern: str, agent: int, site: str | None) -> str:
    """Put an agent's number and its site's name into a path."""
    return pattern.replace(AGENT, str(agent)).replace(SITE, site or SITE)


class DataSettings(BaseModel):
    """Where the rows come from, how they are read, and how agents share them. `docs/data.md` explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str = Field(min_length=1)
    agents: int | None = Field(default=None, ge=1, strict=True)
    partition: str = "iid"
    seed: int | None = Field(default=None, ge=0)
    test: str | None = None
    test_share: float = Field(default=0.0, ge=0, lt=1)
    task: Literal["classification", "regression"] = "classification"
    standardize: bool = False
    encoding: str | None = None
    label_map: dict[str, str | int | FiniteFloat] = {}
    classes: Annotated[int, Field(ge=2, le=10**7)] | Annotated[tuple[Code, ...], Field(min_length=2)] | None = None
    min_rows: int = Field(default=5, ge=1, strict=True)
    # Tables and .npz files
    label: str | None = None
    site: str | None = None  # the agent column, which says whose each row is
    ignore: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    columns: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    missing: Literal["refuse", "drop", "fill"] = "refuse"
    dictionary: dict[str, Entry] = {}
    # LIBSVM files
    features: int | None = Field(default=None, ge=1, lt=2**31)
    index_base: Literal[0, 1] | None = None

    _is_private: bool = PrivateAttr(False)

    @property
    def is_private(self) -> bool:
        """Whether the rules of `private.py` apply. That is no key of `[data]`, but follows from `[privacy]`."""
        return self._is_private

    def under_privacy(self) -> Self:
        private = self.model_copy()
        private._is_private = True
        return private

    @property
    def has_own_source(self) -> bool:
        """Whether each agent has its own training file."""
        return is_own(self.source)

    @property
    def has_own_files(self) -> bool:
        """Whether each agent has its own training or test file, so that facts about them must travel."""
        return self.has_own_source or is_own(self.test or "")

    @property
    def named_columns(self) -> dict[str, str]:
        """The columns that a table is expected to have, each with the key that names it."""
        return (
            dict.fromkeys(self.dictionary, "dictionary")
            | dict.fromkeys(self.text_columns, "text_columns")
            | dict.fromkeys(self.ignore, "ignore")
        )

    @model_validator(mode="before")
    @classmethod
    def _agent_column_implies_by_user(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("site"):
            return {"partition": "by-user", **values}
        return values

    @field_validator("source", "test")
    @classmethod
    def _names_in_lower_case(cls, value: str | None) -> str | None:
        if value and value.lower().removesuffix(".t") in NAMED_SETS:
            return value.lower()
        return value  # a path keeps its letter case

    @field_validator("task", "partition", "missing", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, value: str) -> str:
        parse_partition(value)
        return value

    @field_validator("columns")
    @classmethod
    def _distinct_columns(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        distinct = {column_key(name) for name in names or ()} - {""}
        if names and len(distinct) < len(names):
            raise ValueError("a name is empty or repeated. Give each column its own")
        return names

    @field_validator("classes")
    @classmethod
    def _distinct_classes(cls, classes: int | tuple[str, ...] | None) -> int | tuple[str, ...] | None:
        if isinstance(classes, tuple) and len(set(classes)) < len(classes):
            raise ValueError("a class is listed twice. Remove one")
        return classes

    @field_validator("dictionary", mode="before")
    @classmethod
    def _readable_entries(cls, given: Any) -> Any:
        """Validate each entry here, so that an error names its column in plain words."""
        if not isinstance(given, dict):
            return given
        if len({column_key(str(name)) for name in given}) < len(given):
            raise ValueError("a column has two entries. Remove one")
        entries = {}
        for name, entry in given.items():
            if not isinstance(entry, dict | Entry):
                raise ValueError(f"the entry of {name!r} must be a table, as in {{ range = [0, 120] }}")
            try:
                entries[name] = Entry.model_validate(entry)
            except ValidationError as error:
                raise ValueError(f"in the entry of {name!r}, {explain(error, Entry)}") from None
        return entries

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"unknown encoding {value!r}. Use a name such as 'utf-8', 'utf-16' or 'cp1252'") from None

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        is_function = is_plugin(self.source)
        if self.test and self.test_share:
            raise ValueError("data.test and data.test_share both give a test set. Remove one")
        if self.test and is_plugin(self.test) != is_function:
            raise ValueError("data.source and data.test must both be FILE.py:FUNCTION, or neither")
        if self.standardize and is_function:
            raise ValueError("data.standardize does not apply to FILE.py:FUNCTION. Scale the inputs in the Dataset")
        if self.classes and self.task == "regression" and not is_function:
            raise ValueError("regression has no classes. Remove data.classes")
        if is_function and (self.label_map or self.columns or self.dictionary or self.missing != "refuse"):
            raise ValueError(
                "data.label_map, data.columns, data.dictionary and data.missing apply to files, not to FILE.py:FUNCTION"
            )
        as_text = set(map(column_key, self.text_columns))
        for name, entry in self.dictionary.items():
            if entry.range and column_key(name) in as_text:
                raise ValueError(f"the column {name!r} has a range, but is in data.text_columns. Remove one")
        if self.task == "regression" and self.partition.startswith("dirichlet"):
            raise ValueError("dirichlet shares out classes, and regression has none. Use by-class to sort by target")
        return self
