"""What the page says in words: the set-up, the runs' messages and the settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from thinwire.report.results import Results, labelled_series

MOST_LISTED = 3


@dataclass(frozen=True)
class Notice:
    label: str
    status: str
    text: str


def notices(results: Sequence[Results]) -> list[Notice]:
    """Each run that did not finish or left a message, and each method's notes once."""
    found = []
    for label, series in labelled_series(results).items():
        for run in series.runs:
            status = run.get("status") or "finished"
            if status != "finished" or run.get("message"):
                who = f"{label}, seed {run.get('seed')}" if len(series.runs) > 1 else label
                found.append(Notice(who, status, run.get("message") or ""))
        notes = dict.fromkeys(note for run in series.runs for note in run.get("notes") or [])
        found += [Notice(label, "note", note) for note in notes]
    return found


def setup_facts(results: Results) -> dict[str, str]:
    data, network = results.summary.get("data") or {}, results.summary.get("network") or {}
    settings = results.summary.get("settings") or {}
    facts = {"Site": results.site} if results.site else {}
    facts |= {name.title(): f"{data[name]:,}" for name in ("agents", "parameters") if data.get(name)}
    if sizes := data.get("sizes"):
        facts["Rows per agent"] = f"{min(sizes):,}" + (f" to {max(sizes):,}" if max(sizes) > min(sizes) else "")
    if network.get("topology"):
        facts["Graph"] = str(network["topology"])
    if network.get("spectral_gap") is not None:
        facts["Spectral gap"] = f"{network['spectral_gap']:.3g}"
    return facts | _condition_facts(settings.get("conditions") or settings.get("network") or {})


def _condition_facts(conditions: Mapping[str, Any]) -> dict[str, str]:
    """Only what differs from a fixed network."""
    turns, link_up = conditions.get("turns"), conditions.get("link_up", 1)
    awake, delay = conditions.get("awake", 1), conditions.get("lag") or conditions.get("delay", 0)
    facts = {
        "Turns": turns if isinstance(turns, str) else _counted(len(turns), "set") + " of links" if turns else "",
        "Links up": _percent(link_up) if link_up < 1 else "",
    }
    if isinstance(awake, list):
        sleepers = {f"agent {agent}": chance for agent, chance in enumerate(awake) if chance < 1}
        facts["Awake"] = _exceptions(sleepers, _percent, "agents")
    elif awake < 1:
        facts["Awake"] = _percent(awake)
    steps = partial(_counted, noun="step")
    if isinstance(delay, list):
        facts["Delay"] = _exceptions({f"link {i}-{j}": late for i, j, late in delay if late}, steps, "links")
    elif delay:
        facts["Delay"] = steps(delay)
    return {name: text for name, text in facts.items() if text}


def _exceptions(values: Mapping[str, float], form: Callable[[float], str], plural: str) -> str:
    if len(values) <= MOST_LISTED:
        return ", ".join(f"{form(value)} for {name}" for name, value in values.items())
    ends = dict.fromkeys(map(form, (min(values.values()), max(values.values()))))
    return f"{' to '.join(ends)} for {len(values):,} {plural}"


def _percent(chance: float) -> str:
    return f"{100 * chance:g}%"


def _counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def network_remark(results: Results) -> str:
    """Why there is no drawing of the graph, if there is none."""
    if network := results.summary.get("network"):
        return "The graph has too many links to draw." if network.get("links") is None else ""
    served = any(method.get("family") == "server" for method in results.summary["methods"].values())
    return "Every agent talks to one server, and to no other agent." if served else ""


def settings_groups(results: Results) -> list[tuple[str, dict[str, str]]]:
    """The experiment's settings, each method's, and the versions, as titled lists of dotted keys."""
    summary = results.summary
    shared = {key: value for key, value in (summary.get("settings") or {}).items() if key not in ("method", "methods")}
    groups = [
        ("Experiment", shared),
        *((label, {"name": series.name, **series.settings}) for label, series in results.series.items()),
        ("Versions and hardware", {**(summary.get("versions") or {}), "hardware": summary.get("hardware")}),
    ]
    return [(title, flat) for title, settings in groups if (flat := _flatten(settings))]


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{key}."))
        elif value is not None:
            flat[f"{prefix}{key}"] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flat
