"""What can be said of an experiment without training."""

import json
import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from thinwire.compressors import Compressor
from thinwire.data import preview_facts
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.jobs import make_instance
from thinwire.graphs.timetable import Timetable
from thinwire.memory import format_bytes, memory_limit
from thinwire.methods.base import Facts, Method
from thinwire.methods.roles import name_for, value_for
from thinwire.methods.schedule import base_value
from thinwire.sites.roster import Roster
from thinwire.training.instance import Instance
from thinwire.training.run import Run

STEPS_AVERAGED = 50


def inspect_experiment(experiment: Experiment) -> Iterator[tuple[str, Facts]]:
    instance = make_instance(experiment, experiment.settings.seeds[0])
    yield experiment.title, _setting(instance)
    for method in map(instance.prepare, experiment.methods):
        own = method.inspection_facts(instance.start(), instance.objective, instance.network())
        yield method.label or method.name, _costs(method, instance) | own


def inspect_roster(roster: Roster) -> Facts:
    roster.require_connected()
    facts = {}
    for name in roster.names:
        parts = [roster.address(name) or "dials out only", f"neighbours: {', '.join(roster.neighbour_names(name))}"]
        if roster.certificate_path(name).is_file():
            certificate = roster.certificate(name)
            parts.append(f"its certificate {certificate.lapse or f'has the SHA-256 {certificate.fingerprint}'}")
        facts[name] = "; ".join(parts)
    return facts | {"Splits the graph if lost": ", ".join(roster.critical) or "no one site"}


def inspect_disclosure(experiment: Experiment, site: str) -> Iterator[tuple[str, Facts]]:
    """The facts that a site would send about its data, as a table for each file. Only its own files are read."""
    assert experiment.roster
    saved = experiment.start.schema if experiment.start else None
    seed = experiment.settings.seeds[0]
    preview = preview_facts(experiment.data, experiment.path.parent, seed, experiment.roster.names, site, saved)
    for sent in preview.facts:
        part = "test" if sent.get("is_test") else "training"
        yield f"What {site} would send about its {part} data", _as_lines(sent)
    further = {}
    if not any("training_rows" in sent for sent in preview.facts):
        further["training rows"] = "their number"
    if preview.checksum is not None:
        further["checksum of the labels"] = str(preview.checksum)
    if experiment.model.class_weight == "balanced":
        rows = preview.class_rows
        further["rows of each class"] = _as_json(dict(sorted(rows.items()))) if rows else "their numbers"
    if further:
        yield f"What else {site} would send about its data", further


def _as_lines(sent: dict[str, Any]) -> Facts:
    """Every key and value of a message, with a line for each column."""
    lines = {key.replace("_", " "): _as_json(value) for key, value in sent.items() if key != "columns"}
    for column in sent.get("columns", []):
        facts = [f"{key.replace('_', ' ')} {_as_json(value)}" for key, value in column.items() if key != "name"]
        lines[f"column {column['name']!r}"] = "; ".join(facts) or "no value and no statistic"
    return lines


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _setting(instance: Instance) -> Facts:
    sizes, schema, graph = instance.objective.all_sizes, instance.task.schema, instance.graph
    each = (
        ", ".join(map(str, sizes)) if len(sizes) <= 12 else f"{min(sizes)} to {max(sizes)}, median {np.median(sizes):g}"
    )
    facts = {"Agents": f"{len(sizes):,}", "Training rows": f"{sum(sizes):,}", "Shard sizes": each}
    if schema and schema.classes:
        facts["Classes"] = str(len(schema.classes))
    facts["Parameters d"] = f"{instance.objective.size:,}"
    if graph:
        facts["Graph"] = f"{graph.name}, {len(graph.links):,} links"
        facts["Spectral gap ρ"], facts["|W - I|"] = f"{graph.spectral_gap:.4g}", f"{graph.spread:.4g}"
    return facts | (_conditions(instance.timetable) if instance.timetable else {})


def _conditions(timetable: Timetable) -> Facts:
    conditions = timetable.conditions
    keys = set(conditions.changes) - {"event"} | ({"forget"} if timetable.can_close else set())
    given = conditions.model_dump(mode="json", include=keys)
    facts = {key: textwrap.shorten(json.dumps(value), 200, placeholder=" ...") for key, value in given.items()}
    for step in sorted({event.step for event in conditions.event}):
        facts[f"At step {step:,}"] = ", ".join(str(event) for event in conditions.event if event.step == step)
    return facts


def _costs(method: Method, instance: Instance) -> Facts:
    context, facts = instance.network().context, {}
    for key, value in method:
        if isinstance(value, Compressor):
            constants = {"δ": value.as_contraction(context).delta(context), "ω": value.omega(context)}
            known = ", ".join(
                f"{name} = {constant:.4g}" for name, constant in constants.items() if constant is not None
            )
            facts[key] = f"{value}: {value.max_bytes(context):,} bytes a message, {known}"
    if isinstance(step := base_value(value_for(method, "gossip_step")), int | float):
        facts[name_for(method, "gossip_step")] = f"{step:g}"
    facts["Bytes per agent and step"] = _bytes_per_step(method, instance)
    facts["Memory, beyond the data"] = (
        f"about {format_bytes(instance.memory_needed(method))} of {format_bytes(memory_limit())}"
    )
    return facts


def _bytes_per_step(method: Method, instance: Instance) -> str:
    """Methods count no bytes themselves, so a round is taken and thrown away. Where links change, several are."""
    if first_batch := name_for(method, "first_batch"):
        method = method.model_copy(update={first_batch: method.batch_size})
    local_steps = max(1, given) if isinstance(given := value_for(method, "local_steps"), int) else 1
    run = Run(method.model_copy(update={"steps": max(method.steps or 1, local_steps)}), instance)
    before, steps = run.counts(), local_steps * (math.ceil(STEPS_AVERAGED / local_steps) if instance.timetable else 1)
    while run.step < steps and not run.is_over:
        run.advance(pause_every=steps)
    up, down = ((run.counts()[key] - before[key]) / instance.task.agents / run.step for key in ("bytes", "bytes_down"))
    if instance.timetable:
        return f"{up:,.1f}, the mean of steps 1 to {run.step}"
    digits = int(steps > 1)
    return f"{up:,.{digits}f}" + f" up, {down:,.{digits}f} down" * bool(down)
