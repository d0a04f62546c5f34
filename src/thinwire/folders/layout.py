"""The names in an output folder."""

import re
from pathlib import Path
from typing import Any

PRIVATE = ".thinwire"
"""Holds the record of thinwire's files, and the locks."""
RESULTS = ("metrics.csv", "summary.json", "events.csv", "report.html", "figures", "tables", "models", "checkpoints")
TUNING = ("tuned.toml", "trials.csv")
CHECKPOINT_FILE = re.compile(r"\.?(step|metrics)-\d{9,}\.part-\d+-of-\d+\.(safetensors|jsonl)(\.partial)?")


def run_name(index: int, label: str, seed: int) -> str:
    """Names a run's model and its folder of checkpoints. `index` is the method's place, from 0."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60]
    return f"{index + 1}-{plain}-seed-{seed}"


def run_names(settings: dict[str, Any]) -> set[str]:
    """Of saved settings, which have a list of methods, or in a checkpoint one method under its place."""
    methods = settings["method"]
    places = enumerate(methods) if isinstance(methods, list) else methods.items()
    return {run_name(int(place), method["label"], seed) for place, method in places for seed in settings["seeds"]}


def model_name(run: str) -> str:
    return f"models/{run}.safetensors"


def checkpoint_files(folder: Path, run: str) -> list[str]:
    paths = sorted((folder / "checkpoints" / run).glob("*"))
    return [f"checkpoints/{run}/{path.name}" for path in paths if CHECKPOINT_FILE.fullmatch(path.name)]
