"""`thinwire.run`, for Python scripts."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinwire.errors import InputError
from thinwire.frontends.result import Result, StateKeeper
from thinwire.frontends.tasks import make_task
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Method
from thinwire.objectives.problem import Functions, Problem, count_agents
from thinwire.sites.network import conditions_at_site
from thinwire.sites.site import Site, lag_of
from thinwire.sites.team import SiteTeam
from thinwire.training.at_site.job import SiteJob
from thinwire.training.at_site.stage import stage_for
from thinwire.training.job import Job
from thinwire.training.progress import make_display
from thinwire.training.settings import RunSettings
from thinwire.training.stage import Stage, require_room
from thinwire.training.stopping import Callback
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.remote import wait_for_lead


def run(
    problem: Problem,
    method: Method | Sequence[Method],
    graph: Any = None,
    *,
    steps: int,
    conditions: Conditions | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Result:
    """Train with one method or several. Under `torchrun` the agents are spread over the processes.

    Args:
        graph: a `Graph`, or anything that `Graph` takes, such as `"ring"`. Server methods need none. Or a
            `Site`, and then `problem` may have that site's shard alone.
        conditions: how the graph's links and agents come and go.
        out: a folder for the metrics, the summary, the models, checkpoints and the report.
        resume: continue from the checkpoints in `out`, if there are any.
        overwrite: replace the results in `out`.
        progress: show a progress bar.
        callback: called at rank 0 with each new row of metrics. If it returns True, that run ends there.
        settings: the top-level keys of an experiment file: `seed` or `seeds`, `eval_every`, `checkpoint_every`,
            `dtype`, `device`, `sampling`, `worst_agent`, `mean_model`, `average_gradient`, `stop_at`, `output` and
            `timeout`.
    """
    methods = list(method) if isinstance(method, Sequence) else [method]
    if not isinstance(problem, Problem) or not methods or not all(isinstance(each, Method) for each in methods):
        raise InputError(
            "run takes a thinwire.Problem, then a method such as thinwire.DoCoM(lr=0.01) or a list of them"
        )
    if not isinstance(conditions, Conditions | None):
        raise InputError(f"conditions must be a thinwire.Conditions, not {type(conditions).__name__}")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of a row of metrics, not {type(callback).__name__}")
    checked = RunSettings(steps=steps, **settings)
    site = graph if isinstance(graph, Site) else None
    if site:
        problem, conditions = _at_site(problem, site), conditions_at_site(conditions, lag_of(site))
    team, agents = Collectives(None if site else connect(checked.timeout)), count_agents(problem)

    def stage(seed: int, team: Collectives) -> Stage:
        with team.barrier():
            if isinstance(problem.model, nn.Module):
                require_room(problem.model, agents, methods, team)
            task = make_task(problem, team, seed, checked.dtype and getattr(torch, checked.dtype))
            links = team.graph if isinstance(team, SiteTeam) else graph
            links = links if links is None or isinstance(links, Graph) else Graph(links, agents, seed=seed)
        return stage_for(team)(task, links, checked, seed, team, conditions)

    name = problem.model if isinstance(problem.model, str) else type(problem.model).__name__
    model = {"name": name, "l2": problem.l2, "nonconvex": problem.nonconvex, "weighting": problem.weighting}
    model |= _given_options(problem)
    described: dict[str, Any] = {
        "title": name,
        "data": {"agents": None if site else agents},
        "model": model,
        "metrics": list(problem.metrics),
    }
    described["conditions"] = conditions if conditions and (site or conditions.changes) else None
    folder = None if out is None else Path(out)
    parts = stage, methods, checked, described, team, folder, resume, overwrite, make_display(progress and team.leads)
    keeper = StateKeeper(len(methods) * len(checked.seeds))
    hooks: dict[str, Any] = {"callback": callback, "on_end": keeper.offer}
    job = SiteJob(*parts, site=site, conditions=conditions, **hooks) if site and conditions else Job(*parts, **hooks)
    with closing(job):
        job.check_start()
        ended = {(label, seed): model for label, seed, model in job.train()}
        if folder:
            from thinwire.report import write_report

            wait_for_lead(team, lambda: write_report([folder], folder))
    models = {key: model for key, model in ended.items() if model is not None}
    return Result(job.rows, job.summary, models, "finished" if len(models) == len(ended) else "diverged", keeper.states)


def _given_options(problem: Problem) -> dict[str, Any]:
    """As JSON, so that a resumed run is held to them."""
    weights, optimum = problem.class_weight, problem.optimum
    if isinstance(weights, Mapping):
        weights = {str(name): np.asarray(weight).tolist() for name, weight in weights.items()}
    options = {
        "class_weight": weights if isinstance(weights, dict) else np.asarray(weights).tolist(),
        "optimum": optimum if optimum is None or isinstance(optimum, str) else "given",
        "noise": problem.loss.noise if isinstance(problem.loss, Functions) else None,
    }
    return {key: value for key, value in options.items() if value is not None}


def _at_site(problem: Problem, site: Site) -> Problem:
    """With a shard for every site, of which only ours is ever read."""
    if not callable(problem.shards) and len(problem.shards) == 1:
        has_own_test = isinstance(problem.test, list | tuple) and len(problem.test) == 1
        test = list(problem.test) * site.agents if has_own_test else problem.test
        return replace(problem, shards=list(problem.shards) * site.agents, agents=None, test=test)
    if count_agents(problem) != site.agents:
        raise InputError(
            f"the problem has {count_agents(problem)} agents, and the sites file {site.agents} sites. Give this "
            "site's data alone, as shards=[data]"
        )
    return problem
