"""`thinwire.run`, for Python scripts."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinwire.errors import InputError, RunError
from thinwire.frontends.tasks import make_task
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph
from thinwire.methods.base import Method
from thinwire.objectives.problem import Problem, count_agents
from thinwire.sites.network import conditions_at_site
from thinwire.sites.site import Site, lag_of
from thinwire.sites.team import SiteTeam
from thinwire.training.at_site.job import SiteJob
from thinwire.training.at_site.stage import stage_for
from thinwire.training.job import Job
from thinwire.training.progress import make_display
from thinwire.training.settings import RunSettings
from thinwire.training.stage import Stage, require_room
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.remote import wait_for_lead


@dataclass(frozen=True)
class Result:
    """What `run` returns, the same at every process."""

    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.csv`, with None for an empty cell."""
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""
    models: dict[tuple[str, int], nn.Module] = field(repr=False)
    """The mean model of each finished run, by label and seed."""
    status: str
    """`"finished"`, or `"diverged"` if any run did."""

    @property
    def model(self) -> nn.Module:
        """The mean model of the first method and seed, in eval mode."""
        label, entry = next(iter(self.summary["methods"].items()))
        first = entry["runs"][0]
        if (label, first["seed"]) not in self.models:
            raise RunError(f"{label!r} left no model: {first['message']}")
        return self.models[label, first["seed"]]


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
        settings: the top-level keys of an experiment file: `seed` or `seeds`, `eval_every`, `checkpoint_every`,
            `dtype`, `device`, `sampling`, `worst_agent`, `mean_model`, `average_gradient`, `output` and `timeout`.
    """
    methods = list(method) if isinstance(method, Sequence) else [method]
    if not isinstance(problem, Problem) or not methods or not all(isinstance(each, Method) for each in methods):
        raise InputError(
            "run takes a thinwire.Problem, then a method such as thinwire.DoCoM(lr=0.01) or a list of them"
        )
    if not isinstance(conditions, Conditions | None):
        raise InputError(f"conditions must be a thinwire.Conditions, not {type(conditions).__name__}")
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
    described: dict[str, Any] = {
        "title": name,
        "data": {"agents": None if site else agents},
        "model": model,
        "metrics": list(problem.metrics),
    }
    described["conditions"] = conditions if conditions and (site or conditions.changes) else None
    folder = None if out is None else Path(out)
    parts = stage, methods, checked, described, team, folder, resume, overwrite, make_display(progress and team.leads)
    job = SiteJob(*parts, site=site, conditions=conditions) if site and conditions else Job(*parts)
    with closing(job):
        job.check_start()
        ended = {(label, seed): model for label, seed, model in job.train()}
        if folder:
            from thinwire.report import write_report

            wait_for_lead(team, lambda: write_report([folder], folder))
    models = {key: model for key, model in ended.items() if model is not None}
    return Result(job.rows, job.summary, models, "finished" if len(models) == len(ended) else "diverged")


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
