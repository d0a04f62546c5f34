"""Filling a table's missing numbers with the mean of every site's training rows."""

from dataclasses import replace

import numpy as np

from thinwire.data.rows import Gather, Rows, Schema, gather_lists
from thinwire.data.samples import MISSING
from thinwire.errors import InputError


def agree_on_fill(blocks: list[np.ndarray], schema: Schema, gather: Gather) -> Schema:
    """Pool the sums of each block of inputs. They are added in agent order, so the layout changes no bit."""
    positions = _numeric_positions(schema)
    numbers = [block[:, list(positions.values())] for block in blocks]
    ours = [[np.nansum(block, axis=0).tolist(), (~np.isnan(block)).sum(axis=0).tolist()] for block in numbers]
    sums, counts = np.sum(gather_lists(gather, ours), axis=0)
    fill: dict[str, float | str] = {name: MISSING for name, texts in schema.categories.items() if MISSING in texts}
    for name, total, count in zip(positions, sums, counts, strict=True):
        if not count:
            raise InputError(f"no training row has a value in the column {name!r}. List it in data.ignore")
        fill[name] = float(total / count)
    return replace(schema, fill=fill)


def apply_fill(rows: Rows, schema: Schema) -> Rows:
    means = np.zeros(schema.input_shape)
    for name, position in _numeric_positions(schema).items():
        means[position] = schema.fill[name]
    return replace(rows, inputs=np.where(np.isnan(rows.inputs), means, rows.inputs))


def _numeric_positions(schema: Schema) -> dict[str, int]:
    """Where each column of numbers lies among the inputs."""
    positions, start = {}, 0
    for name in schema.columns or ():
        if name in schema.categories:
            start += len(schema.categories[name])
        else:
            positions[name] = start
            start += 1
    return positions
