"""Small matrix products whose entries are lanes, and may lie anywhere in an array."""

from typing import Any, Final, NamedTuple

import numpy as np

from thinwire.kernels.compiling import compiled
from thinwire.kernels.lanes import fill, load, multiply_add, store

TILE: Final = 6  # as many sums as AVX2's registers hold


class Matrix(NamedTuple):
    """Entry (i, j) begins at `values[rows[i] + columns[j]]`. So a convolution's patches need no copy."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@compiled()
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.values, matrix.columns, matrix.rows)


@compiled()
def steps(count: int, stride: int) -> np.ndarray:
    return np.arange(0, count * stride, stride)


@compiled(allocates=False)
def add_product(out: Matrix, a: Matrix, b: Matrix, a_has_lanes: bool) -> None:
    """`out += a @ b`, lane by lane. Unless `a_has_lanes`, an entry of `a` is one number for all of them."""
    values, rows, last = a.values, a.rows, len(a.rows) - 1
    for i in range(0, len(rows), TILE):
        r0, r1, r2 = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)]
        r3, r4, r5 = rows[min(i + 3, last)], rows[min(i + 4, last)], rows[min(i + 5, last)]
        for j in range(len(b.columns)):
            s0 = s1 = s2 = s3 = s4 = s5 = fill(values, 0)
            for k in range(len(b.rows)):
                right, column = load(b.values, b.rows[k] + b.columns[j]), a.columns[k]
                s0 = multiply_add(_entry(values, r0 + column, a_has_lanes), right, s0)
                s1 = multiply_add(_entry(values, r1 + column, a_has_lanes), right, s1)
                s2 = multiply_add(_entry(values, r2 + column, a_has_lanes), right, s2)
                s3 = multiply_add(_entry(values, r3 + column, a_has_lanes), right, s3)
                s4 = multiply_add(_entry(values, r4 + column, a_has_lanes), right, s4)
                s5 = multiply_add(_entry(values, r5 + column, a_has_lanes), right, s5)
            _add(out, i, j, s0)
            _add(out, i + 1, j, s1)
            _add(out, i + 2, j, s2)
            _add(out, i + 3, j, s3)
            _add(out, i + 4, j, s4)
            _add(out, i + 5, j, s5)


@compiled(allocates=False)
def _entry(values: np.ndarray, start: int, has_lanes: bool) -> Any:
    return load(values, start) if has_lanes else fill(values, values[np.uint64(start)])


@compiled(allocates=False)
def _add(out: Matrix, i: int, j: int, lanes: Any) -> None:
    if i < len(out.rows):
        start = out.rows[np.uint64(i)] + out.columns[np.uint64(j)]
        store(out.values, start, multiply_add(1, lanes, load(out.values, start)))
