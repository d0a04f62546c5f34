"""Checks the tables `[model]`, `[network]` and `[report]` of an experiment file. `docs/experiments.md` has the keys.

`[data]` belongs to `thinwire.data`, the top-level keys to `training/settings.py`, and a `[[method]]` to its class.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from thinwire.errors import InputError, unknown
from thinwire.graphs.conditions import Conditions, Steps
from thinwire.objectives.models import MODELS
from thinwire.objectives.problem import metrics_by_column
from thinwire.plugins import is_plugin
from thinwire.report import Link, Target
from thinwire.settings import Settings
from thinwire.sites.options import Patience

Weight = Annotated[float, Field(ge=0)]


class ModelSettings(Settings):
    _table = "model."

    name: str
    loss: str | None = None
    l2: float = Field(default=0.0, ge=0)
    nonconvex: float = Field(default=0.0, ge=0)
    init: Literal["default", "unit"] | str = "default"
    weighting: Literal["equal", "size"] = "equal"
    class_weight: Literal["balanced"] | dict[str, Weight] | tuple[Weight, ...] | None = None
    metrics: tuple[str, ...] = ()
    positive: str | int | None = None
    optimum: Literal["solve"] | str | tuple[float, ...] | None = None

    @field_validator("metrics", mode="before")
    @classmethod
    def _known_metrics(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        return tuple(metrics_by_column([str(name) for name in names]))

    @model_validator(mode="after")
    def _known_names(self) -> Self:
        if not is_plugin(self.name) and self.name.lower() not in MODELS:
            raise unknown("model", self.name, [*MODELS, "FILE.py:FUNCTION"])
        if self.loss and not is_plugin(self.loss):
            raise InputError(f"model.loss must name a function as FILE.py:FUNCTION, not {self.loss!r}")
        return self


class NetworkSettings(Conditions):
    _table = "network."

    topology: str | list[list[float]] | None = None
    weights: Literal["metropolis", "fastest"] = "metropolis"
    patience: Patience | None = None
    lag: Steps | None = None
    refuse_wild: StrictBool | None = None

    @property
    def conditions(self) -> Conditions:
        """The conditions to simulate. The lag of sites is simulated as a delay on every link."""
        if self.lag and self.delay:
            raise InputError("network.lag and network.delay both say how long a round takes. Remove one")
        return self.model_copy(update={"delay": self.lag}) if self.lag else self


class ReportSettings(Settings):
    _table = "report."

    target: str | None = None
    bandwidth: str | None = None
    latency: str | None = None
    best: str | None = None

    @model_validator(mode="after")
    def _readable(self) -> Self:
        if self.target:
            Target.parse(self.target)
        if self.latency and not self.bandwidth:
            raise InputError("report.latency needs report.bandwidth too")
        if self.bandwidth:
            Link.parse(self.bandwidth, self.latency)
        return self
