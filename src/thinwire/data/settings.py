"""The `[data]` table of an experiment file."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from thinwire.data.named import NAMED_SETS
from thinwire.data.partitions import parse_partition
from thinwire.data.samples import column_key
from thinwire.plugins import is_plugin


class DataSettings(BaseModel):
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
    # Tables and .npz files
    label: str | None = None
    site: str | None = None
    ignore: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    columns: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    missing: Literal["refuse", "drop", "fill"] = "refuse"
    # LIBSVM files
    features: int | None = Field(default=None, ge=1, lt=2**31)
    index_base: Literal[0, 1] | None = None
    # FILE.py:FUNCTION
    classes: Annotated[int, Field(ge=2, le=10**7)] | Annotated[tuple[str, ...], Field(min_length=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _sites_are_agents(cls, values: Any) -> Any:
        return {"partition": "by-user", **values} if isinstance(values, dict) and values.get("site") else values

    @field_validator("source", "test")
    @classmethod
    def _names_in_lower_case(cls, value: str | None) -> str | None:
        return value.lower() if value and value.lower().removesuffix(".t") in NAMED_SETS else value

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
        if names and len({column_key(name) for name in names} - {""}) < len(names):
            raise ValueError("a name is empty or repeated. Give each column its own")
        return names

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"unknown encoding {value!r}. Use a name such as 'utf-8', 'utf-16' or 'cp1252'") from None

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        function = is_plugin(self.source)
        if self.test and self.test_share:
            raise ValueError("data.test and data.test_share both give a test set. Remove one")
        if self.test and is_plugin(self.test) != function:
            raise ValueError("data.source and data.test must both be FILE.py:FUNCTION, or neither")
        if self.standardize and function:
            raise ValueError("data.standardize does not apply to FILE.py:FUNCTION. Scale the inputs in the Dataset")
        if self.classes and not function:
            raise ValueError("data.classes applies to FILE.py:FUNCTION only; a file's labels give its classes")
        if function and (self.label_map or self.columns or self.missing != "refuse"):
            raise ValueError("data.label_map, data.columns and data.missing apply to files, not to FILE.py:FUNCTION")
        if self.task == "regression" and self.partition.startswith("dirichlet"):
            raise ValueError("dirichlet shares out classes, and regression has none. Use by-class to sort by target")
        return self
