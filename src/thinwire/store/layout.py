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
LEDGER = f"{PRIVATE}/ledger"
REPORT = ("report.html", "figures", "tables")
RESULTS = (METRICS, SUMMARY, EVENTS, *REPORT, "models", CHECKPOINTS)
"""The files and folders that a run writes."""
TUNING = ("tuned.toml", "trials.csv")
CHECKPOINT_FILE = re.compile(r"\.?(step|metrics)-\d{9,}\.part-\d+-of-\d+\.(safetensors|jsonl)(\.partial)?")


def run_name(index: int, label: str, seed: int) -> str:
    """Return the name of a run's model and of its folder of checkpoints. `index` is the method's place, from 0."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60]
    return f"{index + 1}-{plain}-seed-{seed}"


def method_numbers(settings: dict[str, Any]) -> dict[str, int]:
    """Return each method's number in saved settings, by its label.

    A summary has a list of methods, and a checkpoint one under its number.
    """
    methods = settings["method"]
    numbered = enumerate(methods) if isinstance(methods, list) else methods.items()
    return {method["label"]: int(number) for number, method in numbered}


def run_names(settings: dict[str, Any]) -> set[str]:
    """Return the runs that saved settings describe."""
    numbers = method_numbers(settings)
    return {run_name(number, label, seed) for label, number in numbers.items() for seed in settings["seeds"]}


def model_name(run: str) -> str:
    return f"models/{run}.safetensors"


def checkpoint_files(folder: Path, run: str) -> list[str]:
    """Return the names, from `folder` on, of the files that a run's checkpoints have now."""
    paths = sorted((folder / CHECKPOINTS / run).glob("*"))
    return [f"{CHECKPOINTS}/{run}/{path.name}" for path in paths if CHECKPOINT_FILE.fullmatch(path.name)]
