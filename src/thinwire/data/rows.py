"""What `load_data` returns: `Data`, with the `Rows` of the local agents and the `Schema` that all agents share."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from thinwire.data.dictionary import Entry
from thinwire.data.samples import column_key

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from torch.utils.data import Dataset

RULES = 2
"""The version of the rules by which files become a `Schema`. A resumed run keeps those with which it began."""
FIRST_RULES = 1
"""The rules of thinwire 0.2. Each spelling is a category, each site sends its sums, and sites are not compared."""

Gather = Callable[[Any], list[Any]]
"""Sends one JSON value to every process, and returns the values of all of them in rank order."""


def alone(value: Any) -> list[Any]:
    """Gather among one process: the `Gather` of a process that has no peers."""
    return [value]


def gather_lists(gather: Gather, items: list[Any]) -> list[Any]:
    """Gather every process's items into one list. Items that are one per agent come out in agent order."""
    return [item for block in gather(items) for item in block]


@dataclass(frozen=True)
class Rows:
    """The rows of the local agents, agent after agent."""

    inputs: np.ndarray | csr_array  # [rows, *input_shape]
    targets: np.ndarray  # int64 positions in `Schema.classes`, or float64 for regression
    sizes: np.ndarray  # the number of rows of each agent


@dataclass(frozen=True)
class Schema:
    """What a model's inputs and outputs stand for. All agents agree on it, and it is saved with the model.

    It is all that the `Encoder` learns, so it says how to prepare new rows for the trained model.
    """

    input_shape: tuple[int, ...]
    classes: tuple[str, ...] | None = None  # None for regression
    pixel_scale: tuple[float, float] | None = None  # (a, b): a uint8 input p means a * p + b
    label: str | None = None  # the label column of a table
    columns: tuple[str, ...] | None = None  # the other columns, in the order of the inputs
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)  # a text column is one input per category
    index_base: int | None = None  # the LIBSVM index of the first input
    mean: tuple[float, ...] | None = None  # standardised inputs are (x - mean) / scale
    scale: tuple[float, ...] | None = None
    sites: tuple[str, ...] | None = None
    """Under `by-user`, the values of the agent column, in the order in which they are dealt out to the agents."""
    fill: dict[str, float | str] = field(default_factory=dict)  # what takes the place of a column's missing values
    dictionary: dict[str, Entry] = field(default_factory=dict)  # the entries of `columns`, under those names
    has_other: bool = False  # whether text columns have an input for unnamed values, unless the dictionary lists theirs
    rules: int = RULES

    def places(self) -> dict[str, slice]:
        """Return where each column of a table lies among the inputs."""
        places = {}
        start = 0
        for name in self.columns or ():
            width = len(self.categories[name]) if name in self.categories else 1
            places[name] = slice(start, start + width)
            start += width
        return places

    def is_described(self, column: str) -> bool:
        """Whether the dictionary gives the column's range or its categories."""
        return column in self.dictionary and self.dictionary[column].is_complete

    def categories_of(self, column: str) -> tuple[str, ...] | None:
        """Return the categories of a column whose name may be spelt otherwise, or None if it has none."""
        for name, categories in self.categories.items():
            if column_key(name) == column_key(column):
                return categories
        return None

    def means_the_same(self, other: Schema) -> bool:
        """Whether a model's inputs and outputs stand for the same under both."""
        return replace(self, label=other.label, sites=other.sites, rules=other.rules) == other

    def to_json(self) -> dict[str, Any]:
        """Return the schema as it is saved, with lists in place of tuples."""
        dictionary = {name: entry.model_dump(exclude_defaults=True) for name, entry in self.dictionary.items()}
        return json.loads(json.dumps(asdict(self) | {"dictionary": dictionary}))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        """Read what `to_json` gave."""
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        values["categories"] = {name: tuple(texts) for name, texts in saved["categories"].items()}
        values["dictionary"] = {name: Entry(**entry) for name, entry in saved["dictionary"].items()}
        return cls(**values)


@dataclass(frozen=True)
class Data:
    """This process's part of the data."""

    agents: int  # over all processes
    train: Rows | list[Dataset]
    test: Rows | list[Dataset] | None
    shared_test: bool  # one test set for all, or else one shard (perhaps empty) per local agent
    schema: Schema
    counted_rows: np.ndarray | None = None  # the training rows of the agents' own files, as the others are told
