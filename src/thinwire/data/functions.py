"""`FILE.py:FUNCTION` sources: one PyTorch `Dataset` per agent, never loaded whole."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from thinwire.data.partitions import hold_out
from thinwire.data.rows import Data, Gather, Schema, gather_lists
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError
from thinwire.plugins import load_plugin

_MOST_CLASSES = 10**7


def load_datasets(settings: DataSettings, folder: Path, seed: int, block: range, gather: Gather) -> Data:
    train = [_call(settings.source, folder, agent) for agent in block]
    ours = [_summarise(data, agent, settings) for agent, data in zip(block, train, strict=True)]
    summaries = gather_lists(gather, ours)
    classes = _agree_on_classes(summaries, settings) if settings.task == "classification" else None
    if classes and _agree_on_classes(summaries + ours, settings) != classes:  # a site that came after the start
        raise InputError(f"{settings.source}({block[0]}) has classes that the run began without. Start all sites anew")
    schema = Schema(tuple(summaries[0]["shape"]), classes)

    test: list[Dataset] | None = None
    shared_test = not (settings.test or settings.test_share)
    if settings.test:
        function = load_plugin(settings.test, folder)
        shared_test = callable(function) and not inspect.signature(function).parameters
        test = [_call(settings.test, folder)] if shared_test else [_call(settings.test, folder, a) for a in block]
    elif settings.test_share:
        test = []
        for position, (agent, data) in enumerate(zip(block, train, strict=True)):
            kept, held = hold_out(np.arange(len(data)), settings.test_share, seed, agent)
            train[position] = Subset(data, kept.tolist())
            test.append(Subset(data, held.tolist()))
    return Data(settings.agents or 0, train, test, shared_test, schema)


def summarise_dataset(settings: DataSettings, folder: Path, agent: int) -> dict[str, Any]:
    """What one agent tells the others about its Dataset."""
    return _summarise(_call(settings.source, folder, agent), agent, settings)


def _call(name: str, folder: Path, *agent: int) -> Any:
    function, call = load_plugin(name, folder), f"{name}({', '.join(map(str, agent))})"
    try:
        data = function(*agent)
        if isinstance(data, tuple) and len(data) == 2:
            data = TensorDataset(*map(torch.as_tensor, data))
    except Exception as error:
        raise InputError(f"{call} failed: {type(error).__name__}: {error}") from error
    if isinstance(data, IterableDataset | dict) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"{call} returned a {type(data).__name__}. Return a Dataset with __len__ and __getitem__, "
            "or a pair (inputs, targets)"
        )
    return data


def _summarise(data: Any, agent: int, settings: DataSettings) -> dict[str, Any]:
    """The shape of an input, and the class names or the number of classes."""
    call = f"{settings.source}({agent})"
    if not len(data):
        raise InputError(f"{call} has no rows. Every agent needs at least one")
    inputs = _item(data, 0, call)[0]
    # Inputs that are tuples or dicts have no one shape.
    summary: dict[str, Any] = {"shape": list(getattr(inputs, "shape", ())), "names": None, "count": 0}
    if settings.task == "regression" or settings.classes:
        return summary
    classes = getattr(data, "classes", None)
    if classes is None:
        return summary | {"count": _count_classes(data, call)}
    if isinstance(classes, Iterable):
        return summary | {"names": [str(name) for name in classes]}
    return summary | {"count": int(classes)}


def _item(data: Any, row: int, call: str) -> Any:
    try:
        item = data[row]
    except Exception as error:
        raise InputError(f"{call}, item {row} failed: {type(error).__name__}: {error}") from error
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"{call}, item {row} is not a pair. Each item must be (input, target)")
    return item


def _count_classes(data: Any, call: str) -> int:
    whole = isinstance(data, TensorDataset)  # already in memory, so there is no need to go row by row
    largest = 0
    for target in [data.tensors[1]] if whole else (_item(data, row, call)[1] for row in range(len(data))):
        labels = np.ravel(target)
        numeric = labels.dtype.kind in "biuf"
        wrong = labels[(labels < 0) | (labels >= _MOST_CLASSES) | (labels != np.floor(labels))] if numeric else labels
        if len(wrong):
            raise InputError(
                f"{call} has the target {wrong[0]}. Number the classes from 0, "
                'or set data.task = "regression", or give their number as data.classes'
            )
        largest = max(largest, int(labels.max(initial=0)))
    return largest + 1


def _agree_on_classes(summaries: list[dict[str, Any]], settings: DataSettings) -> tuple[str, ...]:
    """Targets are used as they come, so names keep their order and must be the same at every site."""
    if isinstance(settings.classes, tuple):
        return settings.classes
    named = [(agent, summary["names"]) for agent, summary in enumerate(summaries) if summary["names"]]
    for agent, names in named:
        if names != named[0][1]:
            raise InputError(
                f"{settings.source}: agent {agent} has the classes {names}, but agent {named[0][0]} has "
                f"{named[0][1]}. Number the classes alike at every site, and list them all in `classes`"
            )
    count = settings.classes or max(2, *(summary["count"] for summary in summaries))
    return tuple(named[0][1]) if named else tuple(map(str, range(count)))
