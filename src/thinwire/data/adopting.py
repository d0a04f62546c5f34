"""Preparing new training data as a saved model's was, so that each input and class keeps its meaning."""

from dataclasses import replace

from thinwire.data.rows import Schema
from thinwire.data.samples import column_key
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError

_REMEDY = "Make the data match, or start without model.init"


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
    return replace(saved, label=found.label, sites=None)


def adopt_classes(found: tuple[str, ...] | None, saved: Schema) -> tuple[str, ...] | None:
    for name in (name for name in found or () if name not in (saved.classes or ())):
        raise InputError(f"the saved model has no class {name!r}. Give it one of its own in data.label_map")
    return saved.classes


def _form(schema: Schema) -> str:
    if schema.columns or schema.index_base is not None:
        return "a table" if schema.columns else "LIBSVM rows"
    return f"arrays of {'bytes' if schema.pixel_scale else 'numbers'} with shape {schema.input_shape}"


def _require_known_columns(found: Schema, saved: Schema) -> None:
    ours, theirs = (
        {column_key(name): schema.categories.get(name) for name in schema.columns or ()} for schema in (found, saved)
    )
    for name in sorted(ours.keys() - theirs.keys()):
        raise InputError(f"the saved model has no input for the column {name!r}. List it in data.ignore")
    for name, categories in theirs.items():
        if name not in ours:
            raise InputError(f"the data lacks the column {name!r}, which the saved model takes. {_REMEDY}")
        if bool(categories) != bool(ours[name]):
            kinds = "text" if categories else "numbers"
            raise InputError(f"the saved model takes {kinds} in the column {name!r}. Check data.text_columns")
        for text in sorted(set(ours[name] or ()) - set(categories or ())):
            raise InputError(f"the saved model has no input for {text!r} in the column {name!r}. {_REMEDY}")
