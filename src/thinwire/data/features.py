"""Agreeing on the inputs (columns, categories, width, index base), and encoding each file to match."""

from typing import Any

import numpy as np

from thinwire.data.arrow import in_threads, release_memory
from thinwire.data.rows import Gather, Schema, gather_lists
from thinwire.data.samples import MISSING, Categories, Samples, column_key, require_one_spelling
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError
from thinwire.memory import require_memory

Summary = dict[str, Any]

_ROWS_AT_ONCE = 4096  # so that the rows stay in the processor's cache while their columns are written


def agree_on_features(files: list[Samples], settings: DataSettings, gather: Gather) -> Schema:
    """The inputs that suit every site's files. The first agent's training file sets the order of columns."""
    summaries = gather_lists(gather, ours := [_summarise(samples) for samples in files])
    schema = _schema(summaries, files[0], settings)
    if late := [summary for summary in ours if summary not in summaries]:  # a site that came after the start
        for name, texts in _schema(summaries + late, files[0], settings).categories.items():
            for text in sorted(set(texts) - set(schema.categories.get(name, ()))):
                raise InputError(
                    f"{late[0]['origin']}, column {name!r}: the run began without the category {text!r}, so the model "
                    "has no input for it. Change those rows, or start all sites anew"
                )
    return schema


def encode_inputs(samples: Samples, schema: Schema) -> Any:
    if schema.index_base is not None:
        return _shift_indices(samples, schema.index_base, schema.input_shape[0])
    if schema.columns is not None:
        return _one_hot(samples, schema.columns, schema.categories, schema.input_shape[0])
    return samples.inputs


def _schema(summaries: list[Summary], own: Samples, settings: DataSettings) -> Schema:
    first = summaries[0]
    for other in summaries:
        if other["form"] != first["form"]:
            raise InputError(
                f"{other['origin']} holds {other['form']}, but {first['origin']} holds {first['form']}. "
                "Save all training and test files in one form"
            )
    if "columns" not in first and (settings.columns or settings.missing != "refuse"):
        raise InputError(f"data.columns and data.missing are for tables. Remove them for {first['origin']}")
    if "largest" in first:
        return _agree_on_indices(summaries, settings)
    if settings.features is not None or settings.index_base is not None:
        raise InputError(f"data.features and data.index_base are for LIBSVM files. Remove them for {first['origin']}")
    if "columns" in first:
        return _agree_on_columns(summaries)
    return Schema(own.inputs.shape[1:], pixel_scale=own.pixel_scale, label=own.label)


def _summarise(samples: Samples) -> Summary:
    """All that leaves a site about one file's inputs."""
    inputs, summary = samples.inputs, {"origin": samples.origin}
    if isinstance(inputs, np.ndarray):
        kind = "bytes" if inputs.dtype == np.uint8 else "numbers"
        return {**summary, "form": f"arrays of {kind} with shape {inputs.shape[1:]}"}
    if isinstance(inputs, dict):
        columns = [[name, _texts(cells)] for name, cells in inputs.items()]
        return {**summary, "form": "a table", "label": samples.label, "columns": columns}
    indices = inputs.indices
    return {**summary, "form": "LIBSVM rows", "largest": int(indices.max(initial=0)), "zero": bool(0 in indices)}


def _texts(cells: np.ndarray | Categories) -> list[str] | None:
    """A column's categories, or None for numbers. A column with no value may be either, and has no categories."""
    if isinstance(cells, Categories):
        return sorted(cells.names)
    return [] if np.isnan(cells).all() else None


def _agree_on_indices(summaries: list[Summary], settings: DataSettings) -> Schema:
    base = settings.index_base
    if base is None:
        base = 0 if any(summary["zero"] for summary in summaries) else 1
    width = settings.features or max(summary["largest"] for summary in summaries) + 1 - base
    if not width:
        raise InputError(f"{summaries[0]['origin']} has labels but no features. Add INDEX:VALUE pairs to its lines")
    return Schema((width,), index_base=base)


def _shift_indices(samples: Samples, base: int, width: int) -> Any:
    from scipy.sparse import csr_array

    inputs = samples.inputs
    indices = inputs.indices - base
    if len(outside := np.flatnonzero((indices < 0) | (indices >= width))):
        row = int(np.searchsorted(inputs.indptr, outside[0], side="right")) - 1
        remedy = "Set data.index_base = 0" if indices[outside[0]] < 0 else "Raise data.features, or remove it"
        index = inputs.indices[outside[0]]
        raise InputError(f"{samples.where(row)}: index {index} is outside {base} to {width - 1 + base}. {remedy}")
    return csr_array((inputs.data, indices, inputs.indptr), shape=(len(samples), width))


def _agree_on_columns(summaries: list[Summary]) -> Schema:
    first = summaries[0]
    names = {column_key(name): name for name, _ in first["columns"]}
    origins: dict[str, dict[str, str]] = {key: {} for key in names}
    numeric: dict[str, str] = {}
    blank = set()
    for summary in summaries:
        columns = {column_key(name): texts for name, texts in summary["columns"]}
        if odd := sorted(columns.keys() ^ names.keys()):
            has, lacks = (first, summary) if odd[0] in names else (summary, first)
            raise InputError(
                f"{lacks['origin']} lacks the column {odd[0]!r} that {has['origin']} has. "
                "Add it, or list it in data.ignore"
            )
        for key, texts in columns.items():
            if texts is None:
                numeric.setdefault(key, summary["origin"])
            elif not texts:
                blank.add(key)
            for category in texts or ():
                origins[key].setdefault(category, f"{summary['origin']}, column {names[key]!r}")
    categories = {}
    for key, places in origins.items():
        if places and key in numeric:
            raise InputError(
                f"{next(iter(places.values()))}: this is text, but {numeric[key]} has numbers there. "
                "Correct it, or list the column in data.text_columns"
            )
        if places:
            require_one_spelling(places)
            texts = {*places, MISSING} if key in blank else {*places}
            categories[names[key]] = tuple(sorted(sorted(texts), key=str.casefold))
    width = len(names) - len(categories) + sum(map(len, categories.values()))
    return Schema((width,), label=first["label"], columns=tuple(names.values()), categories=categories)


def _one_hot(
    samples: Samples, columns: tuple[str, ...], categories: dict[str, tuple[str, ...]], width: int
) -> np.ndarray:
    what = f"{samples.origin}, as {len(samples):,} rows of {width:,} inputs,"
    require_memory(16 * len(samples) * width, what, "List text columns with many values in data.ignore")
    cells = {column_key(name): values for name, values in samples.inputs.items()}
    start, numeric, ones = 0, {}, []
    for name in columns:
        column = cells[column_key(name)]
        if name in categories:
            if not isinstance(column, Categories):  # this file has no value in the column
                column = Categories([MISSING], np.zeros(len(samples), np.int64))
            position = {category: start + offset for offset, category in enumerate(categories[name])}
            ones.append(np.array([position[text] for text in column.names])[column.codes])
            start += len(position)
        else:
            numeric[start] = column
            start += 1
    release_memory()
    inputs = np.zeros((len(samples), width))

    def write(first: int) -> None:
        rows = slice(first, first + _ROWS_AT_ONCE)
        block = inputs[rows]
        for positions in ones:
            block[np.arange(len(block)), positions[rows]] = 1
        for start, column in numeric.items():
            block[:, start] = column[rows]

    in_threads(write, range(0, len(samples), _ROWS_AT_ONCE))
    return inputs
