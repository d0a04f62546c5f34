"""The contract of a method, on real processes."""

import inspect
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from thinwire.compressors import Compressor
from thinwire.compressors.cosine import Cosine
from thinwire.compressors.per_tensor import PerTensor
from thinwire.graphs.conditions import Conditions
from thinwire.methods.base import Method
from thinwire.report import read_results
from thinwire.testing.problem import L2, require, rows

FLOAT32_STEPS = 5
HALF_THE_DIGITS = float(np.finfo(np.float32).eps) ** 0.5
TOLERANCES = {"float64": (1e-9, 1e-12), "float32": (HALF_THE_DIGITS, HALF_THE_DIGITS)}
"""Relative and absolute."""


def check_processes(
    *methods: Method, processes: tuple[int, ...] = (2, 3), steps: int = 100, conditions: Conditions | None = None
) -> None:
    """Check that several processes give the metrics of one to 1e-9, and the same bytes.

    Five agents train on random batches. The bound is for float64. In float32 they must agree to half its digits,
    over the first few steps only: later a rounding error may change what a compressor picks. The agents form a ring, to
    which `conditions` apply.

    The processes import each class from its file, and rebuild a compressor from the attributes that are named like its
    constructor's arguments.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs, labels = rows()
        np.savez(folder / "rows.npz", x=inputs, y=labels)
        experiment = {
            "steps": steps,
            "eval_every": max(1, steps // 4),
            "worst_agent": True,
            "data": {"source": "rows.npz", "agents": 5, "partition": "contiguous"},
            "model": {"name": "logistic", "l2": L2},
            "network": {"topology": "ring"}
            | (conditions.model_dump(mode="json", exclude_none=True) if conditions else {}),
            "method": [_table(method, number) for number, method in enumerate(methods, 1)],
            "case": [
                {"name": "float64", "dtype": "float64"},
                {"name": "float32", "dtype": "float32", "steps": min(steps, FLOAT32_STEPS)},
            ],
        }
        (folder / "contract.toml").write_text(tomli_w.dumps(experiment), "utf-8")
        alone = _run(folder, 1)
        for count in processes:
            for dtype, found in _run(folder, count).items():
                require_same_metrics(alone[dtype], found, f"in {dtype} on {count} processes", dtype)


def require_same_metrics(
    expected: list[dict[str, Any]], found: list[dict[str, Any]], where: str, dtype: str = "float64"
) -> None:
    relative, absolute = TOLERANCES[dtype]
    require(len(found) == len(expected), f"{where} there are {len(found)} rows, not {len(expected)}")
    for ours, theirs in zip(expected, found, strict=True):
        for column, value in ours.items():
            other = theirs[column]
            is_rounded = isinstance(value, float) and "bytes" not in column
            same = value == other or (is_rounded and math.isclose(value, other, rel_tol=relative, abs_tol=absolute))
            told = f"{ours['method']}: {where}, {column} at step {ours['step']} is {other}, not {value}"
            require(same or column == "seconds", told)


def _run(folder: Path, processes: int) -> dict[str, list[dict[str, Any]]]:
    options = ["--out", str(folder / str(processes)), "--processes", str(processes), "--no-report"]
    command = [sys.executable, "-m", "thinwire", "run", str(folder / "contract.toml"), *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"the run on {processes} processes failed: {done.stderr[-2000:]}")
    return {dtype: read_results(folder / str(processes) / dtype).rows for dtype in TOLERANCES}


def _table(method: Method, number: int) -> dict[str, Any]:
    table = method.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"steps"})
    table |= {key: _compressor_name(value) for key, value in method if isinstance(value, Compressor)}
    return table | {"name": _class_name(method) or method.name, "label": f"{number}. {method.name}", "batch_size": 4}


def _compressor_name(compressor: Compressor) -> str:
    if isinstance(compressor, PerTensor | Cosine):
        return _compressor_name(compressor.inner) + str(compressor).removeprefix(str(compressor.inner))
    if name := _class_name(compressor):
        return name + "".join(f":{getattr(compressor, key)}" for key in inspect.signature(type(compressor)).parameters)
    return str(compressor)


def _class_name(instance: object) -> str | None:
    """Return `FILE.py:CLASS`, unless the class is built in."""
    kind = type(instance)
    if kind.__module__.startswith("thinwire."):
        return None
    return f"{Path(inspect.getfile(kind)).resolve()}:{kind.__name__}"
