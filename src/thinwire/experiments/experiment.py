"""Reads an experiment file, and checks all of it before any data is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from thinwire.compressors import Compressor, make_compressor
from thinwire.data import DataSettings, private
from thinwire.documents import TomlTable, naming, read_document, tables
from thinwire.errors import InputError, unknown
from thinwire.experiments.document import cases, overridden, without
from thinwire.experiments.sections import ModelSettings, NetworkSettings, ReportSettings
from thinwire.experiments.sweeps import swept_cases, swept_methods
from thinwire.methods import METHODS
from thinwire.methods.base import Method
from thinwire.methods.roles import USUAL_NAMES
from thinwire.metrics.columns import columns_with, require_column
from thinwire.plugins import is_plugin, load_plugin
from thinwire.report import Target
from thinwire.report.best_settings import ALL, parse_best
from thinwire.report.reading import model_file
from thinwire.settings import explain
from thinwire.store.models import SavedModel
from thinwire.training.settings import RunSettings

if TYPE_CHECKING:
    from thinwire.sites.roster import Roster

FORMAT = 1
OWN_KEYS = ("format", "title", "data", "model", "network", "report", "method", "case")
"""All other top-level keys are those of `RunSettings`."""

Section = TypeVar("Section", bound=BaseModel)


@dataclass(frozen=True)
class Experiment:
    """One case of an experiment file, with its tables as checked settings and its methods as objects."""

    path: Path
    """The file. Paths in it are relative to its folder."""
    document: TomlTable
    title: str
    settings: RunSettings
    data: DataSettings
    model: ModelSettings
    network: NetworkSettings | None
    report: ReportSettings
    methods: list[Method]
    roster: "Roster | None" = None
    """The sites file, which then gives the agents and the graph."""
    sweep: dict[str, Any] | None = None
    """Its `place`, `name` and `folder` among the cases, if a sweep made them."""

    @property
    def described(self) -> dict[str, Any]:
        """What the summary records beside the run's settings and methods. A resumed run is held to it."""
        described: dict[str, Any] = {
            "title": self.title,
            "data": self.data,
            "model": self.model,
            "network": self.network,
            "report": self.report,
        }
        if self.sweep:
            described["sweep"] = self.sweep
        return described

    @cached_property
    def start(self) -> SavedModel | None:
        """The model that `model.init` names. It is read once, as the run may go on to replace the file."""
        if self.model.init in ("default", "unit"):
            return None
        return self._read_model("init", other_choices='"default", "unit"')

    @cached_property
    def saved_optimum(self) -> SavedModel | None:
        """The model that `model.optimum` names."""
        if not isinstance(self.model.optimum, str) or self.model.optimum == "solve":
            return None
        return self._read_model("optimum", other_choices='"solve", a list of numbers')

    def _read_model(self, key: str, other_choices: str) -> SavedModel:
        path = self.path.parent / Path(getattr(self.model, key)).expanduser()
        if not path.exists():
            raise InputError(f"model.{key} must be {other_choices} or a saved model, and {path} does not exist")
        return SavedModel.read(model_file(path))


def load_experiments(
    path: Path,
    assignments: Sequence[str] = (),
    wanted: Sequence[str] = (),
    lr: float | None = None,
    roster: "Roster | None" = None,
) -> dict[str, Experiment]:
    """Return a file's cases by the names of their folders. A file without cases has one, named "".

    Args:
        assignments: the `KEY=VALUE` of each `--set`.
        wanted: the cases to keep, or none for all.
        lr: for built-in methods that need a step size and have none, as tuning will look for one.
    """
    document = read_document(path)
    with naming(path):
        documents = {name: overridden(case, assignments) for name, case in cases(document, wanted).items()}
        if lr:
            for case_document in documents.values():
                _supply_step_size(case_document, lr)
        experiments = {}
        for folder, case in swept_cases(documents).items():
            experiment = make_experiment(case.document, path, case.origin, roster)
            experiments[folder] = replace(experiment, sweep=case.sweep)
        return experiments


def make_experiment(document: TomlTable, path: Path, case: str = "", roster: "Roster | None" = None) -> Experiment:
    """Check one case's tables, in which only methods may still have sweeps."""
    _require_known_keys(document)
    settings = RunSettings(**without(document, *OWN_KEYS))
    data = _section(DataSettings, document, "data")
    if settings.privacy:
        data = private.settings_for(data)
    model = _section(ModelSettings, document, "model")
    network = _network(document, roster)
    report = _section(ReportSettings, {"report": {}} | document, "report")
    methods = [make_method(table, path.parent) for table in swept_methods(document)]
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


def make_method(table: TomlTable, folder: Path) -> Method:
    """Make the method of a `[[method]]` table. Users' own classes are looked for in `folder`."""
    kind = _method_class(str(table.get("name", "")), folder)
    settings = without(table, "name")
    with naming(f"method {settings.get('label', kind.name)!r}"):
        for key, field in kind.model_fields.items():
            takes_compressor = Compressor in (field.annotation, *get_args(field.annotation))
            if takes_compressor and is_plugin(str(settings.get(key))):
                settings[key] = make_compressor(settings[key], folder)
        return kind(**settings)


def _method_class(name: str, folder: Path) -> type[Method]:
    if not name:
        raise InputError(f"a [[method]] has no name. Choose from: {', '.join(METHODS)}")
    kind = load_plugin(name, folder) if is_plugin(name) else METHODS.get(name.strip().lower())
    if kind is None:
        raise unknown("method", name, METHODS)
    if not (isinstance(kind, type) and issubclass(kind, Method)) or kind.__abstractmethods__:
        raise InputError(f"{name} is not a subclass of thinwire.Method with both init and step")
    return kind


def _supply_step_size(document: TomlTable, lr: float) -> None:
    for table in tables(document, "method"):
        kind = METHODS.get(str(table.get("name")).lower(), Method)
        key = (USUAL_NAMES | kind.setting_roles)["step_size"]
        field = kind.model_fields.get(key)
        if field and field.is_required():
            table.setdefault(key, lr)


def _require_known_keys(document: TomlTable) -> None:
    known = [*RunSettings.model_fields, *OWN_KEYS]
    if strange := [key for key in document if key not in known]:
        raise unknown("key", strange[0], known)
    if document.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"format = {document['format']!r} needs a newer thinwire. This one reads up to {FORMAT}")


def _require_measured(key: str, column: str, model: ModelSettings, settings: RunSettings) -> None:
    """Refuse a column that the report is to use, but the run would not measure."""
    require_column(key, column, columns_with(model.metrics, model.optimum is not None))
    measure = column.removeprefix("worst_")
    if measure != column and measure not in settings.worst_agent:
        raise InputError(f'{key} needs worst_agent = ["{measure}"]')


def _network(document: TomlTable, roster: "Roster | None") -> NetworkSettings | None:
    """Check `[network]`. A sites file takes the place of its topology."""
    if not roster and "network" not in document:
        return None
    network = _section(NetworkSettings, {"network": {}} | document, "network")
    if not roster:
        if network.topology is None:
            raise InputError('network.topology is missing. Give one, such as "ring", or a sites file with --sites')
        return network
    if network.weights != "metropolis":
        raise InputError("sites use Metropolis weights, which each can work out by itself. Remove network.weights")
    return network.model_copy(update={"topology": None})


def _section(kind: type[Section], document: TomlTable, key: str) -> Section:
    if key not in document:
        raise InputError(f"the table [{key}] is missing")
    if not isinstance(document[key], dict):
        raise InputError(f"{key} must be a table, [{key}]")
    try:
        return kind(**document[key])
    except ValidationError as error:
        raise explain(error, kind, f"{key}.") from None
