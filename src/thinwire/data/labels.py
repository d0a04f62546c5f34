"""Agreeing on the classes, and turning labels into targets."""

from typing import Any

import numpy as np

from thinwire.data.rows import Gather, gather_lists
from thinwire.data.samples import Samples, factorize, first_places, require_one_spelling
from thinwire.errors import InputError

_MOST_FRACTIONAL_CLASSES = 20  # half-star ratings are classes; measurements are not


def agree_on_classes(train: list[Samples], gather: Gather) -> tuple[str, ...]:
    """Every class that some site trains on, in rising order. Only the names leave a site."""
    places: dict[str, str] = {}
    for samples in train:
        found = first_places(samples, samples.labels, samples.label)
        fractions = [label for label in found if isinstance(label, float) and not label.is_integer()]
        if fractions and len(found) > _MOST_FRACTIONAL_CLASSES:
            raise InputError(
                f"{found[fractions[0]]}: the label {fractions[0]} and {len(found) - 1:,} others look like "
                'measurements, not classes. Set data.task = "regression", or name another column with data.label'
            )
        places = {_class_name(label): where for label, where in found.items()} | places
    names = set(gather_lists(gather, sorted({*places, *map(str, range(train[0].classes))})))
    require_one_spelling({name: places.get(name, "another site's labels") for name in sorted(names)})
    if len(names) < 2:
        raise InputError(
            f"{train[0].origin}: every label is {min(names)!r}, and training needs two classes. "
            "Check the file and data.label"
        )
    try:
        return tuple(sorted(sorted(names), key=float))
    except ValueError:
        return tuple(sorted(sorted(names), key=str.casefold))


def encode_labels(samples: Samples, classes: tuple[str, ...] | None) -> np.ndarray:
    """Positions in `classes`, or the labels themselves for regression."""
    if classes is None:
        if samples.labels.dtype.kind in "OU":
            raise InputError(
                f"{samples.where(0, samples.label)}: regression needs numbers, and this is {str(samples.labels[0])!r}. "
                "Remove data.task, or name another column with data.label"
            )
        return samples.labels.astype(np.float64)
    position = {name: number for number, name in enumerate(classes)}
    labels, codes = factorize(samples.labels)
    targets = np.array([position.get(_class_name(label), -1) for label in labels], np.int64)[codes]
    row = int(targets.argmin())
    if targets[row] < 0:
        raise InputError(
            f"{samples.where(row, samples.label)}: no training row has the label {_class_name(labels[codes[row]])!r}. "
            f"Use the training labels ({', '.join(classes[:20])}), or remove the row"
        )
    return targets


def _class_name(label: Any) -> str:
    """One name for 1, +1 and 1.0."""
    return label if isinstance(label, str) else str(int(label) if label == int(label) else label)
