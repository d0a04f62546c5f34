"""Refusing files that can be read together, but seem to mean different things.

Each of these mistakes would otherwise train a model that looks fine and is not.
"""

from collections import Counter
from collections.abc import Iterable

from thinwire.data.agreement.facts import TABLE, ColumnReports, FileFacts, facts_by_column, training_files
from thinwire.data.rows import Schema
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import Spellings, are_gaps, list_texts, spelling_key
from thinwire.errors import InputError, unknown

_TENFOLD = 10 - 1e-9  # so that round-off does not decide
_VALUES_LISTED = 5


def require_named_columns(files: list[FileFacts], settings: DataSettings) -> None:
    """Refuse a column in the settings that no site has. One that only some have may well be ignored."""
    training = training_files(files)
    if any(file.form != TABLE for file in training):
        return
    for name, key in settings.named_columns.items():
        if all(name in file.lacks for file in training):
            error = unknown("column", name, facts_by_column(training))
            raise InputError(f"no site has a column that data.{key} names: {error}")


def require_same_meanings(files: list[FileFacts], settings: DataSettings) -> None:
    """Refuse a site that has its own words for the categories or the classes, or its own units."""
    training = training_files(files)
    for name, reports in facts_by_column(training).items():
        _require_shared_values(name, reports)
        _require_same_units(name, reports)
    if not settings.classes:
        _require_shared_classes(training)


def require_known_categories(late_files: list[FileFacts], schema: Schema) -> None:
    """Refuse a site that comes after the start with a category for which the model has no input."""
    for file in late_files:
        for column in file.columns:
            known = schema.categories_of(column.name)
            if not known:
                continue
            new = [text for text in Spellings(known).unknown(column.categories or ()) if not are_gaps([text])]
            if new:
                raise InputError(
                    f"{file.origin}, column {column.name!r}: the run began without the category {new[0]!r}, so the "
                    "model has no input for it. Change those rows, or start all sites anew"
                )


def _require_shared_values(name: str, reports: ColumnReports) -> None:
    values_by_file = [_by_spelling_key(column.values()) for _, column in reports]
    everyones = _by_spelling_key(text for values in values_by_file for text in values.values())
    files_with_value = Counter(key for values in values_by_file for key in values)
    for (file, _), ours in zip(reports, values_by_file, strict=True):
        shares_none = all(files_with_value[key] == 1 for key in ours)
        if shares_none and 2 <= len(ours) < len(everyones):
            theirs = {key: text for key, text in everyones.items() if key not in ours}
            raise InputError(
                f"{file.origin}, column {name!r}: it has {_listed(ours)}, and shares none with the other sites, which "
                f"have {_listed(theirs)}. In data.dictionary, give the column a map if these mean the same, or else "
                "list all its categories. If it names people, list it in data.ignore"
            )


def _require_same_units(name: str, reports: ColumnReports) -> None:
    sizes = [(abs(column.size), file.origin) for file, column in reports if column.size]
    if not sizes:
        return
    smallest, smallest_file = min(sizes)
    largest, largest_file = max(sizes)
    if largest >= _TENFOLD * smallest:
        raise InputError(
            f"the column {name!r} seems to be in other units at some sites: it is around {smallest:g} in "
            f"{smallest_file}, and around {largest:g} in {largest_file}. Convert it, or if the units are the same, "
            "give its range in data.dictionary"
        )


def _require_shared_classes(files: list[FileFacts]) -> None:
    """Refuse a site with a pair of classes that no site mixes with any other, as they may be its own yes and no."""
    classes_by_file = [_by_spelling_key(file.classes) for file in files]
    everyones = _by_spelling_key(name for file in files for name in file.classes)
    are_numbers = all(name.lstrip("-").isdecimal() for name in everyones.values())
    # Numbered classes may be dealt out in pairs on purpose, but three pairs of words are three ways to say yes and no.
    if len(everyones) < 4 or (len(everyones) > 4 and are_numbers):
        return
    for file, ours in zip(files, classes_by_file, strict=True):
        if len(ours) != 2:
            continue
        stands_apart = all(other.keys() <= ours.keys() or other.keys().isdisjoint(ours) for other in classes_by_file)
        if stands_apart:
            theirs = {key: name for key, name in everyones.items() if key not in ours}
            raise InputError(
                f"{file.origin} has the classes {_listed(ours)}, and the other sites have {_listed(theirs)}. Join "
                "those that mean the same in data.label_map, or if all differ, list them in data.classes"
            )


def _by_spelling_key(texts: Iterable[str]) -> dict[str, str]:
    return {spelling_key(text): text for text in texts}


def _listed(texts: dict[str, str]) -> str:
    return list_texts(sorted(texts.values()), _VALUES_LISTED)
