"""`summary.json`: the settings of a job, its data and graph, and how each run ended.

Users get it as a plain dict. The schema here has the parts whose shape thinwire relies on when it reads one back.
Other keys may hold anything. `training/summary.py` fills it in.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, StrictFloat, StrictInt, ValidationError

from thinwire.errors import InputError
from thinwire.store.layout import SUMMARY
from thinwire.store.reading import NewerFormatError, damaged, read_bytes, require_known_format

FORMAT = 1

Summary = dict[str, Any]


Score = StrictFloat | tuple[StrictFloat, StrictFloat]
"""A metric's value, or under `NAME_interval` the ends of its 95% interval."""


class SiteScores(BaseModel, extra="allow"):
    """The final model's metrics on one agent's rows, by name."""

    __pydantic_extra__: dict[str, Score]
    agent: StrictInt
    site: str | None = None


class Assessment(BaseModel):
    """A closer look at a run's final model. See `metrics/assessment.py`."""

    rows: str = ""
    labels: StrictInt = 0
    right: StrictInt = 0
    commonest: NonNegativeInt = 0
    commonest_labels: StrictInt = 0
    positive: NonNegativeInt = 1
    confusion: list[list[StrictInt]] = []
    sites: list[SiteScores] = []


class Pooled(BaseModel, extra="allow"):
    """The final model's metrics over all sites' rows, by column. See `metrics/pooled.py`."""

    __pydantic_extra__: dict[str, Score]
    sites: list[str] = []
    assessment: Assessment | None = None


class Spent(BaseModel):
    """What one agent has spent of its privacy budget by the end of a run."""

    epsilon: float = Field(ge=0, allow_inf_nan=False)
    delta: StrictFloat
    noise_multiplier: StrictFloat
    sample_rate: StrictFloat
    queries: StrictInt
    is_private: bool


class RunEntry(BaseModel):
    privacy: list[Spent] | None = None
    status: str | None = None
    pooled: Pooled | None = None
    assessment: Assessment | None = None
    notes: list[str] | None = None


class MethodEntry(BaseModel):
    name: str | None = None
    settings: dict[str, Any] | None = None
    runs: list[RunEntry] | None = None


class DataEntry(BaseModel):
    agents: NonNegativeInt | None = None
    parameters: NonNegativeInt | None = None
    sizes: list[NonNegativeInt] | None = None
    classes: list[Any] | None = None
    sites: list[str] | None = None
    class_counts: list[list[NonNegativeFloat]] | None = None


class EventEntry(BaseModel):
    step: StrictInt
    what: str


class NetworkEntry(BaseModel):
    links: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None
    spectral_gap: float | None = None
    events: list[EventEntry] | None = None


class VerdictEntry(BaseModel):
    """Whether one of a paper's claims held in its reproduction."""

    claim: str
    measured: str
    holds: bool | None


class TableEntry(BaseModel):
    title: str
    header: list[str]
    rows: list[list[str]]


class ConditionsEntry(BaseModel):
    turns: str | list[Any] | None = None
    link_up: StrictFloat = 1
    awake: StrictFloat | list[StrictFloat] = 1
    lag: StrictInt | None = None
    delay: StrictInt | list[tuple[int, int, StrictInt]] = 0


class SweepEntry(BaseModel):
    """Which of a sweep's cases this folder holds."""

    place: StrictInt
    name: str


class PrivacyEntry(BaseModel):
    epsilon: StrictFloat
    delta: StrictFloat
    repeatable: bool


class SettingsEntry(BaseModel):
    privacy: PrivacyEntry | None = None
    sweep: SweepEntry | None = None
    seeds: list[int] | None = None
    data: dict[str, Any] | None = None
    report: dict[str, str | None] | None = None
    network: ConditionsEntry | None = None
    conditions: ConditionsEntry | None = None


class SummarySchema(BaseModel):
    methods: dict[str, MethodEntry]
    folder: str | None = None
    settings: SettingsEntry | None = None
    built_in_columns: list[str] | None = None
    versions: dict[str, Any] | None = None
    data: DataEntry | None = None
    network: NetworkEntry | None = None
    verdicts: list[VerdictEntry] | None = None
    comparison: TableEntry | None = None


def encode_summary(summary: Summary) -> bytes:
    return (json.dumps(summary, indent=1) + "\n").encode()


def read_summary(folder: Path) -> Summary:
    """Return a folder's summary, or raise an `InputError` that says what is wrong with it."""
    path = folder / SUMMARY
    content = read_bytes(path)
    try:
        summary = json.loads(content)
    except ValueError as error:
        raise damaged(path, error) from None
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise damaged(path, "it states no format")
    require_known_format(path, summary["format"], FORMAT)
    try:
        SummarySchema.model_validate(summary)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise damaged(path, f"{key} is missing or has the wrong type") from None
    return summary


def find_summary(folder: Path) -> Summary:
    """Return a folder's summary, or an empty dict if it has none that is whole. A newer format is still refused."""
    try:
        return read_summary(folder)
    except NewerFormatError:
        raise
    except InputError:
        return {}
