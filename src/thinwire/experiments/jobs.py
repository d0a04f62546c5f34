"""Makes the `Job` that runs an experiment. For each seed it loads the data, and builds the `Problem` and the graph."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinwire.data import RULES, Data, DisagreementError, Schema, load_data
from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment
from thinwire.graphs.graph import Graph
from thinwire.objectives.models import BuiltModel, build_model
from thinwire.objectives.problem import Problem
from thinwire.parameters import trained_parameters
from thinwire.plugins import is_plugin
from thinwire.teams.cluster import Cluster
from thinwire.teams.team import Team
from thinwire.training.class_weights import class_place
from thinwire.training.instance import Instance, require_room
from thinwire.training.job import Job
from thinwire.training.tasks import make_task
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

MANY_AGENTS = 1000
"""With more agents and a `FILE.py:FUNCTION` source, one agent's data is loaded first, to check that the job fits."""


def make_job(
    experiment: Experiment,
    ranks: Collectives,
    out: Path | None,
    described: dict[str, Any] | None = None,
    **options: Any,
) -> Job:
    """Return the job that trains an experiment on these processes. `options` are those of `Job`.

    `described` replaces `experiment.described`, the settings to which a resumed run is held. A site leaves out those
    that it may change by itself.
    """
    instances = partial(make_instance, experiment)
    described = described or experiment.described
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
        dtype = getattr(torch, experiment.settings.dtype or "float32")
        model = _build_model(experiment, data.schema, seed)
        require_room(model.module, data.agents, experiment.methods, everyone, experiment.settings.device)
        _set_starting_weights(experiment, model.module, dtype)
        task = make_task(_problem(experiment, model, data, seed), everyone, seed, dtype, experiment.data.is_private)
        graph = team.graph or _graph(experiment, data.agents, seed, data.schema.sites)
    conditions = experiment.network.conditions if experiment.network else None
    names = experiment.roster.names if experiment.roster else data.schema.sites or ()
    return Instance(
        task, graph, experiment.settings, seed, team, conditions, names if len(names) == task.agents else ()
    )


def _load(experiment: Experiment, seed: int, everyone: Collectives, rules: int, shares_errors: bool) -> Data:
    """Load the local agents' data."""
    settings = experiment.data
    folder = experiment.path.parent

    def local_agents(agents: int) -> range:
        return everyone.place(agents).local

    if (settings.agents or 0) > MANY_AGENTS and is_plugin(settings.source):
        one = load_data(settings, folder, seed, lambda agents: local_agents(agents)[:1])
        module = _build_model(experiment, one.schema, seed).module
        require_room(module, one.agents, experiment.methods, everyone, experiment.settings.device)
    sites = experiment.roster.names if experiment.roster else ()
    saved = experiment.start.schema if experiment.start else None
    with _keeping_causes_here() if shares_errors and settings.has_own_files else nullcontext():
        return load_data(settings, folder, seed, local_agents, everyone.gather, sites, saved, rules)


def _warn_of_seen_test_rows(experiment: Experiment, seed: int) -> None:
    """Warn if the starting model was trained on the same file, with other rows held out."""
    if not experiment.start or not experiment.data.test_share:
        return
    ours = experiment.data.model_dump(mode="json")
    theirs = experiment.start.recipe.get("data") or {}
    is_same_file = Path(theirs.get("source", "")).name == Path(ours["source"]).name
    if is_same_file and _split_of(ours, seed) != _split_of(theirs, experiment.start.recipe.get("seed")):
        log.warning(
            "the model in model.init may have trained on rows that are now held out, which flatters the test results. "
            "Keep its test_share and partition, and give its seed as data.seed"
        )


def _split_of(data: dict[str, Any], run_seed: int | None) -> list[Any]:
    """Return the settings that decide which rows are held out."""
    seed = run_seed if data.get("seed") is None else data["seed"]
    return [seed, *(data.get(key) for key in ("test_share", "agents", "partition", "site"))]


def _build_model(experiment: Experiment, schema: Schema, seed: int) -> BuiltModel:
    settings = experiment.model
    source = experiment.data.source
    labels = f"the column {schema.label!r} of {source}" if schema.label else source
    return build_model(settings.name, schema, seed, settings.loss, experiment.path.parent, labels)


def _set_starting_weights(experiment: Experiment, module: nn.Module, dtype: torch.dtype) -> None:
    """Apply `model.init`. The module is cast first, so that no digit of the weights is lost."""
    if experiment.model.init == "unit":
        parameters = trained_parameters(module.to(dtype))
        size = sum(parameters.sizes)
        parameters.load(torch.full((size,), 1 / math.sqrt(size), dtype=dtype))
    elif experiment.start:
        experiment.start.load_into(module.double() if dtype == torch.float64 else module)


def _problem(experiment: Experiment, model: BuiltModel, data: Data, seed: int) -> Problem:
    settings = experiment.model
    return Problem(
        model,
        None,
        data,
        l2=settings.l2,
        nonconvex=settings.nonconvex,
        weighting=settings.weighting,
        metrics=settings.metrics,
        positive=_positive(settings.positive, data.schema),
        class_weight=settings.class_weight,
        optimum=_optimum(experiment, data.schema, seed),
    )


def _positive(name: str | int | None, schema: Schema) -> int:
    if name is None:
        return 1
    if not schema.classes or len(schema.classes) != 2:
        raise InputError("model.positive is for data with two classes. Remove it")
    return class_place(str(name), schema.classes, "model.positive")


def _optimum(experiment: Experiment, schema: Schema, seed: int) -> Any:
    """Return `model.optimum` as a `Problem` takes it. A saved model becomes a module."""
    saved = experiment.saved_optimum
    if not saved:
        return experiment.model.optimum
    if saved.schema and not saved.schema.means_the_same(schema):
        raise InputError(f"model.optimum: {saved.path} is for other columns, classes or scaling than this data has")
    module = _build_model(experiment, schema, seed).module.double()
    saved.load_into(module)
    return module


def _graph(experiment: Experiment, agents: int, seed: int, owners: tuple[str, ...] | None = None) -> Graph | None:
    """Build the graph. `owners` are the values of the agent column, by which a graph's file may name the agents."""
    if experiment.roster:
        experiment.roster.require_connected(experiment.roster.names)  # a simulation has no way to leave a site out
        return experiment.roster.graph
    if experiment.network is None:
        return None
    topology: Any = experiment.network.topology
    if isinstance(topology, str):
        path = experiment.path.parent / topology
        looks_like_file = path.suffix and ":" not in topology
        if path.is_file() or looks_like_file:
            topology = path
    names: tuple[str, ...] | None = None
    if len(owners or ()) == agents:
        names = owners  # sorting a file's names instead would give the agents the wrong data
    elif experiment.data.partition == "by-user":
        names = ()  # an agent holds the rows of several owners, and so has no one name
    return Graph(topology, agents, weights=experiment.network.weights, seed=seed, names=names)
