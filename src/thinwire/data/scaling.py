"""Standardising the inputs with the mean and deviation of every site's training rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.data.rows import Gather, Rows, Schema, gather_lists
from thinwire.memory import require_memory


def agree_on_scaling(blocks: list[Any], schema: Schema, gather: Gather) -> Schema:
    """Pool the moments of each block of inputs. They are added in agent order, so the layout changes no bit."""
    width = int(np.prod(schema.input_shape))
    require_memory(200 * width * len(blocks), f"standardising {width:,} features", "Remove data.standardize")
    moments = gather_lists(gather, [_moments(block) for block in blocks])
    counts, means, variances = (np.array(column, np.float64) for column in zip(*moments, strict=True))
    weights = (counts / counts.sum())[:, None]
    mean = (weights * means).sum(axis=0)
    deviation = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(axis=0))
    scale = np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)  # a constant differs by round-off alone
    if schema.pixel_scale is not None:
        return replace(schema, pixel_scale=(float(1 / scale[0]), float(-mean[0] / scale[0])))
    if schema.index_base is not None:
        mean = np.zeros_like(mean)  # centring would fill a sparse array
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


def _moments(inputs: Any) -> list[Any]:
    """The count, and the mean and variance of each feature. The pixels of images count as one feature."""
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
    return [inputs.shape[0], mean.ravel().tolist(), variance.ravel().tolist()]
