"""Agreeing on the classes, and turning labels into targets."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.data.rows import Gather, gather_lists
from thinwire.data.samples import Samples, column_key, factorize, first_rows, require_one_spelling
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError

log = logging.getLogger("thinwire")

_FEW_CLASSES = 20  # half-star ratings are classes; measurements are not
_MEASUREMENTS = (
    'look like measurements, not classes. Set data.task = "regression", or name another column with data.label. '
    "If they are classes, list a table's label column in data.text_columns"
)


def map_labels(files: list[Samples], settings: DataSettings, gather: Gather) -> list[Samples]:
    """The files with the labels that `data.label_map` gives them."""
    mapped, used = [], set()
    for samples in files:
        labels, codes = factorize(samples.labels)
        # An experiment file's keys arrive in lower case.
        as_key = column_key if isinstance(labels[0], str) else _number
        keys = {as_key(key): key for key in settings.label_map}
        matches = [keys.get(as_key(label)) for label in labels]
        used |= set(matches)
        names = [label if key is None else settings.label_map[key] for label, key in zip(labels, matches, strict=True)]
        numbers = list(map(_number, names))
        if settings.task == "regression" and None not in numbers:
            samples = replace(samples, labels=np.array(numbers)[codes])
        elif set(matches) != {None}:
            samples = replace(samples, labels=np.array(list(map(_class_name, names)), object)[codes], classes=0)
        mapped.append(samples)
    if unused := sorted(settings.label_map.keys() - gather_lists(gather, list(used))):
        log.warning("no file has these labels of data.label_map: %s", ", ".join(map(repr, unused)))
    return mapped


def agree_on_classes(train: list[Samples], gather: Gather) -> tuple[str, ...]:
    """Every class that some site trains on, in rising order. Only the names and the number of rows leave a site."""
    places: dict[str, str] = {}
    for samples in train:
        labels, codes = factorize(samples.labels)
        found = {label: samples.where(row, samples.label) for label, row in zip(labels, first_rows(codes), strict=True)}
        fractions = [label for label in found if isinstance(label, float) and not label.is_integer()]
        if fractions and len(found) > _FEW_CLASSES:
            raise InputError(
                f"{found[fractions[0]]}: the label {fractions[0]} and {len(found) - 1:,} others {_MEASUREMENTS}"
            )
        for label, where in found.items():
            places.setdefault(_class_name(label), where)
    names = sorted(set(gather_lists(gather, sorted({*places, *map(str, range(train[0].classes))}))))
    elsewhere = {name: "another site's labels" for name in names if name not in places}
    require_one_spelling(elsewhere | places, "Join them in data.label_map")
    if len(names) < 2:
        raise InputError(
            f"{train[0].origin}: every label is {names[0]!r}, and training needs two classes. "
            "Check the file and data.label"
        )
    sizes = gather_lists(gather, [_rows_if_open_numbers(samples) for samples in train])
    if all(sizes) and _are_measurements(list(map(float, names)), sum(sizes)):
        raise InputError(
            f"{train[0].where(0, train[0].label)}: {len(names):,} different labels in {sum(sizes):,} rows "
            + _MEASUREMENTS
        )
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names, key=str.casefold))


def _rows_if_open_numbers(samples: Samples) -> int:
    """0 if the labels are known to be classes."""
    return 0 if samples.classes or samples.labels.dtype.kind in "OU" else len(samples)


def _are_measurements(labels: list[float], rows: int) -> bool:
    """Whole prices and counts seldom repeat. Nor need classes in small data, but they are numbered from 0 or 1."""
    numbered = min(labels) in (0, 1) and max(labels) < 2 * len(labels)
    return len(labels) > _FEW_CLASSES and rows / len(labels) < (1.1 if numbered else 10)


def encode_labels(samples: Samples, classes: tuple[str, ...] | None) -> np.ndarray:
    """Positions in `classes`, or the labels themselves for regression."""
    if classes is None:
        if samples.labels.dtype.kind in "OU":
            row = next((row for row, label in enumerate(samples.labels) if _number(label) is None), 0)
            raise InputError(
                f"{samples.where(row, samples.label)}: regression needs numbers, and this is "
                f"{str(samples.labels[row])!r}. Remove data.task, set data.label_map, or check data.label"
            )
        return samples.labels.astype(np.float64)
    position = {name: number for number, name in enumerate(classes)}
    labels, codes = factorize(samples.labels)
    targets = np.array([position.get(_class_name(label), -1) for label in labels], np.int64)[codes]
    row = int(targets.argmin())
    if targets[row] < 0:
        raise InputError(
            f"{samples.where(row, samples.label)}: no training row has the label {_class_name(labels[codes[row]])!r}. "
            f"Give it a training label ({', '.join(classes[:20])}) in data.label_map, or remove the row"
        )
    return targets


def _number(label: Any) -> float | None:
    try:
        return float(label) if np.isfinite(float(label)) else None
    except ValueError:
        return None


def _class_name(label: Any) -> str:
    """One name for 1, +1 and 1.0."""
    return label if isinstance(label, str) else str(int(label) if label == int(label) else label)
