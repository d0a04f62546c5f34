"""Preparing new training data as a saved model's was, so that each input and class keeps its meaning."""

from dataclasses import replace

from thinwire.data.dictionary import entries_for
from thinwire.data.rows import Schema
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.data.spellings import OTHER, Spellings
from thinwire.errors import InputError

_REMEDY = "Make the data match, or start without model.init"


def adopt_dictionary(settings: DataSettings, saved: Schema) -> DataSettings:
    """The settings with the saved model's dictionary. New data may have its own `map` and `missing`."""
    given = entries_for(saved.columns or (), settings.dictionary)
    taken = set(map(column_key, given))
    dictionary = {name: entry for name, entry in settings.dictionary.items() if column_key(name) not in taken}
    for name in saved.columns or ():
        before = saved.dictionary.get(name)
        now = given.get(name)
        if before and now:
            now = before.model_copy(update=now.model_dump(exclude_defaults=True))
        if now and now.is_complete:
            trained = (before.range if before else None, saved.categories.get(name))
            if (now.range, now.categories) != trained:
                raise InputError(
                    f"data.dictionary gives the column {name!r} another range or other categories than the saved model "
                    "takes. Remove them, or start without model.init"
                )
        if entry := now or before:
            dictionary[name] = entry
    return settings.model_copy(update={"dictionary": dictionary})


def adopt_inputs(found: Schema, saved: Schema, settings: DataSettings) -> Schema:
    if (settings.task == "classification") != bool(saved.classes):
        raise InputError(f"the saved model is not for {settings.task}. Check data.task")
    if settings.standardize and not (saved.scale or saved.pixel_scale):
        raise InputError("the saved model takes inputs that are not standardised. Remove data.standardize")
    if saved.columns and found.columns:
        _require_known_columns(found, saved)
    elif _form(found) != _form(saved):
        raise InputError(f"the saved model takes {_form(saved)}, and this data holds {_form(found)}. {_REMEDY}")
    if settings.index_base not in (None, saved.index_base):
        raise InputError(f"the saved model counts features from {saved.index_base}. Remove data.index_base")
    dictionary = entries_for(saved.columns or (), found.dictionary)
    return replace(saved, label=found.label, sites=None, dictionary=dictionary)


def adopt_classes(found: tuple[str, ...] | None, saved: Schema) -> tuple[str, ...] | None:
    spellings = Spellings(saved.classes or ())
    if new := [name for name in found or () if spellings.find(name) is None]:
        raise InputError(f"the saved model has no class {new[0]!r}. Give it one of its own in data.label_map")
    return saved.classes


def _form(schema: Schema) -> str:
    if schema.columns or schema.index_base is not None:
        return "a table" if schema.columns else "LIBSVM rows"
    return f"arrays of {'bytes' if schema.pixel_scale else 'numbers'} with shape {schema.input_shape}"


def _require_known_columns(found: Schema, saved: Schema) -> None:
    ours = {column_key(name): found.categories.get(name) for name in found.columns or ()}
    theirs = {column_key(name): saved.categories.get(name) for name in saved.columns or ()}
    if extra := sorted(ours.keys() - theirs.keys()):
        raise InputError(f"the saved model has no input for the column {extra[0]!r}. List it in data.ignore")
    for name, categories in theirs.items():
        if name not in ours:
            raise InputError(f"the data lacks the column {name!r}, which the saved model takes. {_REMEDY}")
        if bool(categories) != bool(ours[name]):
            kinds = "text" if categories else "numbers"
            raise InputError(f"the saved model takes {kinds} in the column {name!r}. Check data.text_columns")
        spellings = Spellings(categories or ())
        new = [text for text in ours[name] or () if text != OTHER and spellings.find(text) is None]
        if new and not saved.has_other:
            raise InputError(f"the saved model has no input for {new[0]!r} in the column {name!r}. {_REMEDY}")
