"""What `summary.json` says of a job: the data, the graph, the machine and each run."""

import json
import os
import platform
import zlib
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
from thinwire.objectives.shards import Pool
from thinwire.training import optimum
from thinwire.training.assessment import MOST_SITES
from thinwire.training.run import Run
from thinwire.training.stage import Stage

MOST_LINKS = 20_000
MOST_CLASSES = 200
DATA_RULES = "rules for the data"


def describe_method(method: Method) -> dict[str, Any]:
    return {"name": method.name, **method.model_dump(mode="json"), "label": method.label or method.name}


def fingerprint(stage: Stage) -> dict[str, Any]:
    """What must not change under a run, though no setting names it."""
    objective, graph = stage.objective, stage.graph if stage.reports_all else None  # sites may be added
    return {
        "rows per agent": objective.all_sizes,
        "parameter shapes": [list(shape) for shape in objective.shapes],
        "dtype": str(objective.dtype),
        "checksum of the graph": graph and graph.checksum,
        **({} if stage.reports_all else {"place in the sites file": stage.team.rank}),
        "checksum of the data": _data_checksum(stage),
        DATA_RULES: stage.task.schema.rules if stage.task.schema else RULES,
    }


def _data_checksum(stage: Stage) -> int:
    """Of the schema and of the training rows, as far as they are held in memory."""
    train, schema = stage.task.train, stage.task.schema
    ours = [train.checksum(agent) for agent in range(len(train.sizes))] if isinstance(train, Pool) else []
    everyones = gather_lists(stage.reporters.gather, ours)
    return zlib.crc32(json.dumps([everyones, schema and (schema.classes, schema.columns)]).encode())


def describe_stage(stage: Stage) -> dict[str, Any]:
    task, objective = stage.task, stage.objective
    classes, counts = task.schema.classes if task.schema else None, None
    if classes and len(classes) <= MOST_CLASSES and isinstance(task.train, Pool) and stage.reports_all:
        shards = np.split(task.train.targets, task.train.bounds[1:-1])
        ours = [np.bincount(targets, minlength=len(classes)).tolist() for targets in shards]
        counts = gather_lists(stage.team.gather, ours)
    names = sites if len(sites := (task.schema and task.schema.sites) or ()) == task.agents <= MOST_SITES else None
    named = [column for column, name in task.named_metrics.items() if column == name]
    data = {"agents": task.agents, "parameters": objective.size, "sizes": objective.all_sizes}
    return {
        "versions": {name: version(name) for name in ("thinwire", "torch", "numpy", "scipy", "numba")},
        "hardware": hardware(objective.device),
        "processes": stage.team.size,
        "built_in_columns": [*optimum.COLUMNS * (task.optimum is not None), *named, *(f"test_{n}" for n in named)],
        "data": data | {"classes": classes, "class_counts": counts} | ({"sites": names} if names else {}),
        "network": stage.graph and _describe_graph(stage.graph) | _describe_events(stage.timetable),
    }


def describe_run(run: Run, automatic: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"seed": run.stage.seed, "steps": run.step}
    record["evaluation_bytes_per_agent"] = run.counts()["evaluation_bytes"] / run.stage.reported_agents
    if automatic:
        record["automatic"] = automatic
    if run.step_size:
        record |= {"step_det_root": float(run.step_size.det_root), "step_rule": run.step_size.facts}
    if run.output_step is not None and run.step == run.steps:
        record["output_step"] = run.output_step
    return record


def _describe_graph(graph: Graph) -> dict[str, Any]:
    links = graph.links.tolist() if len(graph.links) <= MOST_LINKS else None
    return {"topology": graph.name, "links": links, "spectral_gap": graph.spectral_gap}


def _describe_events(timetable: Timetable | None) -> dict[str, Any]:
    events = sorted(timetable.conditions.event, key=attrgetter("step")) if timetable else []
    return {"events": [{"step": event.step, "what": str(event)} for event in events]} if events else {}


def hardware(device: torch.device) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(": \t")
    card = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{processor}, {torch.get_num_threads()} of {os.cpu_count()} cores{card}"
