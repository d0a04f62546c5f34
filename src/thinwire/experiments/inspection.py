"""Runs `thinwire inspect`: says what an experiment would cost and disclose, without training."""

import json
import math
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from thinwire.compressors import Compressor, Context
from thinwire.data import preview_facts
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.jobs import make_instance
from thinwire.graphs.timetable import Timetable
from thinwire.memory import format_bytes, memory_limit
from thinwire.methods.base import Facts, Method
from thinwire.methods.roles import name_for, round_steps, value_for
from thinwire.methods.schedule import base_value
from thinwire.privacy.allowance import Grant
from thinwire.sites.roster import Roster
from thinwire.teams.cluster import Cluster
from thinwire.training.budget import Budget
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.transport.collectives import OneAgent

STEPS_AVERAGED = 50
"""Where links change, bytes are a mean over at least so many steps."""
MOST_SIZES_LISTED = 12


def inspect_experiment(experiment: Experiment, runs: int = 1) -> Iterator[tuple[str, Facts]]:
    """Yield a heading and its facts: first for the data and the graph, and then for each method.

    `runs` is the number of runs in all cases of the file, which at sites share a privacy budget.
    """
    instance = make_instance(experiment, experiment.settings.seeds[0])
    yield experiment.title, _shared_facts(instance)
    for given in experiment.methods:
        method = instance.prepare(given)
        if instance.privacy:  # what theory has to say rests on exact gradients
            own_facts = _noise_facts(method, instance, runs)
        else:
            own_facts = method.inspection_facts(instance.start(), instance.objective, instance.network())
        yield method.label or method.name, _costs(method, instance) | own_facts


def count_runs(experiments: Collection[Experiment]) -> int:
    return sum(len(experiment.methods) * len(experiment.settings.seeds) for experiment in experiments)


def inspect_own_noise(experiments: Collection[Experiment], site: str) -> Iterator[tuple[str, Facts]]:
    """Yield the noise that a site would add in each private method. Only its own files are read."""
    for experiment in experiments:
        if not (experiment.roster and experiment.settings.privacy):
            continue
        alone = Cluster(OneAgent(experiment.roster.names.index(site)))
        instance = make_instance(experiment, experiment.settings.seeds[0], alone)
        instance.check_data()
        facts = {}
        for given in experiment.methods:
            (grant,) = _grants(instance.prepare(given), instance, count_runs(experiments))
            facts[given.label or given.name] = _describe_grants([grant])
        yield f"The noise that {site} would add in {experiment.title}, with {_budget(instance)}", facts


def _noise_facts(method: Method, instance: Instance, runs: int) -> Facts:
    """Say what noise each agent gets in the simulator, and at real sites if several runs share the budget there."""
    facts = {"Privacy": _budget(instance)}
    kinds = {"Noise": 1} if runs == 1 else {"Simulated noise": 1, f"Noise if {runs} runs share ε": runs}
    for heading, sharers in kinds.items():
        grants = _grants(method, instance, sharers)
        if len(grants) > MOST_SIZES_LISTED or all(grant == grants[0] for grant in grants):
            facts[heading] = _describe_grants(grants)
            continue
        for agent, grant in enumerate(grants):
            owner = instance.names[agent] if instance.names else f"agent {agent}"
            facts[f"{heading}, {owner}"] = _describe_grants([grant])
    return facts


def _grants(method: Method, instance: Instance, runs: int) -> list[Grant]:
    """Return each local agent's grant, if this is the first of so many runs and nothing is spent yet."""
    assert instance.privacy
    budget = Budget(instance.privacy, [str(number) for number in range(runs)])
    return budget.fund("0", method, instance).allowance.grants


def _budget(instance: Instance) -> str:
    privacy = instance.privacy
    assert privacy
    words = f"ε = {privacy.epsilon:g}, δ = {privacy.delta:g}, clip = {privacy.clip:g}"
    return f"{words}, but repeatable and so NOT private" if privacy.repeatable else words


def _describe_grants(grants: list[Grant]) -> str:
    def span(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{value:.4g}" for value in (min(values), max(values))))

    noise = span([grant.noise_multiplier for grant in grants])
    rate = span([grant.sample_rate for grant in grants])
    return f"σ = {noise}, for {grants[0].planned:,} queries that take a row with the chance {rate}"


def inspect_roster(roster: Roster) -> Facts:
    """Return a line on each site of a sites file, and name the sites that hold its graph together."""
    roster.require_connected()
    facts = {}
    for name in roster.names:
        parts = [roster.address(name) or "dials out only", f"neighbours: {', '.join(roster.neighbour_names(name))}"]
        if roster.certificate_path(name).is_file():
            certificate = roster.certificate(name)
            state = certificate.lapse or f"has the SHA-256 {certificate.fingerprint}"
            parts.append(f"its certificate {state}")
        facts[name] = "; ".join(parts)
    facts["Splits the graph if lost"] = ", ".join(roster.critical) or "no one site"
    return facts


def inspect_disclosure(experiments: Collection[Experiment], site: str) -> Iterator[tuple[str, Facts]]:
    """Yield what a site would send about its data, under a heading for each file. Only its own are read.

    A further case or seed may hold out other rows, and so adds the facts that differ.
    """
    shown: list[tuple[str, Facts]] = []
    for experiment in experiments:
        for seed in experiment.settings.seeds:
            for title, facts in _disclosure(experiment, seed, site):
                if (title, facts) not in shown:
                    is_further = any(title == earlier for earlier, _ in shown)
                    yield f"{title}, for {experiment.title} with seed {seed}" if is_further else title, facts
                    shown.append((title, facts))


def _disclosure(experiment: Experiment, seed: int, site: str) -> Iterator[tuple[str, Facts]]:
    assert experiment.roster
    saved = experiment.start.schema if experiment.start else None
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
    if experiment.settings.pool:
        further["after each run"] = _pooled_in_words(experiment)
    if further:
        yield f"What else {site} would send about its data", further


def _pooled_in_words(experiment: Experiment) -> str:
    outside = ". ε does not cover these" if experiment.settings.privacy else ""
    histogram = ", and a histogram of each class's scores" if "auc" in experiment.model.metrics else ""
    sums = f"its sums of losses and of right and wrong answers{histogram}"
    return f"its own results, and {sums}, unless pool = false{outside}"


def _as_lines(sent: dict[str, Any]) -> Facts:
    """Return every key and value of a message, with a line for each column."""
    lines = {key.replace("_", " "): _as_json(value) for key, value in sent.items() if key != "columns"}
    for column in sent.get("columns", []):
        facts = [f"{key.replace('_', ' ')} {_as_json(value)}" for key, value in column.items() if key != "name"]
        lines[f"column {column['name']!r}"] = "; ".join(facts) or "nothing but its name"
    return lines


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _shared_facts(instance: Instance) -> Facts:
    sizes = instance.objective.all_sizes
    facts = {"Agents": f"{len(sizes):,}", "Training rows": f"{sum(sizes):,}"}
    if len(sizes) <= MOST_SIZES_LISTED:
        facts["Shard sizes"] = ", ".join(map(str, sizes))
    else:
        facts["Shard sizes"] = f"{min(sizes)} to {max(sizes)}, median {np.median(sizes):g}"
    schema = instance.task.schema
    if schema and schema.classes:
        facts["Classes"] = str(len(schema.classes))
    facts["Parameters d"] = f"{instance.objective.size:,}"
    if graph := instance.graph:
        facts["Graph"] = f"{graph.name}, {len(graph.links):,} links"
        facts["Spectral gap ρ"] = f"{graph.spectral_gap:.4g}"
        facts["|W - I|"] = f"{graph.spread:.4g}"
    if instance.timetable:
        facts |= _conditions(instance.timetable)
    return facts


def _conditions(timetable: Timetable) -> Facts:
    conditions = timetable.conditions
    keys = set(conditions.changes) - {"event"}
    if timetable.can_close:
        keys.add("forget")
    given = conditions.model_dump(mode="json", include=keys)
    facts = {key: textwrap.shorten(json.dumps(value), 200, placeholder=" ...") for key, value in given.items()}
    for step in sorted({event.step for event in conditions.event}):
        facts[f"At step {step:,}"] = ", ".join(str(event) for event in conditions.event if event.step == step)
    return facts


def _costs(method: Method, instance: Instance) -> Facts:
    context = instance.network().context
    facts = {key: _describe_compressor(value, context) for key, value in method if isinstance(value, Compressor)}
    gossip_step = base_value(value_for(method, "gossip_step"))
    if isinstance(gossip_step, int | float):
        facts[name_for(method, "gossip_step")] = f"{gossip_step:g}"
    facts["Bytes per agent and step"] = _bytes_per_step(method, instance)
    needed = format_bytes(instance.memory_needed(method))
    facts["Memory, beyond the data"] = f"about {needed} of {format_bytes(memory_limit())}"
    return facts


def _describe_compressor(compressor: Compressor, context: Context) -> str:
    constants = {"δ": compressor.as_contraction(context).delta(context), "ω": compressor.omega(context)}
    known = ", ".join(f"{name} = {constant:.4g}" for name, constant in constants.items() if constant is not None)
    return f"{compressor}: {compressor.max_bytes(context):,} bytes a message, {known}"


def _bytes_per_step(method: Method, instance: Instance) -> str:
    """Measure what an agent sends, by taking a round and throwing it away. Methods count no bytes themselves."""
    if first_batch := name_for(method, "first_batch"):  # a large one would take long, and sends no more
        method = method.model_copy(update={first_batch: method.batch_size})
    one_round = round_steps(method)
    rounds = math.ceil(STEPS_AVERAGED / one_round) if instance.timetable else 1
    steps = rounds * one_round

    run = Run(method.model_copy(update={"steps": max(method.steps or 1, one_round)}), instance)
    before = run.counts()
    while run.step < steps and not run.is_over:
        run.advance(pause_every=steps)
    after = run.counts()
    up = (after["bytes"] - before["bytes"]) / instance.task.agents / run.step
    down = (after["bytes_down"] - before["bytes_down"]) / instance.task.agents / run.step

    if instance.timetable:
        return f"{up:,.1f}, the mean of steps 1 to {run.step}"
    style = ",.1f" if steps > 1 else ",.0f"
    return f"{up:{style}} up, {down:{style}} down" if down else f"{up:{style}}"
