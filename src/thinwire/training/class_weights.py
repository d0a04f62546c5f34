"""Weighing the classes in a task's loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from thinwire.data.rows import Gather
from thinwire.data.samples import column_key
from thinwire.errors import InputError, unknown
from thinwire.metrics.tallies import sum_of
from thinwire.objectives.models import WeightedLoss, logistic_loss, sigmoid_loss
from thinwire.objectives.passes import even_parts
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool, Shards

ROWS_AT_ONCE = 256


def weigh_classes(
    task: Task, given: Literal["balanced"] | Mapping[Any, float] | Sequence[float] | None, gather: Gather
) -> Task:
    """Only the number of each class's rows leaves a process, and only for `"balanced"`."""
    if given is None:
        return task
    if task.loss not in (F.cross_entropy, logistic_loss, sigmoid_loss):
        raise InputError(
            "class_weight is for the built-in classifiers and for F.cross_entropy. A loss of your own must do its own "
            "weighing"
        )
    ours, tested = _counts(task.train), _counts(task.test) if task.test else np.zeros(0)
    known = task.schema and task.schema.classes
    classes = known or tuple(map(str, range(max(gather(max(len(ours), len(tested)))))))
    if isinstance(given, str):
        if given.lower() != "balanced":
            raise InputError(f'class_weight must be "balanced", or a weight for each class, not {given!r}')
        counts = sum_of(map(np.array, gather(np.pad(ours, (0, len(classes) - len(ours))).tolist())))
        weights = (counts.sum() / (np.count_nonzero(counts) * counts.clip(1))).tolist()
    elif isinstance(given, Mapping):
        by_place = {class_place(str(name), classes, "class_weight"): weight for name, weight in given.items()}
        weights = [by_place.get(place, 1.0) for place in range(len(classes))]
    elif len(weights := np.ravel(given).tolist()) < len(classes) or (known and len(weights) > len(classes)):
        raise InputError(f"class_weight has {len(weights)} weights for the classes {', '.join(classes[:20])}")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights) or not any(weights):
        raise InputError(f"class_weight must be numbers that are not negative, and not all 0, but is {given}")
    return replace(task, loss=WeightedLoss(task.loss, torch.tensor(weights, dtype=torch.float64)), link=None)


def class_place(name: str, classes: Sequence[str], key: str) -> int:
    """An experiment file's keys arrive in lower case, so a name may match in any case."""
    matches = [place for place, other in enumerate(classes) if column_key(other) == column_key(name)]
    if not matches:
        raise unknown(f"class in {key}:", name, classes[:100])
    if len(matches) > 1 and not (key == "model.positive" and name in classes):
        raise InputError(f"{key}: the class {name!r} differs from another by case alone. Rename it in data.label_map")
    return classes.index(name) if name in classes else matches[0]


def _counts(shards: Shards) -> np.ndarray:
    parts: list[Any] = [shards.targets] if isinstance(shards, Pool) else []
    for i, size in enumerate([] if parts else shards.sizes.tolist()):
        parts += [shards.take(i, rows)[1] for rows in even_parts(size, ROWS_AT_ONCE)] if size else []
    labels = [np.asarray(part.cpu() if isinstance(part, torch.Tensor) else part) for part in parts]
    if any(part.ndim != 1 or part.dtype.kind not in "iu" or (part < 0).any() for part in labels):
        raise InputError(f"class_weight needs one label for each row of the {shards.kind}: a whole number from 0")
    return np.bincount(np.concatenate([np.zeros(0, int), *labels]))
