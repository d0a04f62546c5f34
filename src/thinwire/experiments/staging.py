"""From an experiment's settings to its data, model and graph, and to a job that runs it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from thinwire.data import Data, Rows, Schema, load_data
from thinwire.errors import InputError, ThinwireError
from thinwire.experiments.experiment import Experiment
from thinwire.graphs.graph import Graph
from thinwire.kernels.random import seeded
from thinwire.objectives.flat import trained_parameters
from thinwire.objectives.models import Model, built_in, squared_loss
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool, Separate, Shards
from thinwire.plugins import is_plugin, load_plugin
from thinwire.sites.network import conditions_at_site
from thinwire.sites.site import PATIENCE, Site
from thinwire.training.at_site.job import SiteJob
from thinwire.training.at_site.stage import stage_for
from thinwire.training.job import Job
from thinwire.training.stage import Stage, require_room
from thinwire.transport.collectives import Collectives

MANY_SITES = 1000


def make_job(experiment: Experiment, team: Collectives, out: Path | None, **options: Any) -> Job:
    stage = partial(make_stage, experiment)
    return Job(stage, experiment.methods, experiment.settings, experiment.described, team, out, **options)


def make_site_job(experiment: Experiment, name: str, key: Path | None, listen: str | None, **options: Any) -> SiteJob:
    network = experiment.network
    assert experiment.roster
    assert network
    site = Site(experiment.roster.path, name, key=key, listen=listen, patience=network.patience or PATIENCE)
    conditions = conditions_at_site(network, network.lag or 0)
    # What a site may change by itself, or the sites file may, is no part of the run.
    described = experiment.described | {
        "data": experiment.data.model_copy(update={"agents": None}),
        "network": network.model_copy(update={"patience": None, "lag": conditions.delay}),
    }
    stage, methods = partial(make_stage, experiment), experiment.methods
    return SiteJob(
        stage, methods, experiment.settings, described, Collectives(), site=site, conditions=conditions, **options
    )


def make_stage(experiment: Experiment, seed: int, team: Collectives) -> Stage:
    settings, folder, penalties = experiment.data, experiment.path.parent, experiment.model
    dtype = getattr(torch, experiment.settings.dtype or "float32")
    sites = experiment.roster.names if experiment.roster else ()
    with team.barrier():
        if (
            settings.agents and settings.agents > MANY_SITES and is_plugin(settings.source)
        ):  # ask one before asking them all
            one = load_data(settings, folder, seed, lambda agents: team.place(agents).local[:1])
            require_room(_model(experiment, one.schema, seed)[0], settings.agents, experiment.methods, team)
        data = load_data(settings, folder, seed, lambda agents: team.place(agents).local, team.gather, sites)
        module, model = _model(experiment, data.schema, seed)
        require_room(module, data.agents, experiment.methods, team)
        if penalties.init == "unit":
            parameters = trained_parameters(module.to(dtype))
            parameters.load(torch.full((size := sum(parameters.sizes),), 1 / math.sqrt(size), dtype=dtype))
        first = team.place(data.agents).local.start
        train = _shards(data.train, data, dtype, first, "data")
        test = data.test and _shards(data.test, data, dtype, None if data.shared_test else first, "test data")
        task = Task(
            *(module, model.loss, data.agents, train, test or None, data.shared_test, dtype),
            *(penalties.l2, penalties.nonconvex, penalties.weighting, {}, model.link, data.schema),
        )
        graph = _graph(experiment, data.agents, seed, data.schema.sites)
    conditions = experiment.network and experiment.network.conditions
    return stage_for(team)(task, graph, experiment.settings, seed, team, conditions)


def _model(experiment: Experiment, schema: Schema, seed: int) -> tuple[nn.Module, Model]:
    name, folder = experiment.model.name, experiment.path.parent
    if is_plugin(name):
        model = Model(load_plugin(name, folder), F.cross_entropy if schema.classes else squared_loss)
    else:
        labels = f"the column {schema.label!r} of " * bool(schema.label) + experiment.data.source
        model = built_in(name.lower(), schema.input_shape, schema.classes, labels)
    if experiment.model.loss:
        model = Model(model.build, load_plugin(experiment.model.loss, folder))
    try:
        with seeded(seed, torch.device("cpu")):
            module = model.build(schema.input_shape, len(schema.classes or "1"))
    except ThinwireError:
        raise
    except Exception as error:
        raise InputError(f"{name}(input_shape, classes) failed. {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} must return an nn.Module, not {type(module).__name__}")
    return module, model


def _shards(rows: Rows | list[Any], data: Data, dtype: torch.dtype, first_agent: int | None, kind: str) -> Shards:
    if isinstance(rows, Rows):
        return Pool(rows, dtype, data.schema.pixel_scale).of(first_agent, kind)
    return Separate(rows, first_agent, kind)


def _graph(experiment: Experiment, agents: int, seed: int, sites: tuple[str, ...] | None = None) -> Graph | None:
    if experiment.roster:
        experiment.roster.require_connected()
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
