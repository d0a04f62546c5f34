"""Losses, gradients and fractional gradients of the linear models, on dense or sparse rows.

A point is `blocks` weight vectors laid end to end, and each adds to a score: a multi-class model has
one block per score, and the two-layer model has two blocks for its one score.
"""

from typing import Final, NamedTuple

import numpy as np
from numba import prange

from thinwire.kernels.compiling import compiled

LOGISTIC: Final = 0
SIGMOID: Final = 1
SOFTMAX: Final = 2

ROWS_AT_ONCE: Final = 16  # each phase takes several rows, so that their waits for memory overlap
REORDER: Final = {"reassoc", "contract"}  # lets sums use vector instructions, and keeps NaN's meaning


class Design(NamedTuple):
    """The local agents' rows in CSR form, where dense rows have no `columns`, and the model that scores them."""

    values: np.ndarray
    columns: np.ndarray
    starts: np.ndarray
    labels: np.ndarray
    width: int
    blocks: int
    outputs: int
    link: int


class Terms(NamedTuple):
    """Agent i has the rows `rows[bounds[i]:bounds[i + 1]]`; its function is `weights[i]` times their mean loss, plus
    the penalties."""

    rows: np.ndarray
    bounds: np.ndarray
    weights: np.ndarray
    l2: float
    nonconvex: float


@compiled(parallel=True)
def gradients(design: Design, terms: Terms, points: np.ndarray) -> np.ndarray:
    """Each agent's gradient at its own point, or at the only one."""
    result = np.empty((len(terms.weights), points.shape[1]), points.dtype)
    for i in prange(len(result)):
        _gradient(design, terms, i, _own(points, i), result[i])
    return result


@compiled(parallel=True)
def losses(design: Design, terms: Terms, points: np.ndarray) -> np.ndarray:
    """Each agent's summed loss and its count of correct predictions."""
    result = np.zeros((len(terms.weights), 2))
    for i in prange(len(result)):
        point, scores = _own(points, i), np.empty(design.outputs)
        for row in terms.rows[terms.bounds[i] : terms.bounds[i + 1]]:
            _score(design, row, point, scores)
            result[i, 0] += _loss(design.link, scores, design.labels[row])
            result[i, 1] += (np.argmax(scores) if design.outputs > 1 else int(scores[0] > 0)) == design.labels[row]
    return result


@compiled(parallel=True)
def fractional_gradients(
    design: Design,
    terms: Terms,
    points: np.ndarray,
    wanted: np.ndarray,
    rule: tuple[np.ndarray, np.ndarray, float, float],
) -> np.ndarray:
    """Each agent's fractional gradient at the coordinates `wanted[i]`, and zero elsewhere."""
    result = np.zeros((len(terms.weights), points.shape[1]), points.dtype)
    for i in prange(len(result)):
        _fractional(design, terms, i, _own(points, i), wanted[i], rule, result[i])
    return result


@compiled(inline="always")
def _own(points: np.ndarray, agent: int) -> np.ndarray:
    return points[np.minimum(np.int64(agent), len(points) - 1)]


@compiled(fastmath=REORDER, error_model="numpy")
def _gradient(design: Design, terms: Terms, agent: int, point: np.ndarray, result: np.ndarray) -> None:
    rows = terms.rows[terms.bounds[agent] : terms.bounds[agent + 1]]
    real = point.dtype.type
    l2, nonconvex = real(terms.l2), real(2 * terms.nonconvex)
    for j in range(len(point)):
        result[j] = l2 * point[j]
    if nonconvex:
        for j in range(len(point)):
            spread = real(1) + point[j] * point[j]
            result[j] += nonconvex * point[j] / (spread * spread)
    scores, share = np.empty((ROWS_AT_ONCE, design.outputs)), terms.weights[agent] / len(rows)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[first : first + ROWS_AT_ONCE]
        for r in range(len(some)):
            _score(design, some[r], point, scores[r])
        for r in range(len(some)):
            _to_slopes(design.link, scores[r], design.labels[some[r]])
        for r in range(len(some)):
            for block in range(design.blocks):
                slope = real(share * scores[r, min(block, design.outputs - 1)])
                _add_row(design, some[r], slope, result, block * design.width)


@compiled(error_model="numpy")
def _fractional(
    design: Design,
    terms: Terms,
    agent: int,
    point: np.ndarray,
    wanted: np.ndarray,
    rule: tuple[np.ndarray, np.ndarray, float, float],
    result: np.ndarray,
) -> None:
    """Moving one coordinate shifts one score of the rows that have its feature, and no other row is scored."""
    nodes, weights, mu, delta = rule
    rows = terms.rows[terms.bounds[agent] : terms.bounds[agent + 1]]
    share = terms.weights[agent] / len(rows)
    scores, scored = np.empty((len(rows), design.outputs)), np.zeros(len(rows), np.bool_)
    holders, entries = np.empty(len(rows), np.int64), np.empty(len(rows))
    for j in wanted:
        output, count = min(j // design.width, design.outputs - 1), 0
        for r in range(len(rows)):
            holders[count], entries[count] = r, _entry(design, rows[r], j % design.width)
            if entries[count] != 0:
                count += 1
                if not scored[r]:
                    _score(design, rows[r], point, scores[r])
                    scored[r] = True
        reach = total = 0.0
        for node in range(-1, len(nodes)):  # the first pass moves nothing, and finds the terminal
            shift = 0.0 if node < 0 else nodes[node] * reach
            x = point[j] + shift
            first = terms.l2 * x + 2 * terms.nonconvex * x / (1 + x * x) ** 2
            second = terms.l2 + 2 * terms.nonconvex * (1 - 3 * x * x) / (1 + x * x) ** 3
            for c in range(count):
                r, entry = holders[c], entries[c]
                slope, bend = _derivatives(design.link, scores[r], design.labels[rows[r]], output, shift * entry)
                first += share * entry * slope
                second += share * entry * entry * bend
            if node < 0:
                reach = mu * first
            else:
                total += weights[node] * (first - delta * reach * second)
        result[j] = total


@compiled(inline="always")
def _entry(design: Design, row: int, column: int) -> float:
    low, size = design.starts[row], design.starts[row + 1] - design.starts[row]
    if size == design.width:
        return design.values[low + column]
    while size > 1:  # a binary search without branches
        half = size >> 1
        low += half * (design.columns[np.uint64(low + half)] <= column)
        size -= half
    return design.values[low] if size and design.columns[low] == column else 0.0


@compiled(inline="always")
def _score(design: Design, row: int, point: np.ndarray, scores: np.ndarray) -> None:
    start, stop = np.uint64(design.starts[row]), np.uint64(design.starts[row + 1])
    for output in range(design.outputs):
        scores[output] = 0
    for block in range(design.blocks):
        total, offset = point.dtype.type(0), np.uint64(block * design.width)
        if stop - start == design.width:
            total = _dot(design.values[start:stop], point[offset : offset + stop - start])
        else:
            for entry in range(start, stop):
                total += design.values[entry] * point[offset + design.columns[entry]]
        scores[min(block, design.outputs - 1)] += total


@compiled(fastmath=REORDER)
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = left.dtype.type(0)
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


@compiled(inline="always")
def _add_row(design: Design, row: int, factor: float, result: np.ndarray, offset: int) -> None:
    start, stop, first = np.uint64(design.starts[row]), np.uint64(design.starts[row + 1]), np.uint64(offset)
    if stop - start == design.width:
        for j in range(stop - start):
            result[first + j] += factor * design.values[start + j]
    else:
        for entry in range(start, stop):
            result[first + design.columns[entry]] += factor * design.values[entry]


@compiled(inline="always")
def _sigmoid(z: float) -> float:
    return 1 / (1 + np.exp(-z))


@compiled(inline="always")
def _loss(link: int, scores: np.ndarray, label: int) -> float:
    if link == LOGISTIC:
        return np.logaddexp(0.0, -scores[0] if label else scores[0])
    total, top = 0.0, scores.max()
    for c in range(len(scores)):
        total += _sigmoid(-scores[c] if c == label else scores[c]) if link == SIGMOID else np.exp(scores[c] - top)
    return total if link == SIGMOID else top + np.log(total) - scores[label]


@compiled(inline="always")
def _to_slopes(link: int, scores: np.ndarray, label: int) -> None:
    """Replace each score by the loss's derivative with respect to it."""
    if link == SOFTMAX:
        top, total = scores.max(), 0.0
        for c in range(len(scores)):
            scores[c] = np.exp(scores[c] - top)
            total += scores[c]
        for c in range(len(scores)):
            scores[c] = scores[c] / total - (c == label)
    else:
        for c in range(len(scores)):
            scores[c] = _derivatives(link, scores, label, c, 0.0)[0]


@compiled(inline="always")
def _derivatives(link: int, scores: np.ndarray, label: int, output: int, shift: float) -> tuple[float, float]:
    """The loss's first and second derivative with respect to one score, after that score has moved by `shift`."""
    score = scores[output] + shift
    if link == SOFTMAX:
        odds = 1.0
        for c in range(len(scores)):
            odds += np.exp(scores[c] - score) if c != output else 0.0
        return 1 / odds - (output == label), (1 - 1 / odds) / odds
    p = _sigmoid(score)
    if link == LOGISTIC:
        return p - label, p * (1 - p)
    slope = -p * (1 - p) if output == label else p * (1 - p)
    return slope, slope * (1 - 2 * p)
