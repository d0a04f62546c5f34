"""One file's labels: renaming them, naming their classes, and turning them into targets."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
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
_NO_CLASS = -1


def map_labels(samples: Samples, settings: DataSettings) -> Samples:
    """Rename a file's labels by `data.label_map`, and record which of its keys were used."""
    if not settings.label_map:
        return samples
    labels, codes = factorize(samples.labels)
    # Text matches in any letter case, as an experiment file's keys arrive in lower case. Numbers match by value.
    comparable = column_key if isinstance(labels[0], str) else _as_number
    keys = {comparable(key): key for key in settings.label_map}
    renamed = []
    used_keys = set()
    for label in labels:
        key = keys.get(comparable(label))
        if key is None:
            renamed.append(label)
        else:
            renamed.append(settings.label_map[key])
            used_keys.add(key)
    samples = replace(samples, label_map_keys=tuple(sorted(used_keys)))

    numbers = [_as_number(label) for label in renamed]
    if settings.task == "regression" and None not in numbers:
        return replace(samples, labels=np.array(numbers)[codes])
    if not used_keys:
        return samples
    names = np.array([_class_name(label) for label in renamed], object)
    return replace(samples, labels=names[codes], classes=0)


def class_names(samples: Samples) -> list[str]:
    """Return the classes of a training file, sorted so that they say nothing about the order of its rows."""
    labels, codes = factorize(samples.labels)
    places = {label: samples.where(row, samples.label) for label, row in zip(labels, first_rows(codes), strict=True)}
    fractions = [label for label in labels if isinstance(label, float) and not label.is_integer()]
    if fractions and len(labels) > FEW_CLASSES:
        raise InputError(
            f"{places[fractions[0]]}: the label {fractions[0]} and {len(labels) - 1:,} others {MEASUREMENTS}"
        )
    places_by_name = {_class_name(label): where for label, where in places.items()}
    require_one_spelling(places_by_name, "Join them in data.label_map")
    known_in_advance = map(str, range(samples.classes))
    return sorted({*places_by_name, *known_in_advance})


def count_classes(labels: np.ndarray) -> Counter[str]:
    """Count the labels of each class."""
    return Counter(map(_class_name, labels.tolist()))


def may_be_measurements(samples: Samples) -> bool:
    """Whether the labels are numbers that nothing shows to be classes."""
    return not samples.classes and not _are_text(samples.labels)


def require_repeated_labels(samples: Samples) -> None:
    """Refuse labels that differ in nearly every row, before they are sent to other sites as the names of classes."""
    distinct, _ = factorize(samples.labels)
    if not samples.classes and len(distinct) > max(FEW_CLASSES, 0.9 * len(samples)):
        raise InputError(
            f"{samples.where(0, samples.label)}: there are {len(distinct):,} different labels in {len(samples):,} "
            'rows, like names or measurements. Check data.label, or set data.task = "regression". If they are '
            "classes, state them in data.classes"
        )


@dataclass(frozen=True)
class NumberLabel:
    """One way in which a table spells a label that is a number."""

    spelling: str
    value: float
    where: str

    @property
    def is_plain_integer(self) -> bool:
        """Whether it is a whole number that a float holds exactly, and has no leading zero."""
        return self.value.is_integer() and abs(self.value) < 2**53 and not re.match(r"0\d", self.spelling)


def require_distinct_numbers(labels: list[NumberLabel]) -> None:
    """Refuse codes such as 250.1 and 250.10, or 07 and 7, that would become one class.

    Among plain integers, 1, +1 and 1.0 are one class.
    """
    if all(label.is_plain_integer for label in labels):
        return
    first_by_value: dict[float, NumberLabel] = {}
    for label in labels:
        first = first_by_value.setdefault(label.value, label)
        if first.spelling != label.spelling:
            raise InputError(
                f"{label.where}: {label.spelling!r} is the same number as {first.spelling!r} ({first.where}). If they "
                "are different classes, list the column in data.text_columns. If not, spell them alike, or set "
                'data.task = "regression" for measurements'
            )


def encode_labels(samples: Samples, classes: tuple[str, ...] | None, are_stated: bool) -> np.ndarray:
    """Return each label's position in `classes`, or the labels as floats if there are no classes.

    `are_stated` says whether the classes come from `data.classes`, which a refusal then names.
    """
    if classes is None:
        return _regression_targets(samples)
    position_of: dict[str | None, int] = {name: position for position, name in enumerate(classes)}
    spellings = Spellings(classes)
    labels, codes = factorize(samples.labels)
    names = [_class_name(label) for label in labels]
    positions = [position_of.get(spellings.find(name), _NO_CLASS) for name in names]
    targets = np.array(positions, np.int64)[codes]
    if _NO_CLASS in positions:
        row = int((targets == _NO_CLASS).argmax())
        fault = "data.classes lacks" if are_stated else "no training row has"
        raise InputError(
            f"{samples.where(row, samples.label)}: {fault} the label {names[codes[row]]!r}. "
            f"Give it a training label ({', '.join(classes[:20])}) in data.label_map, or remove the row"
        )
    return targets


def stated_classes(settings: DataSettings) -> tuple[str, ...] | None:
    """Return the names of the classes in `data.classes`, which may give only their number."""
    if isinstance(settings.classes, int):
        return tuple(map(str, range(settings.classes)))
    return settings.classes


def has_stated_class(samples: Samples, classes: tuple[str, ...]) -> np.ndarray:
    """Return for each row whether its label is one of these classes."""
    spellings = Spellings(classes)
    labels, codes = factorize(samples.labels)
    return np.array([spellings.find(_class_name(label)) is not None for label in labels])[codes]


def _regression_targets(samples: Samples) -> np.ndarray:
    if not _are_text(samples.labels):
        return samples.labels.astype(np.float64)
    rows_without_number = (row for row, label in enumerate(samples.labels) if _as_number(label) is None)
    row = next(rows_without_number, 0)
    raise InputError(
        f"{samples.where(row, samples.label)}: regression needs numbers, and this is "
        f"{str(samples.labels[row])!r}. Remove data.task, set data.label_map, or check data.label"
    )


def _are_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "OU"


def _as_number(label: Any) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _class_name(label: Any) -> str:
    """Name the class of a label. The numbers 1, +1 and 1.0 get one name."""
    if isinstance(label, str):
        return label
    return str(int(label)) if label == int(label) else str(label)
