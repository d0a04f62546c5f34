"""Gradients of a chain of layers under cross-entropy. A thread takes an agent from end to end, within its cache."""

import numpy as np
from numba import prange

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import LANES, aligned_zeros
from thinwire.kernels.layers import WEIGHTS, Layer, add_gradient, backward, forward

IGNORED = -100
LAYER = np.dtype([(name, np.int64) for name in Layer._fields])


@compiled(parallel=True)
def gradients(
    layers: np.ndarray,
    points: np.ndarray,
    inputs: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    l2: float,
    result: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Fill `losses` with each agent's mean loss, and `result` with its gradient times its weight, plus `l2 x`."""
    for i in prange(len(result)):
        losses[i] = _gradient(layers, points[i], inputs[i], labels[i], weights[i], l2, result[i])


@compiled()
def _gradient(
    layers: np.ndarray, x: np.ndarray, inputs: np.ndarray, labels: np.ndarray, weight: float, l2: float, out: np.ndarray
) -> float:
    total, loss, counted = aligned_zeros(len(x) + LANES, x), 0.0, 0
    for label in labels:
        counted += label != IGNORED
    first = 0
    while layers[first].kind != WEIGHTS:
        first += 1
    for start in range(0, len(labels), LANES):
        values = [_in_lanes(inputs[start : start + LANES])]
        for layer in layers:
            values.append(forward(layer, x, values[-1]))
        slopes = aligned_zeros(len(values[-1]), x)
        loss += _cross_entropy(values[-1], labels[start : start + LANES], slopes)
        for place in range(len(layers) - 1, first - 1, -1):
            if layers[place].kind == WEIGHTS:
                add_gradient(layers[place], values[place], slopes, total)
            if place > first:
                slopes = backward(layers[place], x, values[place], values[place + 1], slopes)
    share, decay = x.dtype.type(weight / max(1, counted)), x.dtype.type(l2)
    for j in range(len(x)):
        out[j] = share * total[j] + decay * x[j]
    return loss / counted if counted else np.nan


@compiled()
def _in_lanes(rows: np.ndarray) -> np.ndarray:
    values = aligned_zeros(rows.shape[1] * LANES, rows)
    for j in range(rows.shape[1]):
        for row in range(len(rows)):
            values[np.uint64(j * LANES + row)] = rows[row, j]
    return values


@compiled(allocates=False, error_model="numpy")
def _cross_entropy(scores: np.ndarray, labels: np.ndarray, slopes: np.ndarray) -> float:
    """The sum over the rows. Fills its `slopes`."""
    loss = 0.0
    for row, label in enumerate(labels):
        if label == IGNORED:
            continue
        own, chances, top, total = scores[row::LANES], slopes[row::LANES], scores[row], 0.0
        for score in own:
            top = max(top, score)
        for c in range(len(own)):
            chances[c] = np.exp(own[c] - top)
            total += chances[c]
        for c in range(len(own)):
            chances[c] = chances[c] / total - (c == label)
        loss += np.log(total) + (top - own[label])
    return loss


@compiled(allocates=False)
def are_labels(labels: np.ndarray, classes: int) -> bool:
    fit = True
    for label in labels.flat:
        fit &= 0 <= label < classes or label == IGNORED
    return fit
