"""Describes a job for `summary.json`: its settings, the data, the graph, the machine and each run."""

import json
import os
import platform
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from thinwire.data.rows import RULES, gather_lists
from thinwire.graphs.graph import Graph
from thinwire.graphs.timetable import Timetable
from thinwire.methods.base import Method
from thinwire.metrics.assessment import MOST_SITES
from thinwire.metrics.columns import FROM_OPTIMUM
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool
from thinwire.store.summary import FORMAT, Summary
from thinwire.training.instance import Instance
from thinwire.training.run import Run

MOST_LINKS = 20_000
"""A larger graph is not listed link by link."""
MOST_CLASSES = 200
"""With more, each agent's rows are not counted by class."""
DATA_RULES = "rules for the data"


def describe_job(
    title: str, given: dict[str, Any], instance: Instance, all_methods: Sequence[Method], earlier: Summary
) -> Summary:
    """Return a summary that has no runs yet, except those of the `earlier` attempt."""
    settings = {key: value for key, value in given.items() if key not in ("problem", "title")}
    settings["eval_every"] = instance.settings.interval(instance.settings.steps)
    settings["dtype"] = str(instance.task.dtype).removeprefix("torch.")
    settings["method"] = [describe_method(method) for method in all_methods]
    methods = {}
    for method, described in zip(all_methods, settings["method"], strict=True):
        label = described["label"]
        runs = earlier.get("methods", {}).get(label, {}).get("runs", [])
        methods[label] = {"name": method.name, "family": method.family, "settings": described, "runs": runs}
    return {
        "format": FORMAT,
        "title": title,
        "methods": methods,
        "settings": settings,
        "given": given,
        "versions": {name: version(name) for name in ("thinwire", "torch", "numpy", "scipy", "numba")},
        "hardware": hardware(instance.objective.device),
        "processes": instance.team.everyone.size,
        "built_in_columns": _built_in_columns(instance.task),
        "data": _describe_data(instance),
        "network": instance.graph and _describe_network(instance.graph, instance.timetable),
    }


def describe_method(method: Method) -> dict[str, Any]:
    return {"name": method.name, **method.model_dump(mode="json"), "label": method.label or method.name}


def describe_run(run: Run, automatic: dict[str, Any]) -> dict[str, Any]:
    entry: dict[str, Any] = {"seed": run.instance.seed, "steps": run.step}
    entry["evaluation_bytes_per_agent"] = run.counts()["evaluation_bytes"] / run.instance.reported_agents
    if run.mean_sites:
        entry["mean_of"] = run.mean_sites
    if automatic:
        entry["automatic"] = automatic
    if run.step_size:
        entry |= {"step_det_root": float(run.step_size.det_root), "step_rule": run.step_size.facts}
    if run.output_step is not None and run.step == run.steps:
        entry["output_step"] = run.output_step
    return entry


def describe_privacy(run: Run, is_running: bool) -> list[dict[str, Any]]:
    """Return what each agent that a private run reports on has spent."""
    assert run.private_objective
    assert run.instance.privacy
    ours = []
    for agent, spent in zip(run.objective.local, run.private_objective.allowance.describe(is_running), strict=True):
        site = {"site": run.instance.names[agent]} if run.instance.names else {}
        ours.append({"agent": agent, **site, **spent, "is_private": not run.instance.privacy.repeatable})
    return gather_lists(run.team.reporters.gather, ours)


def fingerprint(instance: Instance) -> dict[str, Any]:
    """Return what must not change under a run, though no setting names it."""
    objective = instance.objective
    schema = instance.task.schema
    found: dict[str, Any] = {
        "rows per agent": objective.all_sizes,
        "parameter shapes": [list(shape) for shape in objective.shapes],
        "dtype": str(objective.dtype),
    }
    if instance.reports_all:
        found["checksum of the graph"] = instance.graph and instance.graph.checksum
    else:  # sites may be added to the graph
        found["checksum of the graph"] = None
        found["place in the sites file"] = instance.team.everyone.rank
    found["checksum of the data"] = _data_checksum(instance)
    found[DATA_RULES] = schema.rules if schema else RULES
    return found


def hardware(device: torch.device) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(": \t")
    card = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{processor}, {torch.get_num_threads()} of {os.cpu_count()} cores{card}"


def _data_checksum(instance: Instance) -> int:
    """Return a checksum of the schema and of the training rows, as far as they are held in memory."""
    train = instance.task.train
    schema = instance.task.schema
    is_secret = instance.privacy and instance.team.reporters.size > 1  # sites keep theirs, but processes compare them
    ours = []
    if isinstance(train, Pool) and not is_secret:
        ours = [train.checksum(agent) for agent in range(len(train.sizes))]
    everyones = gather_lists(instance.team.reporters.gather, ours)
    return zlib.crc32(json.dumps([everyones, schema and (schema.classes, schema.columns)]).encode())


def _built_in_columns(task: Task) -> list[str]:
    """Return the optional columns whose meaning the report knows, because they are not the user's own."""
    named = [column for column, name in task.named_metrics.items() if column == name]
    from_optimum = FROM_OPTIMUM if task.optimum is not None else ()
    return [*from_optimum, *named, *(f"test_{name}" for name in named)]


def _describe_data(instance: Instance) -> dict[str, Any]:
    task = instance.task
    classes = task.schema.classes if task.schema else None
    described = {
        "agents": task.agents,
        "parameters": instance.objective.size,
        "sizes": instance.objective.all_sizes,
        "classes": classes,
        "class_counts": None,
    }
    may_count = instance.reports_all and not (instance.privacy and instance.team.reporters.size > 1)
    if classes and len(classes) <= MOST_CLASSES and isinstance(task.train, Pool) and may_count:
        shards = np.split(task.train.targets, task.train.bounds[1:-1])
        ours = [np.bincount(targets, minlength=len(classes)).tolist() for targets in shards]
        described["class_counts"] = gather_lists(instance.team.reporters.gather, ours)
    if instance.names and task.agents <= MOST_SITES:
        described["sites"] = list(instance.names)
    return described


def _describe_network(graph: Graph, timetable: Timetable | None) -> dict[str, Any]:
    links = graph.links.tolist() if len(graph.links) <= MOST_LINKS else None
    described = {"topology": graph.name, "links": links, "spectral_gap": graph.spectral_gap}
    if timetable and timetable.conditions.event:
        events = sorted(timetable.conditions.event, key=attrgetter("step"))
        described["events"] = [{"step": event.step, "what": str(event)} for event in events]
    return described
