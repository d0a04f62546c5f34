"""Filling a table's gaps: with the mean of the training rows, the middle of a range, or a category."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from thinwire.data.rows import Gather, Rows, Schema, gather_lists
from thinwire.data.spellings import MISSING, OTHER
from thinwire.errors import InputError


def measure_fill(blocks: Iterable[np.ndarray], schema: Schema, gather: Gather) -> Schema:
    """Take the means from blocks of encoded training rows. They are added in order, so the layout changes no bit."""
    ours = []
    for block in blocks:
        known = ~np.isnan(block)
        ours.append([block.sum(0, where=known).tolist(), known.sum(0).tolist()])
    sums, counts = np.sum(gather_lists(gather, ours), axis=0)
    means = {}
    for name, place in schema.places().items():
        if name in schema.categories:
            continue
        if not counts[place.start]:
            raise InputError(f"no training row has a value in the column {name!r}. List it in data.ignore")
        means[name] = float(sums[place.start] / counts[place.start])
    return with_fill(schema, means)


def with_fill(schema: Schema, means: dict[str, float]) -> Schema:
    """The schema with what fills each column. `means` has those of the columns of numbers that have no range."""
    fill: dict[str, float | str] = {}
    for name in schema.columns or ():
        if name not in schema.categories:
            fill[name] = schema.dictionary[name].middle if schema.is_described(name) else means[name]
        elif schema.is_described(name) or MISSING in schema.categories[name]:
            fill[name] = MISSING
        elif schema.has_other:
            fill[name] = OTHER
    return replace(schema, fill=fill)


def fill_in(rows: Rows, schema: Schema) -> None:
    """Put the means into the gaps that encoding has left."""
    means = np.zeros(schema.input_shape)
    for name, place in schema.places().items():
        if name not in schema.categories:
            means[place] = schema.fill[name]
    np.copyto(rows.inputs, means, where=np.isnan(rows.inputs))
