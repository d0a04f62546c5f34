"""From the facts about every file to the model's inputs and classes."""

import logging
import re
from dataclasses import replace

from thinwire.data.agreement.conflicts import require_known_categories, require_named_columns, require_same_meanings
from thinwire.data.agreement.exchange import SharedFacts, from_shared_facts
from thinwire.data.agreement.facts import LIBSVM, TABLE, ColumnReports, FileFacts, facts_by_column, training_files
from thinwire.data.agreement.warm_start import keep_saved_classes, keep_saved_inputs
from thinwire.data.dictionary import entries_for
from thinwire.data.labels import FEW_CLASSES, MEASUREMENTS, NumberLabel, require_distinct_numbers, stated_classes
from thinwire.data.rows import FIRST_RULES, Schema
from thinwire.data.samples import Samples, column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, are_gaps, join_spellings, require_one_spelling, spelling_key
from thinwire.errors import InputError

log = logging.getLogger("thinwire")


def agree_on_schema(facts: SharedFacts, own: Samples, settings: DataSettings, saved: Schema | None) -> Schema:
    """Derive the inputs and the classes. The result has no fill or scaling yet, unless it has those of `saved`.

    `own` is any file of this process. `saved` is the schema of a model that is to be trained further.
    """
    files = facts.files
    checks_conflicts = facts.rules != FIRST_RULES
    with from_shared_facts():
        if checks_conflicts:
            require_named_columns(files, settings)
        schema = _agree_on_inputs(files, own, settings, facts.rules)
        if checks_conflicts:
            require_same_meanings(files, settings)
        if saved:
            schema = keep_saved_inputs(schema, saved, settings)
        if settings.task == "classification":
            classes = _agree_on_classes(files, settings, facts.rules)
            schema = replace(schema, classes=keep_saved_classes(classes, saved) if saved else classes)

    if facts.late:
        # A site that comes late must pass the checks that the first sites passed, and fit the inputs that they settled.
        _agree_on_inputs(files + facts.late, own, settings, facts.rules)
        require_known_categories(facts.late, schema)
        if checks_conflicts:
            require_same_meanings(files + facts.late, settings)
    _note_unused_label_map(files, settings)
    return replace(schema, rules=facts.rules)


# Inputs


def _agree_on_inputs(files: list[FileFacts], own: Samples, settings: DataSettings, rules: int) -> Schema:
    """Derive the inputs that suit all the files. The first file sets the order of a table's columns."""
    first = files[0]
    for other in files:
        if other.form != first.form:
            raise InputError(
                f"{other.origin} holds {other.form}, but {first.origin} holds {first.form}. "
                "Save all training and test files in one form"
            )
    if first.form != TABLE and (settings.columns or settings.dictionary or settings.missing != "refuse"):
        raise InputError(
            f"data.columns, data.dictionary and data.missing are for tables. Remove them for {first.origin}"
        )
    if first.form == LIBSVM:
        return _agree_on_indices(files, settings)
    if settings.features is not None or settings.index_base is not None:
        raise InputError(f"data.features and data.index_base are for LIBSVM files. Remove them for {first.origin}")
    if first.form == TABLE:
        return _agree_on_columns(files, settings, rules)
    return Schema(own.inputs.shape[1:], pixel_scale=own.pixel_scale, label=own.label)


def _agree_on_indices(files: list[FileFacts], settings: DataSettings) -> Schema:
    base = settings.index_base
    if base is None:
        base = 0 if any(file.has_index_zero for file in files) else 1
    largest_index = max(file.largest_index for file in files)
    width = settings.features or largest_index + 1 - base
    if not width:
        raise InputError(f"{files[0].origin} has labels but no features. Add INDEX:VALUE pairs to its lines")
    return Schema((width,), index_base=base)


def _agree_on_columns(files: list[FileFacts], settings: DataSettings, rules: int) -> Schema:
    for other in files[1:]:
        _require_same_columns(files[0], other)
    columns = facts_by_column(files)
    dictionary = entries_for(columns, settings.dictionary)
    # The input for other values is there whether or not a site has any, as to ask would reveal that it does.
    has_other = rules != FIRST_RULES and settings.has_own_files and settings.min_rows > 1
    categories = {}
    width = 0
    for name, reports in columns.items():
        entry = dictionary.get(name)
        if entry and entry.is_complete:
            texts = entry.categories
        else:
            texts = _agree_on_categories(name, reports, rules, has_other)
        if texts:
            categories[name] = texts
        width += len(texts) if texts else 1
    return Schema(
        (width,),
        label=files[0].label,
        columns=tuple(columns),
        categories=categories,
        dictionary=dictionary,
        has_other=has_other and bool(categories),
    )


def _require_same_columns(first: FileFacts, other: FileFacts) -> None:
    in_first = {column_key(column.name) for column in first.columns}
    in_other = {column_key(column.name) for column in other.columns}
    if in_first == in_other:
        return
    name = min(in_first ^ in_other)
    has, lacks = (first, other) if name in in_first else (other, first)
    raise InputError(
        f"{lacks.origin} lacks the column {name!r} that {has.origin} has. Add it, or list it in data.ignore"
    )


def _agree_on_categories(name: str, reports: ColumnReports, rules: int, has_other: bool) -> tuple[str, ...] | None:
    """Derive the categories of one column. Return None if it holds numbers."""
    with_text = [(file, column.categories) for file, column in reports if column.categories is not None]
    with_numbers = [file for file, column in reports if column.categories is None and not column.is_blank]
    if with_numbers:
        for file, texts in with_text:
            if not are_gaps(texts):
                raise InputError(
                    f"{file.origin}, column {name!r}: this is text, but {with_numbers[0].origin} has numbers there. "
                    "Correct it, or list the column in data.text_columns"
                )
    if with_numbers or not with_text:
        return None

    places: dict[str, str] = {}
    for file, texts in with_text:
        for text in texts:
            places.setdefault(text, f"{file.origin}, column {name!r}")
    categories = list(places)
    if rules != FIRST_RULES:
        require_one_spelling(places, "Join them with the column's map in data.dictionary")
        categories = join_spellings(categories)
    if MISSING not in categories and any(column.is_blank for _, column in reports):
        categories.append(MISSING)
    categories = _sort_texts(categories)
    if has_other:
        categories = [text for text in categories if spelling_key(text) != OTHER]
        categories.append(OTHER)
    return tuple(categories)


def _sort_texts(texts: list[str]) -> list[str]:
    """Sort texts without regard to letter case, which only breaks ties."""
    return sorted(texts, key=lambda text: (text.casefold(), text))


# Classes


def _agree_on_classes(files: list[FileFacts], settings: DataSettings, rules: int) -> tuple[str, ...]:
    """Return the classes that the settings state, or else every class that some agent trains on, in rising order."""
    if stated := stated_classes(settings):
        return stated

    places: dict[str, str] = {}
    for file in files:
        for name in file.classes:
            places.setdefault(name, _place_of_labels(file))
    names = list(places)
    if rules != FIRST_RULES:
        require_one_spelling(places, "Join them in data.label_map")
        names = _join_classes(names)
    if len(names) < 2:
        raise InputError(
            f"{files[0].origin}: every label is {names[0]!r}, and training needs two classes. "
            "Check the file and data.label"
        )
    _require_no_measurements(names, files)
    number_labels = []
    for file in files:
        for spelling, value in file.label_spellings.items():
            number_labels.append(NumberLabel(spelling, value, _place_of_labels(file)))
    require_distinct_numbers(number_labels)
    try:
        return tuple(sorted(sorted(names), key=float))
    except ValueError:  # not all are numbers
        return tuple(_sort_texts(names))


def _place_of_labels(file: FileFacts) -> str:
    return f"{file.origin}, column {file.label!r}" if file.label else file.origin


def _join_classes(names: list[str]) -> list[str]:
    """Keep one spelling of each class. An alphabet's letters stay apart, and so do codes like 2 and 2.0 beside 2.5."""
    is_alphabet = sum(len(name) == 1 for name in names) > FEW_CLASSES
    has_fractions = any(re.fullmatch(r"\d+\.\d*[1-9]\d*", name) for name in names)
    apart = []
    joinable = []
    for name in names:
        is_letter = is_alphabet and len(name) == 1
        is_code = has_fractions and re.fullmatch(r"[\d.]+", name)
        if is_letter or is_code:
            apart.append(name)
        else:
            joinable.append(name)
    return apart + join_spellings(joinable)


def _require_no_measurements(names: list[str], files: list[FileFacts]) -> None:
    """Refuse many numbers that seldom repeat, such as whole prices or counts.

    The classes of a small data set need not repeat much either, but they are numbered from 0 or 1.
    """
    sizes = [file.rows_with_number_labels for file in training_files(files)]
    if not all(sizes) or len(names) <= FEW_CLASSES:
        return
    values = [float(name) for name in names]
    are_numbered = min(values) in (0, 1) and max(values) < 2 * len(values)
    fewest_rows_per_class = 1.1 if are_numbered else 10
    if sum(sizes) / len(values) < fewest_rows_per_class:
        raise InputError(
            f"{_place_of_labels(files[0])}: {len(names):,} different labels in {sum(sizes):,} rows {MEASUREMENTS}"
        )


def _note_unused_label_map(files: list[FileFacts], settings: DataSettings) -> None:
    if settings.classes:  # then no site says which labels it has, and each refuses any that the map has missed
        return
    used = {key for file in files for key in file.label_map_keys}
    if unused := sorted(settings.label_map.keys() - used):
        log.warning("no file has these labels of data.label_map: %s", ", ".join(map(repr, unused)))
