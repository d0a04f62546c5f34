"""Filling a table's missing numbers with the mean of every site's training rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from thinwire.data.rows import Gather, Rows, Schema, gather_lists
from thinwire.data.samples import MISSING
from thinwire.errors import InputError


def agree_on_fill(blocks: Iterable[np.ndarray], schema: Schema, gather: Gather) -> Schema:
    """Pool the sums of each block of training inputs. They are added in agent order, so the layout changes no bit."""
    positions = _numeric_positions(schema)
    ours = []
    for block in blocks:
        known = ~np.isnan(block)
        ours.append([block.sum(0, where=known).tolist(), known.sum(0).tolist()])
    sums, counts = np.sum(gather_lists(gather, ours), axis=0)
    fill: dict[str, float | str] = {name: MISSING for name, texts in schema.categories.items() if MISSING in texts}
    for name, position in positions.items():
        if not counts[position]:
            raise InputError(f"no training row has a value in the column {name!r}. List it in data.ignore")
        fill[name] = float(sums[position] / counts[position])
    return replace(schema, fill=fill)


def fill_in(rows: Rows, schema: Schema) -> None:
    means = np.zeros(schema.input_shape)
    for name, position in _numeric_positions(schema).items():
        means[position] = schema.fill[name]
    np.copyto(rows.inputs, means, where=np.isnan(rows.inputs))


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
