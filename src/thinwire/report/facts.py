"""What the page says in words: the set-up, the runs' messages and the settings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from thinwire.report.results import Results, labelled_series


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
    facts = {name.title(): f"{data[name]:,}" for name in ("agents", "parameters") if data.get(name)}
    if sizes := data.get("sizes"):
        facts["Rows per agent"] = f"{min(sizes):,}" + (f" to {max(sizes):,}" if max(sizes) > min(sizes) else "")
    if network.get("topology"):
        facts["Graph"] = str(network["topology"])
    if network.get("spectral_gap") is not None:
        facts["Spectral gap"] = f"{network['spectral_gap']:.3g}"
    return facts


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
