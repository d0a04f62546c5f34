"""From an experiment's settings to its data, model and graph, and to a job that runs it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinwire.data import RULES, Data, DisagreementError, Rows, Schema, load_data
from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment
from thinwire.graphs.graph import Graph
from thinwire.objectives.building import build_model
from thinwire.objectives.class_weights import class_place, weigh_classes
from thinwire.objectives.models import Model
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool, Separate, Shards
from thinwire.parameters import trained_parameters
from thinwire.plugins import is_plugin
from thinwire.sites.site import PATIENCE, Site, conditions_at_site
from thinwire.teams.cluster import Cluster
from thinwire.teams.team import Team
from thinwire.training.instance import Instance, require_room
from thinwire.training.job import Job
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

MANY_SITES = 1000


def make_job(experiment: Experiment, ranks: Collectives, out: Path | None, **options: Any) -> Job:
    """Return the job that trains an experiment on these processes. `options` are those of `Job`."""
    return _job(experiment, experiment.described, ranks, out, **options)


def make_site_job(
    experiment: Experiment, name: str, key: Path | None, listen: str | None, out: Path | None = None, **options: Any
) -> Job:
    """Return the job that trains an experiment as the site of this name."""
    network = experiment.network
    assert experiment.roster
    assert network
    lag = network.lag or 0
    site = Site(
        experiment.roster.path,
        name,
        key=key,
        listen=listen,
        patience=network.patience or PATIENCE,
        lag=lag,
        refuse_wild=network.refuse_wild is not False,
    )
    conditions_at_site(network, lag)  # which refuses simulated ones
    # What a site may change by itself, or the sites file may, is no part of the run.
    described = experiment.described | {
        "data": experiment.data.model_copy(update={"agents": None}),
        "network": network.model_copy(update={"patience": None, "refuse_wild": None, "lag": lag}),
    }
    return _job(experiment, described, Collectives(), out, site=site, **options)


def _job(
    experiment: Experiment, described: dict[str, Any], ranks: Collectives, out: Path | None, **options: Any
) -> Job:
    instances = partial(make_instance, experiment)
    base = experiment.path.parent
    return Job(instances, experiment.methods, experiment.settings, described, ranks, out, base=base, **options)


@contextmanager
def _keeping_causes_here() -> Iterator[None]:
    """Show the refusal of an agent's own file only where it is read, as it may quote rows."""
    try:
        yield
    except InputError as error:
        if error.known_to_all or isinstance(error, DisagreementError):
            raise
        log.error("%s", error)
        raise InputError("a data file was refused. The output of the process that reads it says why") from None


def make_instance(experiment: Experiment, seed: int, team: Team | None = None, rules: int = RULES) -> Instance:
    """Load the data, and build the model and the graph. Without a `team`, this process holds all agents."""
    team = team or Cluster()
    everyone = team.everyone
    with everyone.barrier():
        # Ranks pass each error's text on to all, whereas sites do not.
        data = _load(experiment, seed, everyone, rules, shares_errors=team.reporters.size > 1)
        _warn_of_seen_test_rows(experiment, seed)
        task = _task(experiment, data, seed, everyone)
        graph = team.graph or _graph(experiment, data.agents, seed, data.schema.sites)
    conditions = experiment.network.conditions if experiment.network else None
    return Instance(task, graph, experiment.settings, seed, team, conditions)


def _load(experiment: Experiment, seed: int, everyone: Collectives, rules: int, shares_errors: bool) -> Data:
    """Load the local agents' data."""
    settings = experiment.data
    folder = experiment.path.parent
    if (settings.agents or 0) > MANY_SITES and is_plugin(settings.source):  # ask one before asking them all
        one = load_data(settings, folder, seed, lambda agents: everyone.place(agents).local[:1])
        module, _ = _model(experiment, one.schema, seed)
        require_room(module, one.agents, experiment.methods, everyone)
    sites = experiment.roster.names if experiment.roster else ()
    saved = experiment.start.schema if experiment.start else None
    with _keeping_causes_here() if shares_errors and settings.has_own_files else nullcontext():
        return load_data(
            settings, folder, seed, lambda agents: everyone.place(agents).local, everyone.gather, sites, saved, rules
        )


def _warn_of_seen_test_rows(experiment: Experiment, seed: int) -> None:
    recipe, ours = experiment.start.recipe if experiment.start else {}, experiment.data.model_dump(mode="json")
    theirs = recipe.get("data") or {}

    def split(data: dict[str, Any], seed: int | None) -> list[Any]:
        keys = ("test_share", "agents", "partition", "site")
        return [seed if data.get("seed") is None else data["seed"], *map(data.get, keys)]

    is_same_file = Path(theirs.get("source", "")).name == Path(ours["source"]).name
    if ours["test_share"] and is_same_file and split(ours, seed) != split(theirs, recipe.get("seed")):
        log.warning(
            "the model in model.init may have trained on rows that are now held out, which flatters the test results. "
            "Keep its test_share and partition, and give its seed as data.seed"
        )


def _task(experiment: Experiment, data: Data, seed: int, everyone: Collectives) -> Task:
    settings, dtype = experiment.model, getattr(torch, experiment.settings.dtype or "float32")
    module, model = _model(experiment, data.schema, seed)
    require_room(module, data.agents, experiment.methods, everyone)
    if settings.init == "unit":
        parameters = trained_parameters(module.to(dtype))
        parameters.load(torch.full((size := sum(parameters.sizes),), 1 / math.sqrt(size), dtype=dtype))
    elif experiment.start:
        experiment.start.load_into(module.double() if dtype == torch.float64 else module)
    first = everyone.place(data.agents).local.start
    train = _shards(data.train, data, dtype, first, "data")
    test = data.test and _shards(data.test, data, dtype, None if data.shared_test else first, "test data")
    task = Task(
        *(module, model.loss, data.agents, train, test or None, data.shared_test, dtype),
        l2=settings.l2,
        nonconvex=settings.nonconvex,
        weighting=settings.weighting,
        named_metrics={name: name for name in settings.metrics},
        positive=_positive(settings.positive, data.schema),
        optimum=_optimum(experiment, data.schema, seed),
        is_convex=model.is_convex,
        link=model.link,
        schema=data.schema,
    )
    return weigh_classes(task, settings.class_weight, everyone.gather)


def _positive(name: str | int | None, schema: Schema) -> int:
    if name is not None and len(schema.classes or ()) != 2:
        raise InputError("model.positive is for data with two classes. Remove it")
    return 1 if name is None else class_place(str(name), schema.classes or (), "model.positive")


def _optimum(experiment: Experiment, schema: Schema, seed: int) -> Any:
    if saved := experiment.saved_optimum:
        if saved.schema and not saved.schema.means_the_same(schema):
            raise InputError(f"model.optimum: {saved.path} is for other columns, classes or scaling than this data has")
        saved.load_into(module := _model(experiment, schema, seed)[0].double())
        return trained_parameters(module).flatten(torch.float64)
    given = experiment.model.optimum
    return torch.tensor(given, dtype=torch.float64) if isinstance(given, tuple) else given


def _model(experiment: Experiment, schema: Schema, seed: int) -> tuple[nn.Module, Model]:
    labels = f"the column {schema.label!r} of " * bool(schema.label) + experiment.data.source
    return build_model(experiment.model.name, experiment.model.loss, experiment.path.parent, schema, seed, labels)


def _shards(rows: Rows | list[Any], data: Data, dtype: torch.dtype, first_agent: int | None, kind: str) -> Shards:
    if isinstance(rows, Rows):
        return Pool(rows, dtype, data.schema.pixel_scale).of(first_agent, kind)
    return Separate(rows, first_agent, kind)


def _graph(experiment: Experiment, agents: int, seed: int, sites: tuple[str, ...] | None = None) -> Graph | None:
    if experiment.roster:
        experiment.roster.require_connected(experiment.roster.names)  # a simulation has no way to leave a site out
        return experiment.roster.graph
    if experiment.network is None:
        return None
    topology: Any = experiment.network.topology
    if isinstance(topology, str):
        path = experiment.path.parent / topology
        topology = path if path.is_file() or (path.suffix and ":" not in topology) else topology
    # Where agents hold sites, sorting a file's names would give them the wrong data. Several sites share no one name.
    names = sites if len(sites or ()) == agents else () if experiment.data.partition == "by-user" else None
    return Graph(topology, agents, weights=experiment.network.weights, seed=seed, names=names)
