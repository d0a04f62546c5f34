"""Refusing sites whose files can be read together, but seem to mean different things.

Each of these mistakes would otherwise train a model that looks fine and is not.
"""

from collections import Counter

from thinwire.data.facts import TABLE, ColumnFacts, FileFacts, facts_by_column, values_of
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import spelling_key
from thinwire.errors import InputError, unknown

_TENFOLD = 10 - 1e-9  # so that round-off does not decide
_VALUES_LISTED = 5


def require_named_columns(files: list[FileFacts], settings: DataSettings) -> None:
    """Refuse a column in the settings that no site has. One that only some have may well be ignored."""
    training = [file for file in files if not file.is_test]
    if any(file.form != TABLE for file in training):
        return
    for name, key in settings.named_columns.items():
        if all(name in file.lacks for file in training):
            error = unknown("column", name, facts_by_column(training))
            raise InputError(f"no site has a column that data.{key} names: {error}")


def require_same_meanings(files: list[FileFacts], settings: DataSettings) -> None:
    """Refuse a site that has its own words for the categories or the classes, or its own units."""
    training = [file for file in files if not file.is_test]
    for name, reports in facts_by_column(training).items():
        _require_shared_values(name, reports)
        _require_same_units(name, reports)
    if not settings.classes:
        _require_shared_classes(training)


def _require_shared_values(name: str, reports: list[tuple[FileFacts, ColumnFacts]]) -> None:
    values = [{spelling_key(text): text for text in values_of(column)} for _, column in reports]
    holders = Counter(key for ours in values for key in ours)
    for (file, _), ours in zip(reports, values, strict=True):
        if 2 <= len(ours) < len(holders) and all(holders[key] == 1 for key in ours):
            theirs = {key: text for other in values for key, text in other.items() if key not in ours}
            raise InputError(
                f"{file.origin}, column {name!r}: it has {_listed(ours)}, and shares none with the other sites, which "
                f"have {_listed(theirs)}. In data.dictionary, give the column a map if these mean the same, or else "
                "list all its categories"
            )


def _require_same_units(name: str, reports: list[tuple[FileFacts, ColumnFacts]]) -> None:
    sizes = [(abs(column.size), file.origin) for file, column in reports if column.size]
    if not sizes:
        return
    least, at_least = min(sizes)
    most, at_most = max(sizes)
    if most >= _TENFOLD * least:
        raise InputError(
            f"the column {name!r} seems to be in other units at some sites: it is around {least:g} in {at_least}, and "
            f"around {most:g} in {at_most}. Convert it, or if the units are the same, give its range in data.dictionary"
        )


def _require_shared_classes(files: list[FileFacts]) -> None:
    classes = [{spelling_key(name): name for name in file.classes} for file in files]
    everyones = {key: name for ours in classes for key, name in ours.items()}
    are_numbers = all(name.lstrip("-").isdecimal() for name in everyones.values())
    # Numbered classes may be dealt out in pairs on purpose, but three pairs of words are three ways to say yes and no.
    if len(everyones) < 4 or (len(everyones) > 4 and are_numbers):
        return
    for file, ours in zip(files, classes, strict=True):
        if len(ours) != 2:
            continue
        if all(other.keys() <= ours.keys() or other.keys().isdisjoint(ours) for other in classes):
            theirs = {key: name for key, name in everyones.items() if key not in ours}
            raise InputError(
                f"{file.origin} has the classes {_listed(ours)}, and the other sites have {_listed(theirs)}. Join "
                "those that mean the same in data.label_map, or if all differ, list them in data.classes"
            )


def _listed(texts: dict[str, str]) -> str:
    listed = ", ".join(map(repr, sorted(texts.values())[:_VALUES_LISTED]))
    return f"{listed}, …" if len(texts) > _VALUES_LISTED else listed
