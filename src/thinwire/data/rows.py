"""What `load_data` returns."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from torch.utils.data import Dataset

Gather = Callable[[Any], list[Any]]
"""Sends one JSON value to every process, and returns the values of all of them in rank order."""


def alone(value: Any) -> list[Any]:
    """The `Gather` of a process that has no peers."""
    return [value]


def gather_lists(gather: Gather, items: list[Any]) -> list[Any]:
    """Every process's items in one list. Items that are one per agent come out in agent order."""
    return [item for block in gather(items) for item in block]


@dataclass(frozen=True)
class Rows:
    """The rows of the local agents, agent after agent."""

    inputs: np.ndarray | csr_array  # [rows, *input_shape]
    targets: np.ndarray  # int64 positions in `Schema.classes`, or float64 for regression
    sizes: np.ndarray  # the number of rows of each agent


@dataclass(frozen=True)
class Schema:
    """What all sites agree on. It says how to prepare new rows for the trained model."""

    input_shape: tuple[int, ...]
    classes: tuple[str, ...] | None = None  # None for regression
    pixel_scale: tuple[float, float] | None = None  # (a, b): a uint8 input p means a * p + b
    label: str | None = None  # the label column of a table
    columns: tuple[str, ...] | None = None  # the other columns, in the order of the inputs
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)  # a text column is one input per category
    index_base: int | None = None  # the LIBSVM index of the first input
    mean: tuple[float, ...] | None = None  # standardised inputs are (x - mean) / scale
    scale: tuple[float, ...] | None = None
    sites: tuple[str, ...] | None = None  # the users or sites of `by-user`, in the order of the agents
    fill: dict[str, float | str] = field(default_factory=dict)  # what takes the place of a column's missing values

    def means_the_same(self, other: Schema) -> bool:
        """Whether a model's inputs and outputs stand for the same under both."""
        return replace(self, label=None, sites=None) == replace(other, label=None, sites=None)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        values["categories"] = {name: tuple(texts) for name, texts in saved["categories"].items()}
        return cls(**values)


@dataclass(frozen=True)
class Data:
    """This process's part of the data."""

    agents: int  # over all processes
    train: Rows | list[Dataset]
    test: Rows | list[Dataset] | None
    shared_test: bool  # one test set for all, or else one shard (perhaps empty) per local agent
    schema: Schema
