"""Small matrix products whose entries are lanes, and may lie anywhere in an array."""

from typing import Any, Final, NamedTuple

import numpy as np

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import fill, load, multiply_add, store

TILE: Final = 6
"""The rows that `add_product` takes at once: as many sums as AVX2's registers hold."""


class Matrix(NamedTuple):
    """A view in which entry (i, j) begins at `values[rows[i] + columns[j]]`.

    Entries may overlap, so a convolution's patches need no copy.
    """

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@compiled()
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.values, matrix.columns, matrix.rows)


@compiled()
def offsets(count: int, stride: int) -> np.ndarray:
    """Return 0, `stride`, `2 stride` and so on, for the rows or columns of a `Matrix`."""
    return np.arange(0, count * stride, stride)


@compiled(allocates=False)
def add_product(out: Matrix, a: Matrix, b: Matrix, a_has_lanes: bool) -> None:
    """Do `out += a @ b`, lane by lane. Unless `a_has_lanes`, an entry of `a` is one number for all of them.

    Each entry of `b` is loaded once for TILE rows of `a`. Their sums are separate variables, so that they stay in
    registers. A tile that reaches past the last row repeats that row, and `_add` drops the extra sums.
    """
    values = a.values
    rows = a.rows
    last = len(a.rows) - 1
    for i in range(0, len(rows), TILE):
        row0 = rows[i]
        row1 = rows[min(i + 1, last)]
        row2 = rows[min(i + 2, last)]
        row3 = rows[min(i + 3, last)]
        row4 = rows[min(i + 4, last)]
        row5 = rows[min(i + 5, last)]
        for j in range(len(b.columns)):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = fill(values, 0)
            for k in range(len(b.rows)):
                right = load(b.values, b.rows[k] + b.columns[j])
                column = a.columns[k]
                sum0 = multiply_add(_entry(values, row0 + column, a_has_lanes), right, sum0)
                sum1 = multiply_add(_entry(values, row1 + column, a_has_lanes), right, sum1)
                sum2 = multiply_add(_entry(values, row2 + column, a_has_lanes), right, sum2)
                sum3 = multiply_add(_entry(values, row3 + column, a_has_lanes), right, sum3)
                sum4 = multiply_add(_entry(values, row4 + column, a_has_lanes), right, sum4)
                sum5 = multiply_add(_entry(values, row5 + column, a_has_lanes), right, sum5)
            _add(out, i, j, sum0)
            _add(out, i + 1, j, sum1)
            _add(out, i + 2, j, sum2)
            _add(out, i + 3, j, sum3)
            _add(out, i + 4, j, sum4)
            _add(out, i + 5, j, sum5)


@compiled(allocates=False)
def _entry(values: np.ndarray, start: int, has_lanes: bool) -> Any:
    """Return the lanes that begin at `start`, or the one number there in every lane."""
    return load(values, start) if has_lanes else fill(values, values[np.uint64(start)])


@compiled(allocates=False)
def _add(out: Matrix, i: int, j: int, lanes: Any) -> None:
    """Add the lanes to entry (i, j), if the matrix has a row i."""
    if i < len(out.rows):
        start = out.rows[np.uint64(i)] + out.columns[np.uint64(j)]
        store(out.values, start, multiply_add(1, lanes, load(out.values, start)))
