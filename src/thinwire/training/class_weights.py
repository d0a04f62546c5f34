"""Weighs the classes in a task's loss. Only the number of each class's rows leaves a process, for "balanced"."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from thinwire.objectives.chunking import even_parts
from thinwire.objectives.models import WeightedLoss, logistic_loss, sigmoid_loss
from thinwire.objectives.problem import Task
from thinwire.objectives.shards import Pool, Shards

ROWS_AT_ONCE = 256


def weigh_classes(
    task: Task, given: Literal["balanced"] | Mapping[Any, float] | Sequence[float] | None, gather: Gather
) -> Task:
    """Return the task with each row's loss multiplied by the weight of its class. All processes must call it."""
    if given is None:
        return task
    if task.loss not in (F.cross_entropy, logistic_loss, sigmoid_loss):
        raise InputError(
            "class_weight is for the built-in classifiers and for F.cross_entropy. A loss of your own must do its own "
            "weighing"
        )
    counts = _count_rows(task.train)
    classes_seen = max(len(counts), len(_count_rows(task.test)) if task.test else 0)
    known_classes = task.schema.classes if task.schema else None
    classes = known_classes or tuple(map(str, range(max(gather(classes_seen)))))
    if isinstance(given, str):
        if given.lower() != "balanced":
            raise InputError(f'class_weight must be "balanced", or a weight for each class, not {given!r}')
        weights = _balanced(np.pad(counts, (0, len(classes) - len(counts))), gather)
    elif isinstance(given, Mapping):
        by_place = {class_place(str(name), classes, "class_weight"): weight for name, weight in given.items()}
        weights = [by_place.get(place, 1.0) for place in range(len(classes))]
    else:
        weights = np.ravel(given).tolist()
        # A user's module may know of classes that no row has.
        has_too_many = known_classes and len(weights) > len(classes)
        if len(weights) < len(classes) or has_too_many:
            raise InputError(f"class_weight has {len(weights)} weights for the classes {', '.join(classes[:20])}")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights) or not any(weights):
        raise InputError(f"class_weight must be numbers that are not negative, and not all 0, but is {given}")
    return replace(task, loss=WeightedLoss(task.loss, torch.tensor(weights, dtype=torch.float64)))


def class_place(name: str, classes: Sequence[str], key: str) -> int:
    """Return the place of the class that `key` names. Any case matches, as a file's keys arrive in lower case."""
    matches = [place for place, other in enumerate(classes) if column_key(other) == column_key(name)]
    if not matches:
        raise unknown(f"class in {key}:", name, classes[:100])
    if len(matches) > 1 and not (key == "model.positive" and name in classes):
        raise InputError(f"{key}: the class {name!r} differs from another by case alone. Rename it in data.label_map")
    return classes.index(name) if name in classes else matches[0]


def _balanced(our_counts: np.ndarray, gather: Gather) -> list[float]:
    """Return the weights with which each class that occurs counts as much as any other, over all agents."""
    counts = sum_of(map(np.array, gather(our_counts.tolist())))
    return (counts.sum() / (np.count_nonzero(counts) * counts.clip(1))).tolist()


def _count_rows(shards: Shards) -> np.ndarray:
    """Count the rows of each class, up to the highest that occurs."""
    all_labels = [np.zeros(0, int)]
    for targets in _targets(shards):
        labels = np.asarray(targets.cpu() if isinstance(targets, torch.Tensor) else targets)
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or (labels < 0).any():
            raise InputError(f"class_weight needs one label for each row of the {shards.kind}: a whole number from 0")
        all_labels.append(labels)
    return np.bincount(np.concatenate(all_labels))


def _targets(shards: Shards) -> Iterator[Any]:
    """Yield all targets in batches, as a `Dataset` may not fit into memory."""
    if isinstance(shards, Pool):
        yield shards.targets
        return
    for agent, size in enumerate(shards.sizes.tolist()):
        if size:
            for rows in even_parts(size, ROWS_AT_ONCE):
                yield shards.take(agent, rows)[1]
