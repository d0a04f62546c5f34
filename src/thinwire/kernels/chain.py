"""Gradients of a chain of layers under cross-entropy, by backpropagation.

A thread takes one agent from its inputs to its gradient, so the work stays in that core's cache. It takes the batch
LANES rows at a time, with one row in each lane. `objectives/backends/chain.py` finds the layers of a PyTorch module.
"""

import numpy as np
from numba import prange

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import LANES, aligned_zeros
from thinwire.kernels.layers import WEIGHTS, Layer, add_gradient, backward, forward

IGNORED = -100
"""The label of a row that does not count, as in PyTorch's `ignore_index`."""
LAYER = np.dtype([(name, np.int64) for name in Layer._fields])
"""A `Layer` as a NumPy record. A chain is an array of these, so one compiled loop serves chains of every length."""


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
    """Fill `losses` with each agent's mean loss, and `result` with its gradient times its weight, plus `l2 x`.

    The first axis of every array but `layers` is the agent.
    """
    for i in prange(len(result)):
        losses[i] = _gradient(layers, points[i], inputs[i], labels[i], weights[i], l2, result[i])


@compiled()
def _gradient(
    layers: np.ndarray, x: np.ndarray, inputs: np.ndarray, labels: np.ndarray, weight: float, l2: float, out: np.ndarray
) -> float:
    """Write one agent's gradient at the point `x` to `out`, and return its mean loss."""
    total = aligned_zeros(len(x) + LANES, x)
    loss = 0.0
    counted_rows = 0
    for label in labels:
        counted_rows += label != IGNORED
    first_with_weights = 0  # the backward pass can stop there
    while layers[first_with_weights].kind != WEIGHTS:
        first_with_weights += 1

    for start in range(0, len(labels), LANES):
        # `activations[depth]` goes into `layers[depth]`, and the last are the classes' scores.
        activations = [_in_lanes(inputs[start : start + LANES])]
        for layer in layers:
            activations.append(forward(layer, x, activations[-1]))
        slopes = aligned_zeros(len(activations[-1]), x)
        loss += _cross_entropy(activations[-1], labels[start : start + LANES], slopes)
        for depth in range(len(layers) - 1, first_with_weights - 1, -1):
            if layers[depth].kind == WEIGHTS:
                add_gradient(layers[depth], activations[depth], slopes, total)
            if depth > first_with_weights:
                slopes = backward(layers[depth], x, activations[depth], activations[depth + 1], slopes)

    share = x.dtype.type(weight / max(1, counted_rows))
    decay = x.dtype.type(l2)
    for j in range(len(x)):
        out[j] = share * total[j] + decay * x[j]
    return loss / counted_rows if counted_rows else np.nan


@compiled()
def _in_lanes(rows: np.ndarray) -> np.ndarray:
    """Lay up to LANES rows out in the order [feature, lane]. Lanes without a row hold zeros."""
    values = aligned_zeros(rows.shape[1] * LANES, rows)
    for j in range(rows.shape[1]):
        for row in range(len(rows)):
            values[np.uint64(j * LANES + row)] = rows[row, j]
    return values


@compiled(allocates=False, error_model="numpy")
def _cross_entropy(scores: np.ndarray, labels: np.ndarray, slopes: np.ndarray) -> float:
    """Return the rows' summed loss, and write its derivatives to `slopes`. Both arrays are in [class, lane] order."""
    loss = 0.0
    for row, label in enumerate(labels):
        if label == IGNORED:
            continue
        row_scores = scores[row::LANES]
        row_slopes = slopes[row::LANES]
        top = scores[row]  # subtracted from every score, so that no exponential overflows
        total = 0.0
        for score in row_scores:
            top = max(top, score)
        for c in range(len(row_scores)):
            row_slopes[c] = np.exp(row_scores[c] - top)
            total += row_slopes[c]
        for c in range(len(row_scores)):
            row_slopes[c] = row_slopes[c] / total - (c == label)
        loss += np.log(total) + (top - row_scores[label])
    return loss


@compiled(allocates=False)
def are_labels(labels: np.ndarray, classes: int) -> bool:
    """Whether every label is a class or IGNORED. Ask this before `gradients`, which checks no bounds."""
    all_fit = True
    for label in labels.flat:
        all_fit &= 0 <= label < classes or label == IGNORED
    return all_fit
