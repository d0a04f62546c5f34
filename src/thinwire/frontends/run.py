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
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Method
from thinwire.objectives.problem import Functions, Problem, count_agents
from thinwire.privacy.settings import Privacy
from thinwire.sites.site import Site, conditions_at_site, lag_of, names_of
from thinwire.teams.team import Team
from thinwire.training.at_site import train_at_site
from thinwire.training.instance import Instance, require_room
from thinwire.training.job import Job
from thinwire.training.progress import make_display
from thinwire.training.settings import RunSettings
from thinwire.training.stopping import Callback
from thinwire.training.tasks import make_task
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
    privacy: Privacy | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Result:
    """Train a problem with one method or several, and return the models and the metrics.

    In one process this simulates all agents. Under `torchrun` they are spread over the processes.

    Args:
        graph: a `Graph`, or anything that `Graph` takes, such as `"ring"`. Server methods need none. Or a
            `Site`, and then `problem` may have that site's shard alone.
        conditions: how the graph's links and agents come and go.
        privacy: makes all that the agents send differentially private. Sites and processes then need `out`.
        out: a folder for the metrics, the summary, the models, checkpoints and the report.
        resume: continue from the checkpoints in `out`, if there are any.
        overwrite: replace the results in `out`.
        progress: show a progress bar.
        callback: called at rank 0 with each new row of metrics. If it returns True, that run ends there.
        settings: the top-level keys of an experiment file: `seed` or `seeds`, `eval_every`, `checkpoint_every`,
            `dtype`, `device`, `sampling`, `worst_agent`, `mean_model`, `average_gradient`, `stop_at`, `output`, `pool`
            and `timeout`.

    Example:
        >>> losses = [lambda x: (x - 1).square().sum(), lambda x: (x - 5).square().sum()]
        >>> problem = thinwire.Problem.from_functions(losses, start=[0.0])
        >>> result = thinwire.run(problem, thinwire.DoCoM(lr=0.1), "ring", steps=200)
        >>> result.points.round(decimals=3).tolist()
        [[3.0], [3.0]]
    """
    methods = list(method) if isinstance(method, Sequence) else [method]
    _require_right_types(problem, methods, conditions, callback)
    run_settings = RunSettings(steps=steps, privacy=privacy, **settings)
    site = graph if isinstance(graph, Site) else None
    if site:
        problem = _at_site(problem, site)
        conditions = conditions_at_site(conditions, lag_of(site))
    ranks = Collectives() if site else Collectives(connect(run_settings.timeout))
    agents = count_agents(problem)

    def make_instance(seed: int, team: Team, data_rules: int) -> Instance:
        with team.everyone.barrier():
            if isinstance(problem.model, nn.Module):
                require_room(problem.model, agents, methods, team.everyone, run_settings.device)
            dtype = getattr(torch, run_settings.dtype) if run_settings.dtype else None
            task = make_task(problem, team.everyone, seed, dtype, is_private=privacy is not None)
            chosen_graph = team.graph or graph
            if not isinstance(chosen_graph, Graph | None):
                chosen_graph = Graph(chosen_graph, agents, seed=seed)
        return Instance(task, chosen_graph, run_settings, seed, team, conditions, names_of(site) if site else ())

    folder = None if out is None else Path(out)
    keeper = StateKeeper(len(methods) * len(run_settings.seeds))
    job = Job(
        make_instance,
        methods,
        run_settings,
        _describe(problem, conditions, site),
        ranks,
        folder,
        resume=resume,
        overwrite=overwrite,
        site=site,
        display=make_display(progress and ranks.leads),
        callback=callback,
        on_end=keeper.offer,
    )
    with closing(job):
        job.check_start()
        ended = list(train_at_site(site, [job], folder) if site else job.train())
        if folder:
            from thinwire.report import write_report

            wait_for_lead(ranks, lambda: write_report([folder], folder))
    models = {(run_id.label, run_id.seed): model for run_id, model in ended if model is not None}
    status = "diverged" if job.has_diverged else "finished"
    return Result(job.rows, job.summary, models, status, keeper.states)


def _require_right_types(problem: Any, methods: list[Any], conditions: Any, callback: Any) -> None:
    if not isinstance(problem, Problem) or not methods or not all(isinstance(each, Method) for each in methods):
        raise InputError(
            "run takes a thinwire.Problem, then a method such as thinwire.DoCoM(lr=0.01) or a list of them"
        )
    if not isinstance(conditions, Conditions | None):
        raise InputError(f"conditions must be a thinwire.Conditions, not {type(conditions).__name__}")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of a row of metrics, not {type(callback).__name__}")


def _describe(problem: Problem, conditions: Conditions | None, site: Site | None) -> dict[str, Any]:
    """Describe the problem as an experiment file would, so that a resumed run can be held to it."""
    name = problem.model if isinstance(problem.model, str) else type(problem.model).__name__
    model = {"name": name, "l2": problem.l2, "nonconvex": problem.nonconvex, "weighting": problem.weighting}
    if isinstance(problem.class_weight, Mapping):
        model["class_weight"] = {str(key): np.asarray(weight).tolist() for key, weight in problem.class_weight.items()}
    elif problem.class_weight is not None:
        model["class_weight"] = np.asarray(problem.class_weight).tolist()
    if problem.classes:
        model["classes"] = problem.classes
    if problem.positive != 1:
        model["positive"] = problem.positive
    if problem.optimum is not None:
        model["optimum"] = problem.optimum if isinstance(problem.optimum, str) else "given"
    if isinstance(problem.loss, Functions):
        model["noise"] = problem.loss.noise
    return {
        "title": name,
        "data": {"agents": None if site else count_agents(problem)},  # sites may be added
        "model": model,
        "metrics": list(problem.metrics),
        "conditions": conditions if conditions and (site or conditions.changes) else None,
    }


def _at_site(problem: Problem, site: Site) -> Problem:
    """Return the problem with a shard for every site, of which only ours is ever read."""
    if isinstance(problem.shards, Sequence) and len(problem.shards) == 1:
        has_own_test = isinstance(problem.test, list | tuple) and len(problem.test) == 1
        test = list(problem.test) * site.agents if has_own_test else problem.test
        return replace(problem, shards=list(problem.shards) * site.agents, agents=None, test=test)
    if count_agents(problem) != site.agents:
        raise InputError(
            f"the problem has {count_agents(problem)} agents, and the sites file {site.agents} sites. Give this "
            "site's data alone, as shards=[data]"
        )
    return problem
