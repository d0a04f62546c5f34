"""Losses, gradients and fractional gradients of the linear models, on dense or sparse rows.

A point is `blocks` weight vectors laid end to end, and each adds its product with a row to one of the row's scores.
A multi-class model has one block for each score, and the two-layer model has two blocks for its one score. A *slope* is
the derivative of a row's loss with respect to a score.

Each public loop gives a thread one agent at a time. `points` has a row for each agent, or one row for all of them.
"""

from typing import Final, NamedTuple

import numpy as np
from numba import prange

from thinwire.kernels.compiling import compiled
from thinwire.kernels.prefetch import prefetch

# The link functions, which turn a row's scores and its label into its loss.
LOGISTIC: Final = 0
"""One score z: `log(1 + exp(-z))` for the label 1, and `log(1 + exp(z))` for the label 0."""
SIGMOID: Final = 1
"""A score z for each class: the sum of `sigmoid(-z)` for the label's class and `sigmoid(z)` for each other."""
SOFTMAX: Final = 2
"""A score for each class: cross-entropy."""

LARGEST_NORM: Final = 1e18
"""A longer row or gradient is not clipped but left out. In float32 its factor would be too small to be exact."""

ROWS_AT_ONCE: Final = 16  # each phase of a gradient takes several rows, so that their waits for memory overlap
REORDER: Final = {"reassoc", "contract"}  # lets sums use vector instructions, and keeps NaN's meaning


class Design(NamedTuple):
    """The design matrix, which holds the rows of all local agents in CSR form, and the model that scores it."""

    values: np.ndarray
    columns: np.ndarray
    """The column of each value, ascending within a row. It is not read for a full row, and is empty if all are."""
    starts: np.ndarray
    """Row r has the values `values[starts[r] : starts[r + 1]]`."""
    labels: np.ndarray
    class_weights: np.ndarray
    """The factor on the loss of a row, by its label."""
    width: int
    """The number of features, which is also the length of a block."""
    blocks: int
    outputs: int
    """The number of scores for a row."""
    link: int
    """LOGISTIC, SIGMOID or SOFTMAX."""


class Columns(NamedTuple):
    """A sparse design matrix in CSC form, which finds the rows that have a feature without a look at the others."""

    values: np.ndarray
    rows: np.ndarray
    """The row of each value, ascending within a column."""
    starts: np.ndarray


class Terms(NamedTuple):
    """What each agent's function is made of. With the rows `rows[bounds[i] : bounds[i + 1]]`, that of agent i is

    weights[i] * their mean loss  +  l2 / 2 * |x|²  +  nonconvex * Σ x² / (1 + x²)
    """

    rows: np.ndarray
    bounds: np.ndarray
    weights: np.ndarray
    l2: float
    nonconvex: float


class _Room(NamedTuple):
    """What a fractional gradient notes on the way. Each agent uses the stretch that its rows have in `Terms.rows`."""

    scores: np.ndarray
    is_scored: np.ndarray
    places: np.ndarray
    """The places in `Terms.rows` of the rows that have one feature."""
    features: np.ndarray
    """That feature's value in each of those."""


@compiled(parallel=True)
def gradients(design: Design, terms: Terms, points: np.ndarray) -> np.ndarray:
    """Return each agent's gradient at its point."""
    result = np.empty((len(terms.weights), points.shape[1]), points.dtype)
    scores = np.empty((len(result), ROWS_AT_ONCE, design.outputs))
    for i in prange(len(result)):
        _gradient(design, terms, i, _point_of(points, i), scores[i], result[i])
    return result


@compiled(parallel=True)
def losses(design: Design, terms: Terms, points: np.ndarray) -> np.ndarray:
    """Return two columns: each agent's summed loss, without weight or penalties, and its count of right predictions."""
    result = np.zeros((len(terms.weights), 2))
    for i in prange(len(result)):
        point = _point_of(points, i)
        scores = np.empty(design.outputs)
        for row in terms.rows[terms.bounds[i] : terms.bounds[i + 1]]:
            _score(design, row, point, scores)
            label = design.labels[row]
            result[i, 0] += design.class_weights[label] * _loss(design.link, scores, label)
            predicted = np.argmax(scores) if design.outputs > 1 else int(scores[0] > 0)
            result[i, 1] += predicted == label
    return result


@compiled(parallel=True)
def fractional_gradients(
    design: Design,
    columns: Columns | None,
    terms: Terms,
    points: np.ndarray,
    wanted: np.ndarray,
    rule: tuple[np.ndarray, np.ndarray, float, float],
) -> np.ndarray:
    """Return each agent's fractional gradient at the coordinates `wanted[i]`, and zero elsewhere.

    `rule` holds the quadrature's nodes and weights, `mu` and `delta`. `Caputo` in `objectives/` has the formula.
    `columns` may be given if the terms are whole shards.
    """
    # Nothing is filled with zeros here, as Numba would start the threads for that too.
    result = np.empty((len(terms.weights), points.shape[1]), points.dtype)
    scores = np.empty((len(terms.rows), design.outputs))
    is_scored = np.empty(len(terms.rows), np.bool_)
    places = np.empty(len(terms.rows), np.int64)
    features = np.empty(len(terms.rows))
    for i in prange(len(result)):
        room = _Room(scores, is_scored, places, features)
        _fractional_gradient(design, columns, terms, i, _point_of(points, i), wanted[i], rule, room, result[i])
    return result


@compiled(parallel=True)
def clipped_sums(
    design: Design,
    rows: np.ndarray,
    bounds: np.ndarray,
    points: np.ndarray,
    old_points: np.ndarray,
    old_weight: float,
    clip: float,
) -> np.ndarray:
    """Return each agent's sum of `g_row(point) - old_weight * g_row(old_point)`, with each row's cut to `clip`.

    Agent i has the rows `rows[bounds[i] : bounds[i + 1]]`. One whose gradient is not finite is left out.
    """
    result = np.zeros((len(bounds) - 1, points.shape[1]), points.dtype)
    for i in prange(len(result)):
        own_rows = rows[bounds[i] : bounds[i + 1]]
        _add_clipped(design, own_rows, _point_of(points, i), _point_of(old_points, i), old_weight, clip, result[i])
    return result


@compiled(inline="always")
def _point_of(points: np.ndarray, agent: int) -> np.ndarray:
    """Return the agent's own point, or the only one."""
    return points[np.minimum(np.int64(agent), len(points) - 1)]


@compiled(allocates=False, fastmath=REORDER, error_model="numpy")
def _gradient(
    design: Design, terms: Terms, agent: int, point: np.ndarray, scores: np.ndarray, result: np.ndarray
) -> None:
    """Write one agent's gradient to `result`: that of the penalties, plus each row times its slopes.

    `scores` is working room for ROWS_AT_ONCE rows.
    """
    rows = terms.rows[terms.bounds[agent] : terms.bounds[agent + 1]]
    real = point.dtype.type
    l2 = real(terms.l2)
    nonconvex = real(2 * terms.nonconvex)
    for j in range(len(point)):
        result[j] = l2 * point[j]
    if nonconvex:
        for j in range(len(point)):
            denominator = real(1) + point[j] * point[j]
            result[j] += nonconvex * point[j] / (denominator * denominator)

    share = terms.weights[agent] / len(rows)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        group = rows[first : first + ROWS_AT_ONCE]
        for r in range(len(group)):
            _ask_for_row(design, group[r])
        for r in range(len(group)):
            _score(design, group[r], point, scores[r])
        for r in range(len(group)):
            _to_slopes(design, group[r], scores[r])
        for r in range(len(group)):
            for block in range(design.blocks):
                slope = real(share * scores[r, min(block, design.outputs - 1)])
                _add_row(design, group[r], slope, result, block * design.width)


@compiled(fastmath=REORDER, error_model="numpy")
def _add_clipped(
    design: Design,
    rows: np.ndarray,
    point: np.ndarray,
    old_point: np.ndarray,
    old_weight: float,
    clip: float,
    result: np.ndarray,
) -> None:
    """Add one agent's clipped gradients to `result`. A row's is that row times its slopes, and so is its norm."""
    slopes = np.empty(design.outputs)
    old_slopes = np.zeros(design.outputs)
    for row in rows:
        _score(design, row, point, slopes)
        _to_slopes(design, row, slopes)
        if old_weight:
            _score(design, row, old_point, old_slopes)
            _to_slopes(design, row, old_slopes)

        slopes_square = 0.0
        for output in range(design.outputs):
            slopes[output] -= old_weight * old_slopes[output]
            slopes_square += slopes[output] ** 2
        row_square = 0.0
        for entry in range(design.starts[row], design.starts[row + 1]):
            row_square += np.float64(design.values[entry]) ** 2
        norm = np.sqrt(design.blocks / design.outputs * slopes_square * row_square)
        if not (norm <= LARGEST_NORM and row_square <= LARGEST_NORM**2):  # NaN fails this too
            continue

        factor = clip / norm if norm > clip else 1.0
        for block in range(design.blocks):
            slope = point.dtype.type(factor * slopes[min(block, design.outputs - 1)])
            _add_row(design, row, slope, result, block * design.width)


@compiled(allocates=False, error_model="numpy")
def _fractional_gradient(
    design: Design,
    columns: Columns | None,
    terms: Terms,
    agent: int,
    point: np.ndarray,
    wanted: np.ndarray,
    rule: tuple[np.ndarray, np.ndarray, float, float],
    room: _Room,
    result: np.ndarray,
) -> None:
    """Write one agent's fractional derivatives along the `wanted` coordinates to `result`.

    Each needs ordinary derivatives at points that differ in that coordinate alone. Moving it shifts one score of the
    rows that have its feature. So only those rows are scored, each at most once, and the shift is added afterwards.
    """
    nodes, weights, mu, delta = rule
    start = terms.bounds[agent]
    stop = terms.bounds[agent + 1]
    share = terms.weights[agent] / (stop - start)
    result[:] = 0
    room.is_scored[start:stop] = False
    for j in wanted:
        output = min(j // design.width, design.outputs - 1)
        if columns is None:
            found = _search_rows(design, terms.rows, start, stop, j % design.width, room)
        else:
            found = _read_column(columns, start, stop, j % design.width, room)
        for c in range(start, start + found):
            place = room.places[c]
            if not room.is_scored[place]:
                _score(design, terms.rows[place], point, room.scores[place])
                room.is_scored[place] = True

        # Integrate from the point to the terminal, `reach` away. The first pass moves nothing, and finds `reach`.
        reach = 0.0
        total = 0.0
        for node in range(-1, len(nodes)):
            shift = 0.0 if node < 0 else nodes[node] * reach
            x = point[j] + shift
            # The first and second derivative along j: those of the penalties, and then each row's.
            first = terms.l2 * x + 2 * terms.nonconvex * x / (1 + x * x) ** 2
            second = terms.l2 + 2 * terms.nonconvex * (1 - 3 * x * x) / (1 + x * x) ** 3
            for c in range(start, start + found):
                place = room.places[c]
                feature = room.features[c]
                label = design.labels[terms.rows[place]]
                slope, curvature = _derivatives(design.link, room.scores[place], label, output, shift * feature)
                weight = share * design.class_weights[label]
                first += weight * feature * slope
                second += weight * feature * feature * curvature
            if node < 0:
                reach = mu * first
            else:
                total += weights[node] * (first - delta * reach * second)
        result[j] = total


@compiled(inline="always")
def _search_rows(design: Design, rows: np.ndarray, start: int, stop: int, column: int, room: _Room) -> int:
    """Note in `room` which of `rows[start:stop]` have a feature, and return how many do."""
    found = 0
    for place in range(start, stop):
        room.places[start + found] = place
        room.features[start + found] = _entry(design, rows[place], column)
        found += room.features[start + found] != 0
    return found


@compiled(inline="always")
def _read_column(columns: Columns, start: int, stop: int, column: int, room: _Room) -> int:
    """Do what `_search_rows` does, for the rows from `start` to `stop` of the design matrix itself."""
    entry = columns.starts[column]
    end = columns.starts[column + 1]
    size = end - entry
    while size > 1:  # a binary search, which ends at the first row from `start` on, or just before it
        half = size >> 1
        entry += half * (columns.rows[entry + half] < start)
        size -= half
    found = 0
    while entry < end and columns.rows[entry] < stop:
        if columns.rows[entry] >= start and columns.values[entry] != 0:
            room.places[start + found] = columns.rows[entry]
            room.features[start + found] = columns.values[entry]
            found += 1
        entry += 1
    return found


@compiled(inline="always")
def _entry(design: Design, row: int, column: int) -> float:
    """Return one entry of the design matrix, which is 0 if a sparse row does not hold it."""
    low = design.starts[row]
    size = design.starts[row + 1] - design.starts[row]
    if size == design.width:
        return design.values[low + column]
    while size > 1:  # a binary search without branches
        half = size >> 1
        low += half * (design.columns[np.uint64(low + half)] <= column)
        size -= half
    return design.values[low] if size and design.columns[low] == column else 0.0


@compiled(inline="always")
def _ask_for_row(design: Design, row: int) -> None:
    """Start to fetch a row and its label, as a batch's rows lie far apart in memory.

    The cache lines of its first and last entry hold all of a short row. The CPU reads ahead in a long one by itself.
    """
    prefetch(design.labels, row)
    for entry in (design.starts[row], design.starts[row + 1] - 1):
        prefetch(design.values, entry)
        prefetch(design.columns, entry)


@compiled(inline="always")
def _score(design: Design, row: int, point: np.ndarray, scores: np.ndarray) -> None:
    """Write the row's scores at this point to `scores`."""
    start = np.uint64(design.starts[row])
    stop = np.uint64(design.starts[row + 1])
    for output in range(design.outputs):
        scores[output] = 0
    for block in range(design.blocks):
        total = point.dtype.type(0)
        offset = np.uint64(block * design.width)
        if stop - start == design.width:  # a full row
            total = _dot(design.values[start:stop], point[offset : offset + stop - start])
        else:
            for entry in range(start, stop):
                total += design.values[entry] * point[offset + design.columns[entry]]
        scores[min(block, design.outputs - 1)] += total


@compiled(allocates=False, fastmath=REORDER)
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = left.dtype.type(0)
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


@compiled(inline="always")
def _add_row(design: Design, row: int, factor: float, result: np.ndarray, offset: int) -> None:
    """Add `factor` times the row to the block of `result` that begins at `offset`."""
    start = np.uint64(design.starts[row])
    stop = np.uint64(design.starts[row + 1])
    first = np.uint64(offset)
    if stop - start == design.width:  # a full row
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
    """Return one row's loss."""
    if link == LOGISTIC:
        return np.logaddexp(0.0, -scores[0] if label else scores[0])
    total = 0.0
    top = scores.max()  # softmax subtracts it from every score, so that no exponential overflows
    for c in range(len(scores)):
        if link == SIGMOID:
            total += _sigmoid(-scores[c] if c == label else scores[c])
        else:
            total += np.exp(scores[c] - top)
    return total if link == SIGMOID else top + np.log(total) - scores[label]


@compiled(inline="always")
def _to_slopes(design: Design, row: int, scores: np.ndarray) -> None:
    """Replace each of the row's scores by the derivative of its weighted loss with respect to that score."""
    label = design.labels[row]
    if design.link == SOFTMAX:
        top = scores[0]
        for c in range(len(scores)):
            top = max(top, scores[c])
        total = 0.0
        for c in range(len(scores)):
            scores[c] = np.exp(scores[c] - top)
            total += scores[c]
        for c in range(len(scores)):
            scores[c] = scores[c] / total - (c == label)
    else:
        for c in range(len(scores)):
            scores[c] = _derivatives(design.link, scores, label, c, 0.0)[0]
    for c in range(len(scores)):
        scores[c] *= design.class_weights[label]


@compiled(inline="always")
def _derivatives(link: int, scores: np.ndarray, label: int, output: int, shift: float) -> tuple[float, float]:
    """Return the loss's first and second derivative with respect to one score, after that has moved by `shift`."""
    score = scores[output] + shift
    if link == SOFTMAX:
        inverse_p = 1.0  # one over the probability of this class
        for c in range(len(scores)):
            inverse_p += np.exp(scores[c] - score) if c != output else 0.0
        return 1 / inverse_p - (output == label), (1 - 1 / inverse_p) / inverse_p
    p = _sigmoid(score)
    if link == LOGISTIC:
        return p - label, p * (1 - p)
    slope = -p * (1 - p) if output == label else p * (1 - p)
    return slope, slope * (1 - 2 * p)
