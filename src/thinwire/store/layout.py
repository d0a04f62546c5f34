"""The names of the files in an output folder."""

import re
from pathlib import Path
from typing import Any

METRICS = "metrics.csv"
SUMMARY = "summary.json"
EVENTS = "events.csv"
CHECKPOINTS = "checkpoints"
PRIVATE = ".thinwire"
"""Holds the record of thinwire's files, and the locks."""
RESULTS = (METRICS, SUMMARY, EVENTS, "report.html", "figures", "tables", "models", CHECKPOINTS)
"""The files and folders that a run writes."""
TUNING = ("tuned.toml", "trials.csv")
CHECKPOINT_FILE = re.compile(r"\.?(step|metrics)-\d{9,}\.part-\d+-of-\d+\.(safetensors|jsonl)(\.partial)?")


def run_name(index: int, label: str, seed: int) -> str:
    """Return the name of a run's model and of its folder of checkpoints. `index` is the method's place, from 0."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60]
    return f"{index + 1}-{plain}-seed-{seed}"


def run_names(settings: dict[str, Any]) -> set[str]:
    """Return the runs that saved settings describe. A summary has a list of methods, a checkpoint one by its place."""
    methods = settings["method"]
    places = enumerate(methods) if isinstance(methods, list) else methods.items()
    return {run_name(int(place), method["label"], seed) for place, method in places for seed in settings["seeds"]}


def model_name(run: str) -> str:
    return f"models/{run}.safetensors"


def checkpoint_files(folder: Path, run: str) -> list[str]:
    """Return the names, from `folder` on, of the files that a run's checkpoints have now."""
    paths = sorted((folder / CHECKPOINTS / run).glob("*"))
    return [f"{CHECKPOINTS}/{run}/{path.name}" for path in paths if CHECKPOINT_FILE.fullmatch(path.name)]
