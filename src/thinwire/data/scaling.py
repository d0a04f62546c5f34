"""Standardising the inputs with the mean and deviation of every site's training rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.data.rows import Gather, Rows, Schema, gather_lists
from thinwire.memory import require_memory

Moments = tuple[int, list[float], list[float]]
"""The number of rows, and the mean and the variance of each feature."""


def measure_scaling(blocks: list[Any], schema: Schema, gather: Gather) -> Schema:
    """Take the moments from blocks of encoded training rows."""
    return pool_moments(gather_lists(gather, [moments_of(block) for block in blocks]), schema)


def pool_moments(moments: list[Moments], schema: Schema) -> Schema:
    """The schema with the scaling of all the blocks. They are added in order, so the layout changes no bit."""
    _require_room(len(moments[0][1]), len(moments))
    counts, means, variances = (np.array(column, np.float64) for column in zip(*moments, strict=True))
    weights = (counts / counts.sum())[:, None]
    mean = (weights * means).sum(axis=0)
    return with_scaling(schema, mean, (weights * (variances + (means - mean) ** 2)).sum(axis=0))


def with_scaling(schema: Schema, mean: np.ndarray, variance: np.ndarray) -> Schema:
    """The schema with this scaling of its inputs. Columns that the dictionary describes stay as they are."""
    deviation = np.sqrt(variance)
    scale = np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)  # a constant differs by round-off alone
    if schema.pixel_scale is not None:
        return replace(schema, pixel_scale=(float(1 / scale[0]), float(-mean[0] / scale[0])))
    mean = mean.copy() if schema.index_base is None else np.zeros_like(mean)  # centring would fill a sparse array
    for name, place in schema.places().items():
        if schema.is_described(name):
            mean[place] = 0.0
            scale[place] = 1.0
    return replace(schema, mean=tuple(mean.tolist()), scale=tuple(scale.tolist()))


def apply_scaling(rows: Rows, schema: Schema) -> Rows:
    if schema.scale is None:
        return rows
    mean, scale = np.reshape(schema.mean or (), schema.input_shape), np.reshape(schema.scale, schema.input_shape)
    if isinstance(rows.inputs, np.ndarray):
        return replace(rows, inputs=((rows.inputs - mean) / scale).astype(rows.inputs.dtype, copy=False))
    inputs = rows.inputs.copy()
    inputs.data /= scale[inputs.indices]
    return replace(rows, inputs=inputs)


def moments_of(inputs: Any) -> Moments:
    """The count, and the mean and variance of each feature. The pixels of images count as one feature."""
    _require_room(int(np.prod(inputs.shape[1:])), blocks=1)
    if not isinstance(inputs, np.ndarray):
        from sklearn.utils.sparsefuncs import mean_variance_axis

        mean, variance = mean_variance_axis(inputs, axis=0)
    elif inputs.dtype == np.uint8:
        pieces = np.array_split(inputs.ravel(), inputs.size // 2**20 + 1)  # bincount widens what it counts
        shares = sum(np.bincount(piece, minlength=256) for piece in pieces) / inputs.size
        mean = np.array([(shares * np.arange(256)).sum()])
        variance = np.array([(shares * (np.arange(256) - mean) ** 2).sum()])
    else:
        mean, variance = inputs.mean(axis=0, dtype=np.float64), inputs.var(axis=0, dtype=np.float64)
    return inputs.shape[0], mean.ravel().tolist(), variance.ravel().tolist()


def _require_room(width: int, blocks: int) -> None:
    require_memory(200 * width * blocks, f"standardising {width:,} features", "Remove data.standardize")
