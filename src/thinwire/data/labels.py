"""One file's labels: renaming them, naming their classes, and turning them into targets."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.data.samples import Samples, column_key, factorize, first_rows
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import Spellings, require_one_spelling
from thinwire.errors import InputError

FEW_CLASSES = 20  # half-star ratings are classes; measurements are not
MEASUREMENTS = (
    'look like measurements, not classes. Set data.task = "regression", or name another column with data.label. '
    "If they are classes, list a table's label column in data.text_columns"
)


def map_labels(samples: Samples, settings: DataSettings) -> Samples:
    """The file with the labels that `data.label_map` gives it."""
    if not settings.label_map:
        return samples
    labels, codes = factorize(samples.labels)
    # An experiment file's keys arrive in lower case.
    as_key = column_key if isinstance(labels[0], str) else _number
    keys = {as_key(key): key for key in settings.label_map}
    matches = [keys.get(as_key(label)) for label in labels]
    samples = replace(samples, label_map_keys=tuple(sorted({key for key in matches if key is not None})))
    names = [label if key is None else settings.label_map[key] for label, key in zip(labels, matches, strict=True)]
    numbers = list(map(_number, names))
    if settings.task == "regression" and None not in numbers:
        return replace(samples, labels=np.array(numbers)[codes])
    if samples.label_map_keys:
        return replace(samples, labels=np.array(list(map(_class_name, names)), object)[codes], classes=0)
    return samples


def class_names(samples: Samples) -> list[str]:
    """The classes of a training file, sorted so that they say nothing about the order of its rows."""
    labels, codes = factorize(samples.labels)
    found = {label: samples.where(row, samples.label) for label, row in zip(labels, first_rows(codes), strict=True)}
    fractions = [label for label in found if isinstance(label, float) and not label.is_integer()]
    if fractions and len(found) > FEW_CLASSES:
        raise InputError(
            f"{found[fractions[0]]}: the label {fractions[0]} and {len(found) - 1:,} others {MEASUREMENTS}"
        )
    places = {_class_name(label): where for label, where in found.items()}
    require_one_spelling(places, "Join them in data.label_map")
    return sorted({*places, *map(str, range(samples.classes))})


def count_classes(labels: np.ndarray) -> Counter[str]:
    """The number of labels of each class."""
    return Counter(map(_class_name, labels.tolist()))


def may_be_measurements(samples: Samples) -> bool:
    """Whether the labels are numbers that nothing shows to be classes."""
    return not samples.classes and samples.labels.dtype.kind not in "OU"


def require_repeated_labels(samples: Samples) -> None:
    """Refuse labels that differ in nearly every row, before they are sent to other sites as the names of classes."""
    distinct = len(factorize(samples.labels)[0])
    if not samples.classes and distinct > max(FEW_CLASSES, 0.9 * len(samples)):
        raise InputError(
            f"{samples.where(0, samples.label)}: there are {distinct:,} different labels in {len(samples):,} rows, "
            'like names or measurements. Check data.label, or set data.task = "regression". If they are classes, '
            "state them in data.classes"
        )


def encode_labels(samples: Samples, classes: tuple[str, ...] | None, are_stated: bool) -> np.ndarray:
    """Positions in `classes`, or the labels themselves for regression."""
    if classes is None:
        if samples.labels.dtype.kind in "OU":
            row = next((row for row, label in enumerate(samples.labels) if _number(label) is None), 0)
            raise InputError(
                f"{samples.where(row, samples.label)}: regression needs numbers, and this is "
                f"{str(samples.labels[row])!r}. Remove data.task, set data.label_map, or check data.label"
            )
        return samples.labels.astype(np.float64)
    position: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    spellings = Spellings(classes)
    labels, codes = factorize(samples.labels)
    targets = np.array([position.get(spellings.find(_class_name(label)), -1) for label in labels], np.int64)[codes]
    row = int(targets.argmin())
    if targets[row] < 0:
        fault = "data.classes lacks" if are_stated else "no training row has"
        raise InputError(
            f"{samples.where(row, samples.label)}: {fault} the label {_class_name(labels[codes[row]])!r}. "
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
