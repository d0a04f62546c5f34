"""From an experiment's settings to its data, model and graph, and to a job that runs it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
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
from thinwire.objectives.flat import trained_parameters
from thinwire.objectives.models import Model
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool, Separate, Shards
from thinwire.plugins import is_plugin
from thinwire.sites.network import conditions_at_site
from thinwire.sites.site import PATIENCE, Site
from thinwire.sites.team import SiteTeam
from thinwire.training.at_site.job import SiteJob
from thinwire.training.at_site.stage import stage_for
from thinwire.training.attempts import Attempts
from thinwire.training.checkpoints import saved_origins
from thinwire.training.job import Job
from thinwire.training.stage import Stage, require_room
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

MANY_SITES = 1000


def make_job(experiment: Experiment, team: Collectives, out: Path | None, **options: Any) -> Job:
    stage = partial(make_stage, experiment)
    base = experiment.path.parent
    job = Job(stage, experiment.methods, experiment.settings, experiment.described, team, out, base=base, **options)
    _stage_as_begun(job, experiment)
    return job


def make_site_job(experiment: Experiment, name: str, key: Path | None, listen: str | None, **options: Any) -> SiteJob:
    network = experiment.network
    assert experiment.roster
    assert network
    patience = network.patience or PATIENCE
    refuse_wild = network.refuse_wild is not False
    site = Site(experiment.roster.path, name, key=key, listen=listen, patience=patience, refuse_wild=refuse_wild)
    conditions = conditions_at_site(network, network.lag or 0)
    # What a site may change by itself, or the sites file may, is no part of the run.
    described = experiment.described | {
        "data": experiment.data.model_copy(update={"agents": None}),
        "network": network.model_copy(update={"patience": None, "refuse_wild": None, "lag": conditions.delay}),
    }
    stage, methods, options = (
        partial(make_stage, experiment),
        experiment.methods,
        options | {"base": experiment.path.parent},
    )
    job = SiteJob(
        stage, methods, experiment.settings, described, Collectives(), site=site, conditions=conditions, **options
    )
    _stage_as_begun(job, experiment)
    return job


def _stage_as_begun(job: Job, experiment: Experiment) -> None:
    """Have the job prepare its data by the rules with which its checkpoints began, if it comes to resume."""

    @cache
    def rules() -> int:
        if not (job.out and job.resume):
            return RULES
        return Attempts(saved_origins(job.out / "checkpoints", job.team)).data_rules

    job.stage = lambda seed, team: make_stage(experiment, seed, team, rules(), shares_errors=job.team.size > 1)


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


def make_stage(
    experiment: Experiment, seed: int, team: Collectives, rules: int = RULES, shares_errors: bool = False
) -> Stage:
    """Load the data and build the model. `shares_errors` says that the team passes each error's text to all."""
    settings, folder = experiment.data, experiment.path.parent
    sites = experiment.roster.names if experiment.roster else ()
    with team.barrier():
        if (settings.agents or 0) > MANY_SITES and is_plugin(settings.source):  # ask one before asking them all
            one = load_data(settings, folder, seed, lambda agents: team.place(agents).local[:1])
            require_room(_model(experiment, one.schema, seed)[0], one.agents, experiment.methods, team)
        saved = experiment.start.schema if experiment.start else None
        with _keeping_causes_here() if shares_errors and settings.has_own_files else nullcontext():
            data = load_data(
                settings, folder, seed, lambda agents: team.place(agents).local, team.gather, sites, saved, rules
            )
        _warn_of_seen_test_rows(experiment, seed)
        task = _task(experiment, data, seed, team)
        if experiment.roster and not isinstance(team, SiteTeam):  # a simulation has no way to leave a site out
            experiment.roster.require_connected(experiment.roster.names)
        graph = _graph(experiment, data.agents, seed, data.schema.sites)
    conditions = experiment.network and experiment.network.conditions
    return stage_for(team)(task, graph, experiment.settings, seed, team, conditions)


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


def _task(experiment: Experiment, data: Data, seed: int, team: Collectives) -> Task:
    settings, dtype = experiment.model, getattr(torch, experiment.settings.dtype or "float32")
    module, model = _model(experiment, data.schema, seed)
    require_room(module, data.agents, experiment.methods, team)
    if settings.init == "unit":
        parameters = trained_parameters(module.to(dtype))
        parameters.load(torch.full((size := sum(parameters.sizes),), 1 / math.sqrt(size), dtype=dtype))
    elif experiment.start:
        experiment.start.load_into(module.double() if dtype == torch.float64 else module)
    first = team.place(data.agents).local.start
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
    return weigh_classes(task, settings.class_weight, team.gather)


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
