"""Sources of the form `FILE.py:FUNCTION`: one PyTorch `Dataset` for each agent, which is never loaded whole."""

import inspect
from collections.abc import Iterable, Iterator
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

Summary = dict[str, Any]
"""What an agent tells the others: the `shape` of an input, and the `names` or the `count` of its classes."""


def load_datasets(settings: DataSettings, folder: Path, seed: int, agents: range, gather: Gather) -> Data:
    """Call the user's functions for the local agents, and agree with all others on the classes."""
    train = [_call(settings.source, folder, agent) for agent in agents]
    ours = [_summarise(dataset, agent, settings) for agent, dataset in zip(agents, train, strict=True)]
    everyones = gather_lists(gather, ours)
    classes = None
    if settings.task == "classification":
        classes = _agree_on_classes(everyones, settings)
        # A site that came after the start has received the summaries that the run began with, without its own.
        if _agree_on_classes(everyones + ours, settings) != classes:
            raise InputError(
                f"{settings.source}({agents[0]}) has classes that the run began without. Start all sites anew"
            )
    schema = Schema(tuple(everyones[0]["shape"]), classes)

    test: list[Dataset] | None = None
    shared_test = True
    if settings.test and _takes_no_arguments(settings.test, folder):
        test = [_call(settings.test, folder)]
    elif settings.test:
        shared_test = False
        test = [_call(settings.test, folder, agent) for agent in agents]
    elif settings.test_share:
        shared_test = False
        train, test = _hold_out_rows(train, agents, settings.test_share, seed)
    return Data(settings.agents or 0, train, test, shared_test, schema)


def summarise_dataset(settings: DataSettings, folder: Path, agent: int) -> Summary:
    """Return what one agent would tell the others about its Dataset."""
    return _summarise(_call(settings.source, folder, agent), agent, settings)


def _takes_no_arguments(name: str, folder: Path) -> bool:
    function = load_plugin(name, folder)
    return callable(function) and not inspect.signature(function).parameters


def _call(name: str, folder: Path, *arguments: int) -> Any:
    """Call a user's function, and return the Dataset that it makes."""
    function = load_plugin(name, folder)
    call = f"{name}({', '.join(map(str, arguments))})"
    try:
        dataset = function(*arguments)
        if isinstance(dataset, tuple) and len(dataset) == 2:
            dataset = TensorDataset(*map(torch.as_tensor, dataset))
    except Exception as error:
        raise InputError(f"{call} failed: {type(error).__name__}: {error}") from error
    has_numbered_items = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset | dict) or not has_numbered_items:
        raise InputError(
            f"{call} returned a {type(dataset).__name__}. Return a Dataset with __len__ and __getitem__, "
            "or a pair (inputs, targets)"
        )
    return dataset


def _hold_out_rows(datasets: list[Any], agents: range, share: float, seed: int) -> tuple[list[Dataset], list[Dataset]]:
    train: list[Dataset] = []
    test: list[Dataset] = []
    for agent, dataset in zip(agents, datasets, strict=True):
        training_rows, held_rows = hold_out(np.arange(len(dataset)), share, seed, agent)
        train.append(Subset(dataset, training_rows.tolist()))
        test.append(Subset(dataset, held_rows.tolist()))
    return train, test


def _summarise(dataset: Any, agent: int, settings: DataSettings) -> Summary:
    call = f"{settings.source}({agent})"
    if not len(dataset):
        raise InputError(f"{call} has no rows. Every agent needs at least one")
    shape = _input_shape(dataset, 0, call)
    if settings.is_private and any(_input_shape(dataset, row, call) != shape for row in range(len(dataset))):
        raise InputError(f"under privacy all inputs of {call} need one shape, as that is sent to the others. Pad them")
    summary: Summary = {"shape": shape, "names": None, "count": 0}
    if settings.task == "regression" or settings.classes:
        return summary
    classes = getattr(dataset, "classes", None)
    if classes is None:
        summary["count"] = _count_classes(dataset, call)
    elif isinstance(classes, Iterable):
        summary["names"] = [str(name) for name in classes]
    else:
        summary["count"] = int(classes)
    return summary


def _input_shape(dataset: Any, row: int, call: str) -> list[int]:
    inputs, _ = _item(dataset, row, call)
    return list(getattr(inputs, "shape", ()))  # inputs that are tuples or dicts have no one shape


def _item(dataset: Any, row: int, call: str) -> Any:
    try:
        item = dataset[row]
    except Exception as error:
        raise InputError(f"{call}, item {row} failed: {type(error).__name__}: {error}") from error
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"{call}, item {row} is not a pair. Each item must be (input, target)")
    return item


def _targets(dataset: Any, call: str) -> Iterator[np.ndarray]:
    """Yield all targets of a Dataset, in flat arrays."""
    if isinstance(dataset, TensorDataset):  # it is in memory already, so there is no need to go row by row
        yield np.ravel(dataset.tensors[1])
        return
    for row in range(len(dataset)):
        _, target = _item(dataset, row, call)
        yield np.ravel(target)


def _count_classes(dataset: Any, call: str) -> int:
    """Find the number of classes in one pass over the targets, which must be whole numbers from 0."""
    largest = 0
    for targets in _targets(dataset, call):
        if targets.dtype.kind in "biuf":
            wrong = targets[(targets < 0) | (targets >= _MOST_CLASSES) | (targets != np.floor(targets))]
        else:
            wrong = targets
        if len(wrong):
            raise InputError(
                f"{call} has the target {wrong[0]}. Number the classes from 0, "
                'or set data.task = "regression", or give their number as data.classes'
            )
        largest = max(largest, int(targets.max(initial=0)))
    return largest + 1


def _agree_on_classes(summaries: list[Summary], settings: DataSettings) -> tuple[str, ...]:
    """Return the names of the classes. Targets are used as they come, so all agents must list them in one order."""
    if isinstance(settings.classes, tuple):
        return settings.classes
    names_by_agent = {agent: summary["names"] for agent, summary in enumerate(summaries) if summary["names"]}
    if not names_by_agent:
        largest_count = max(summary["count"] for summary in summaries)
        count = settings.classes or max(2, largest_count)
        return tuple(map(str, range(count)))
    first_agent = min(names_by_agent)
    first_names = names_by_agent[first_agent]
    for agent, names in names_by_agent.items():
        if names != first_names:
            raise InputError(
                f"{settings.source}: agent {agent} has the classes {names}, but agent {first_agent} has "
                f"{first_names}. Number the classes alike at every site, and list them all in `classes`"
            )
    return tuple(first_names)
