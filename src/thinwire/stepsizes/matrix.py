"""Symmetric matrices that are diagonal, dense, or too large to form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigs


@dataclass(frozen=True)
class Matrix:
    diagonal: np.ndarray
    whole: np.ndarray | LinearOperator | None = None
    """None for a diagonal matrix."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Matrix":
        return cls(values) if values.ndim == 1 else cls(values.diagonal(), values)

    @classmethod
    def implicit(cls, diagonal: np.ndarray, times: Callable[[np.ndarray], np.ndarray]) -> "Matrix":
        return cls(diagonal, LinearOperator((len(diagonal),) * 2, matvec=lambda v: times(v.ravel()), dtype=float))

    @property
    def values(self) -> np.ndarray:
        """The diagonal of a diagonal matrix, or all of a dense one."""
        return self.diagonal if self.whole is None else self.whole

    def dense(self) -> np.ndarray:
        return np.diag(self.diagonal) if self.whole is None else self.whole

    def __add__(self, other: "Matrix") -> "Matrix":
        diagonal = self.diagonal + other.diagonal
        if self.whole is None and other.whole is None:
            return Matrix(diagonal)
        left, right = _alike(self, other)
        return Matrix(diagonal, left + right)

    def __sub__(self, other: "Matrix") -> "Matrix":
        return self + other * -1.0

    def __mul__(self, factor: float) -> "Matrix":
        return Matrix(self.diagonal * factor, None if self.whole is None or not factor else self.whole * factor)

    def between(self, outer: "Matrix") -> "Matrix":
        """`outer @ self @ outer`, for a diagonal or dense `outer`."""
        if outer.whole is not None:
            return Matrix.of(outer.whole @ self.dense() @ outer.whole)
        scale, whole = outer.diagonal, self.whole
        diagonal = scale * self.diagonal * scale
        if isinstance(whole, LinearOperator):
            return Matrix.implicit(diagonal, lambda v: scale * (whole @ (scale * v)))
        return Matrix(diagonal, None if whole is None else scale[:, None] * whole * scale)

    def power(self, exponent: float) -> "Matrix":
        """Of a diagonal or dense matrix. Eigenvalues that round-off has made negative count as zero."""
        if self.whole is None:
            return Matrix(np.maximum(self.diagonal, 0) ** exponent)
        values, vectors = np.linalg.eigh(self.whole)
        return Matrix.of(vectors * np.maximum(values, 0) ** exponent @ vectors.T)

    def eigenvalues(self) -> np.ndarray:
        """Of a diagonal or dense matrix."""
        return self.diagonal if self.whole is None else np.linalg.eigvalsh(self.whole)

    def top(self) -> float:
        """The largest eigenvalue."""
        return _top(self.whole) if isinstance(self.whole, LinearOperator) else float(self.eigenvalues().max())

    def top_of_product(self) -> "Callable[[Matrix], float]":
        """The function `M -> λmax(self @ M)`, which shares its work among many `M`."""
        if isinstance(self.whole, LinearOperator):
            return lambda other: _top(self.whole @ _operator(other))
        root = self.power(0.5)
        return lambda other: other.between(root).top()

    def inverse(self) -> "Matrix":
        """For an implicit matrix the result serves `top_of_product` only."""
        if not isinstance(self.whole, LinearOperator):
            return self.power(-1)
        jacobi = diags_array(1 / self.diagonal)
        return Matrix.implicit(1 / self.diagonal, lambda v: cg(self.whole, v, rtol=1e-12, M=jacobi)[0])


def _alike(left: Matrix, right: Matrix) -> tuple[Any, Any]:
    if isinstance(left.whole, LinearOperator) or isinstance(right.whole, LinearOperator):
        return _operator(left), _operator(right)
    return left.dense(), right.dense()


def _operator(matrix: Matrix) -> LinearOperator:
    return aslinearoperator(diags_array(matrix.diagonal) if matrix.whole is None else matrix.whole)


def _top(operator: LinearOperator) -> float:
    start = np.random.default_rng(0).normal(size=operator.shape[0])
    if not (operator @ start).any():
        return 0.0
    return float(eigs(operator, 1, which="LR", v0=start, tol=1e-10, return_eigenvectors=False)[0].real)
