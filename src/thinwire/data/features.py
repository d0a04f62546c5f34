"""From the facts about every file to the model's inputs: columns, categories, width and index base."""

from thinwire.data.dictionary import entries_for
from thinwire.data.facts import LIBSVM, TABLE, ColumnFacts, FileFacts, facts_by_column
from thinwire.data.rows import FIRST_RULES, Schema
from thinwire.data.samples import Samples, column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import MISSING, OTHER, are_gaps, join_spellings, require_one_spelling, spelling_key
from thinwire.errors import InputError


def agree_on_features(files: list[FileFacts], own: Samples, settings: DataSettings, rules: int) -> Schema:
    """The inputs that suit all the files. The first sets the order of columns, and `own` is any one of ours."""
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
    width = settings.features or max(file.largest_index for file in files) + 1 - base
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
    for name, reports in columns.items():
        entry = dictionary.get(name)
        if entry and entry.is_complete:
            texts = entry.categories
        else:
            texts = _agree_on_categories(name, reports, rules, has_other)
        if texts:
            categories[name] = texts
    width = len(columns) - len(categories) + sum(map(len, categories.values()))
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
    if odd := sorted(in_first ^ in_other):
        has, lacks = (first, other) if odd[0] in in_first else (other, first)
        raise InputError(
            f"{lacks.origin} lacks the column {odd[0]!r} that {has.origin} has. Add it, or list it in data.ignore"
        )


def _agree_on_categories(
    name: str, reports: list[tuple[FileFacts, ColumnFacts]], rules: int, has_other: bool
) -> tuple[str, ...] | None:
    """The categories of one column, or None if it holds numbers."""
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
    names = list(places)
    if rules != FIRST_RULES:
        require_one_spelling(places, "Join them with the column's map in data.dictionary")
        names = join_spellings(names)
    if MISSING not in names and any(column.is_blank for _, column in reports):
        names.append(MISSING)
    names = sorted(sorted(names), key=str.casefold)
    if has_other:
        return (*(text for text in names if spelling_key(text) != OTHER), OTHER)
    return tuple(names)
