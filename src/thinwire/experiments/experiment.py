"""A checked experiment: its tables as settings, and its methods as objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field, StrictBool, ValidationError, field_validator, model_validator

from thinwire.compressors import Compressor, make_compressor
from thinwire.data import DataSettings
from thinwire.documents import Table, naming, read_document, tables
from thinwire.errors import InputError, unknown
from thinwire.experiments.document import cases, overridden
from thinwire.experiments.sweeps import swept, swept_cases
from thinwire.graphs.conditions import Conditions, Steps
from thinwire.methods import METHODS
from thinwire.methods.base import Method
from thinwire.methods.roles import USUAL
from thinwire.metrics.columns import columns_with, require_column
from thinwire.objectives.models import MODELS
from thinwire.objectives.problem import metrics_by_column
from thinwire.plugins import is_plugin, load_plugin
from thinwire.report import Link, Target
from thinwire.report.best import ALL, parse_best
from thinwire.report.reading import model_file
from thinwire.settings import Settings, explain
from thinwire.sites.roster import Roster
from thinwire.sites.site import Patience
from thinwire.store.models import SavedModel
from thinwire.training.settings import RunSettings

FORMAT = 1
Weight = Annotated[float, Field(ge=0)]
T = TypeVar("T", bound=BaseModel)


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
        return tuple(metrics_by_column(list(map(str, given if isinstance(given, list | tuple) else [given]))))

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
        """A lag is simulated as a delay on every link."""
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


@dataclass(frozen=True)
class Experiment:
    path: Path
    """The file. Paths in it are relative to its folder."""
    document: Table
    title: str
    settings: RunSettings
    data: DataSettings
    model: ModelSettings
    network: NetworkSettings | None
    report: ReportSettings
    methods: list[Method]
    roster: Roster | None = None
    """The sites file, which then gives the agents and the graph."""
    sweep: dict[str, Any] | None = None
    """Its `place`, `name` and `folder` among the cases, if a sweep made them."""

    @property
    def described(self) -> dict[str, Any]:
        parts = {"data": self.data, "model": self.model, "network": self.network, "report": self.report}
        return {"title": self.title} | parts | ({"sweep": self.sweep} if self.sweep else {})

    @cached_property
    def start(self) -> SavedModel | None:
        """Read once, as the run may go on to replace the file."""
        return None if self.model.init in ("default", "unit") else self._saved("init", '"default", "unit"')

    @cached_property
    def saved_optimum(self) -> SavedModel | None:
        is_path = isinstance(self.model.optimum, str) and self.model.optimum != "solve"
        return self._saved("optimum", '"solve", a list of numbers') if is_path else None

    def _saved(self, key: str, others: str) -> SavedModel:
        path = self.path.parent / Path(getattr(self.model, key)).expanduser()
        if not path.exists():
            raise InputError(f"model.{key} must be {others} or a saved model, and {path} does not exist")
        return SavedModel.read(model_file(path))


def load_experiments(
    path: Path,
    assignments: Sequence[str] = (),
    wanted: Sequence[str] = (),
    lr: float | None = None,
    roster: Roster | None = None,
) -> dict[str, Experiment]:
    """The file's cases by name; a file without any has one, named "". `lr` serves built-in methods that lack one."""
    document = read_document(path)
    with naming(path):
        found = {name: overridden(case, assignments) for name, case in cases(document, wanted).items()}
        for table in (table for case in found.values() for table in tables(case, "method")):
            kind = METHODS.get(str(table.get("name")).lower(), Method)
            field = kind.model_fields.get(step_size := (USUAL | kind.setting_roles)["step_size"])
            if lr and field and field.is_required():
                table.setdefault(step_size, lr)
        return {
            folder: replace(make_experiment(case.document, path, case.origin, roster), sweep=case.sweep)
            for folder, case in swept_cases(found).items()
        }


def make_experiment(document: Table, path: Path, case: str = "", roster: Roster | None = None) -> Experiment:
    own_keys = ("format", "title", "data", "model", "network", "report", "method", "case")
    for key in document.keys() - {*own_keys, *RunSettings.model_fields}:
        raise unknown("key", key, [*RunSettings.model_fields, *own_keys])
    if document.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"format = {document['format']!r} needs a newer thinwire. This one reads up to {FORMAT}")
    settings = RunSettings(**{key: value for key, value in document.items() if key not in own_keys})
    data, model = _table(DataSettings, document, "data"), _table(ModelSettings, document, "model")
    network = _network(document, roster)
    report = _table(ReportSettings, {"report": {}} | document, "report")
    methods = [make_method(table, path.parent) for method in tables(document, "method") for table in swept(method)]
    if not methods:
        raise InputError('there is no method. Add a [[method]] table with, for instance, name = "docom" and lr = 0.01')
    for method in methods:
        if method.family == "gossip" and not network:
            raise InputError(f'{method.name} needs a graph. Add a [network] table with topology = "ring"')
    if report.target:
        _require_measured("report.target", Target.parse(report.target).column, model, settings)
    if report.best and report.best != ALL:
        _require_measured("report.best", parse_best(report.best)[0], model, settings)
    title = ", ".join(filter(None, [str(document.get("title", path.stem)), case]))
    return Experiment(path, document, title, settings, data, model, network, report, methods, roster)


def _require_measured(key: str, column: str, model: ModelSettings, settings: RunSettings) -> None:
    require_column(key, column, columns_with(model.metrics, model.optimum is not None))
    if column.startswith("worst_") and column.removeprefix("worst_") not in settings.worst_agent:
        raise InputError(f'{key} needs worst_agent = ["{column.removeprefix("worst_")}"]')


def _network(document: Table, roster: Roster | None) -> NetworkSettings | None:
    if not (roster or "network" in document):
        return None
    network = _table(NetworkSettings, {"network": {}} | document, "network")
    if not roster and network.topology is None:
        raise InputError('network.topology is missing. Give one, such as "ring", or a sites file with --sites')
    if roster and network.weights != "metropolis":
        raise InputError("sites use Metropolis weights, which each can work out by itself. Remove network.weights")
    return network.model_copy(update={"topology": None}) if roster else network


def _table(kind: type[T], document: Table, key: str) -> T:
    if not isinstance(document.get(key), dict):
        raise InputError(f"the table [{key}] is missing" if key not in document else f"{key} must be a table, [{key}]")
    try:
        return kind(**document[key])
    except ValidationError as error:
        raise explain(error, kind, f"{key}.") from None


def make_method(table: Table, folder: Path) -> Method:
    settings = dict(table)
    name = str(settings.pop("name", ""))
    if not name:
        raise InputError(f"a [[method]] has no name. Choose from: {', '.join(METHODS)}")
    kind = load_plugin(name, folder) if is_plugin(name) else METHODS.get(name.strip().lower())
    if kind is None:
        raise unknown("method", name, METHODS)
    if not (isinstance(kind, type) and issubclass(kind, Method)) or kind.__abstractmethods__:
        raise InputError(f"{name} is not a subclass of thinwire.Method with both init and step")
    with naming(f"method {settings.get('label', kind.name)!r}"):
        for key, field in kind.model_fields.items():
            takes_compressor = Compressor in (field.annotation, *get_args(field.annotation))
            if takes_compressor and is_plugin(str(settings.get(key))):
                settings[key] = make_compressor(settings[key], folder)
        return kind(**settings)
