"""Turning one file's inputs into the numbers that a schema asks for."""

from typing import Any

import numpy as np

from thinwire.data.arrow import in_threads, release_memory
from thinwire.data.notes import note_own
from thinwire.data.rows import Schema
from thinwire.data.samples import Categories, Samples, column_key
from thinwire.data.spellings import MISSING, OTHER, Spellings, are_gaps
from thinwire.errors import InputError
from thinwire.memory import require_memory

_ROWS_AT_ONCE = 4096  # so that the rows stay in the processor's cache while their columns are written
_NO_INPUT = -1


def encode_inputs(samples: Samples, schema: Schema, fills_gaps: bool = False) -> Any:
    """The inputs as a dense or sparse array. A gap among numbers stays NaN, unless its column has a range."""
    if schema.index_base is not None:
        return _shift_indices(samples, schema.index_base, schema.input_shape[0])
    if schema.columns is not None:
        return _encode_table(samples, schema, fills_gaps)
    return samples.inputs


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


def _encode_table(samples: Samples, schema: Schema, fills_gaps: bool) -> np.ndarray:
    width = schema.input_shape[0]
    what = f"{samples.origin}, as {len(samples):,} rows of {width:,} inputs,"
    require_memory(16 * len(samples) * width, what, "List text columns with many values in data.ignore")
    cells = {column_key(name): values for name, values in samples.inputs.items()}
    numbers = {}
    categories = {}
    for name, place in schema.places().items():
        column = cells[column_key(name)]
        if name in schema.categories:
            categories[place.start] = _category_numbers(column, name, samples, schema)
        else:
            numbers[place.start] = _numbers(column, name, samples, schema, fills_gaps)
    release_memory()
    inputs = np.zeros((len(samples), width))

    def write(first: int) -> None:
        rows = slice(first, first + _ROWS_AT_ONCE)
        block = inputs[rows]
        for start, chosen in categories.items():
            with_input = np.flatnonzero(chosen[rows] != _NO_INPUT)
            block[with_input, start + chosen[rows][with_input]] = 1
        for start, values in numbers.items():
            block[:, start] = values[rows]

    in_threads(write, range(0, len(samples), _ROWS_AT_ONCE))
    return inputs


def _category_numbers(column: np.ndarray | Categories, name: str, samples: Samples, schema: Schema) -> np.ndarray:
    """Each row's position among the column's categories."""
    if not isinstance(column, Categories):  # this file has no value in the column
        column = Categories([MISSING], np.zeros(len(samples), np.int64))
    known = schema.categories[name]
    position_of = {category: position for position, category in enumerate(known)}
    spellings = Spellings(known)
    positions = []
    unnamed = []
    for code, text in enumerate(column.names):
        if (category := spellings.find(text)) is not None:
            positions.append(position_of[category])
        elif schema.is_described(name):  # the reader has refused all but gaps
            positions.append(_NO_INPUT)
        elif schema.has_other:
            positions.append(position_of[OTHER])
            unnamed.append(code)
        else:
            raise InputError(
                f"{samples.where(int((column.codes == code).argmax()), name)}: the model has no input for {text!r}, "
                "as it began without that category. Change those rows, or train a new model"
            )
    if count := int(np.isin(column.codes, unnamed).sum()):
        note_own(
            f"{samples.origin}, column {name!r}: {count:,} of {len(samples):,} rows have a value that no site named, "
            f"and count as {OTHER}"
        )
    return np.array(positions, np.int64)[column.codes]


def _numbers(
    column: np.ndarray | Categories, name: str, samples: Samples, schema: Schema, fills_gaps: bool
) -> np.ndarray:
    if isinstance(column, Categories):
        return _as_gaps(column, name, samples, fills_gaps)
    entry = schema.dictionary.get(name)
    if entry is None or entry.range is None:
        return column
    lowest, highest = entry.range
    if outside := int(((column < lowest) | (column > highest)).sum()):
        note_own(
            f"{samples.origin}, column {name!r}: {outside:,} of {len(samples):,} values lie outside the range "
            f"{lowest:g} to {highest:g}, and are clipped"
        )
    scaled = (column.clip(lowest, highest) - entry.middle) / ((highest - lowest) / 2)
    return np.nan_to_num(scaled, nan=0.0)


def _as_gaps(column: Categories, name: str, samples: Samples, fills_gaps: bool) -> np.ndarray:
    """Read text such as "None" or a dash as gaps, now that other files have shown that the column holds numbers."""
    for code, text in enumerate(column.names):
        if not are_gaps([text]):
            raise InputError(
                f"{samples.where(int((column.codes == code).argmax()), name)}: {text!r} is text, but other files "
                "have numbers there. Correct it, or list the column in data.text_columns"
            )
    if not fills_gaps:
        raise InputError(
            f"{samples.origin}, column {name!r}: every value is missing, where other files have numbers. Set "
            'data.missing = "fill", or list the column in data.ignore'
        )
    return np.full(len(samples), np.nan)
