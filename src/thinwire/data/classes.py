"""From the facts about every file to the classes."""

import re

from thinwire.data.codes import require_distinct_codes
from thinwire.data.facts import FileFacts
from thinwire.data.labels import FEW_CLASSES, MEASUREMENTS
from thinwire.data.rows import FIRST_RULES
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import join_spellings, require_one_spelling
from thinwire.errors import InputError


def agree_on_classes(files: list[FileFacts], settings: DataSettings, rules: int) -> tuple[str, ...]:
    """The classes that the settings state, or else every class that some site trains on, in rising order."""
    if isinstance(settings.classes, int):
        return tuple(map(str, range(settings.classes)))
    if settings.classes:
        return settings.classes

    places: dict[str, str] = {}
    for file in files:
        for name in file.classes:
            places.setdefault(name, _labels_of(file))
    names = list(places)
    if rules != FIRST_RULES:
        require_one_spelling(places, "Join them in data.label_map")
        names = _join_classes(names)
    if len(names) < 2:
        raise InputError(
            f"{files[0].origin}: every label is {names[0]!r}, and training needs two classes. "
            "Check the file and data.label"
        )
    sizes = [file.rows_with_number_labels for file in files if not file.is_test]
    if all(sizes) and _are_measurements(list(map(float, names)), sum(sizes)):
        raise InputError(
            f"{_labels_of(files[0])}: {len(names):,} different labels in {sum(sizes):,} rows {MEASUREMENTS}"
        )
    require_distinct_codes(
        [(text, value, _labels_of(file)) for file in files for text, value in file.label_spellings.items()]
    )
    names.sort()
    try:
        return tuple(sorted(names, key=float))
    except ValueError:
        return tuple(sorted(names, key=str.casefold))


def _labels_of(file: FileFacts) -> str:
    return f"{file.origin}, column {file.label!r}" if file.label else file.origin


def _join_classes(names: list[str]) -> list[str]:
    """One spelling of each class. An alphabet's letters stay apart, and so do codes such as 2 and 2.0 beside 2.5."""
    is_alphabet = sum(len(name) == 1 for name in names) > FEW_CLASSES
    are_codes = any(re.fullmatch(r"\d+\.\d*[1-9]\d*", name) for name in names)

    def stays_apart(name: str) -> bool:
        return (is_alphabet and len(name) == 1) or (are_codes and bool(re.fullmatch(r"[\d.]+", name)))

    apart = [name for name in names if stays_apart(name)]
    return apart + join_spellings(name for name in names if not stays_apart(name))


def _are_measurements(labels: list[float], rows: int) -> bool:
    """Whole prices and counts seldom repeat. Nor need classes in small data, but they are numbered from 0 or 1."""
    numbered = min(labels) in (0, 1) and max(labels) < 2 * len(labels)
    return len(labels) > FEW_CLASSES and rows / len(labels) < (1.1 if numbered else 10)
