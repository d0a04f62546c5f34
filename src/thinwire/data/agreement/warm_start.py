"""Training on from a saved model (`model.init`). New data gets its schema, so that each weight keeps its meaning."""

from dataclasses import replace

from thinwire.data.dictionary import Entry, entries_for
from thinwire.data.rows import Schema
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import OTHER, Spellings
from thinwire.errors import InputError

_REMEDY = "Make the data match, or start without model.init"


def with_saved_dictionary(settings: DataSettings, saved: Schema) -> DataSettings:
    """Add the saved model's dictionary to the settings. New data may have its own `map` and `missing`."""
    new_entries = entries_for(saved.columns or (), settings.dictionary)
    model_columns = set(map(column_key, new_entries))
    dictionary = {name: entry for name, entry in settings.dictionary.items() if column_key(name) not in model_columns}
    for name in saved.columns or ():
        if name in new_entries:
            dictionary[name] = _merge_entry(name, new_entries[name], saved)
        elif name in saved.dictionary:
            dictionary[name] = saved.dictionary[name]
    return settings.model_copy(update={"dictionary": dictionary})


def _merge_entry(name: str, new: Entry, saved: Schema) -> Entry:
    """Lay a column's new entry over its saved one. It must not change the inputs that the column becomes."""
    old = saved.dictionary.get(name, Entry())
    merged = old.model_copy(update=new.model_dump(exclude_defaults=True))
    has_same_inputs = merged.range == old.range and merged.categories == saved.categories.get(name)
    if merged.is_complete and not has_same_inputs:
        raise InputError(
            f"data.dictionary gives the column {name!r} another range or other categories than the saved model "
            "takes. Remove them, or start without model.init"
        )
    return merged


def keep_saved_inputs(found: Schema, saved: Schema, settings: DataSettings) -> Schema:
    """Return the saved schema for the new data, if the inputs `found` in that data fit it."""
    if (settings.task == "classification") != bool(saved.classes):
        raise InputError(f"the saved model is not for {settings.task}. Check data.task")
    if settings.standardize and not (saved.scale or saved.pixel_scale):
        raise InputError("the saved model takes inputs that are not standardised. Remove data.standardize")
    if saved.columns and found.columns:
        _require_saved_columns(found, saved)
    elif _form(found) != _form(saved):
        raise InputError(f"the saved model takes {_form(saved)}, and this data holds {_form(found)}. {_REMEDY}")
    if settings.index_base not in (None, saved.index_base):
        raise InputError(f"the saved model counts features from {saved.index_base}. Remove data.index_base")
    dictionary = entries_for(saved.columns or (), found.dictionary)
    return replace(saved, label=found.label, sites=None, dictionary=dictionary)


def keep_saved_classes(found: tuple[str, ...], saved: Schema) -> tuple[str, ...] | None:
    """Return the saved classes, if they include all those `found` in the new data."""
    if new := Spellings(saved.classes or ()).unknown(found):
        raise InputError(f"the saved model has no class {new[0]!r}. Give it one of its own in data.label_map")
    return saved.classes


def _form(schema: Schema) -> str:
    if schema.columns:
        return "a table"
    if schema.index_base is not None:
        return "LIBSVM rows"
    kind = "bytes" if schema.pixel_scale else "numbers"
    return f"arrays of {kind} with shape {schema.input_shape}"


def _require_saved_columns(found: Schema, saved: Schema) -> None:
    found_columns = _categories_by_column(found)
    saved_columns = _categories_by_column(saved)
    if extra := sorted(found_columns.keys() - saved_columns.keys()):
        raise InputError(f"the saved model has no input for the column {extra[0]!r}. List it in data.ignore")
    for name, categories in saved_columns.items():
        if name not in found_columns:
            raise InputError(f"the data lacks the column {name!r}, which the saved model takes. {_REMEDY}")
        if bool(categories) != bool(found_columns[name]):
            kind = "text" if categories else "numbers"
            raise InputError(f"the saved model takes {kind} in the column {name!r}. Check data.text_columns")
        new = [text for text in Spellings(categories).unknown(found_columns[name]) if text != OTHER]
        if new and not saved.has_other:
            raise InputError(f"the saved model has no input for {new[0]!r} in the column {name!r}. {_REMEDY}")


def _categories_by_column(schema: Schema) -> dict[str, tuple[str, ...]]:
    """Return each column's categories under its key. A column of numbers has none."""
    return {column_key(name): schema.categories.get(name, ()) for name in schema.columns or ()}
