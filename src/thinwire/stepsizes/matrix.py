"""The algebra of symmetric matrices that are diagonal, dense, or too large to form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg, eigs


@dataclass(frozen=True)
class Matrix:
    """A symmetric matrix in one of three forms, so that each step-size rule is written once for all of them.

    | Form | `whole` is | Made by |
    |---|---|---|
    | diagonal | None | `Matrix(diagonal)` |
    | dense | an array | `Matrix.of(array)` |
    | implicit | an operator that gives its products with vectors | `Matrix.implicit(diagonal, times)` |

    Sums and products keep the cheapest form that they can, so a large model needs no `d x d` array.
    """

    diagonal: np.ndarray
    whole: np.ndarray | LinearOperator | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> "Matrix":
        """Return a diagonal matrix for a 1-D array, and a dense one for a 2-D array."""
        return cls(values) if values.ndim == 1 else cls(values.diagonal(), values)

    @classmethod
    def implicit(cls, diagonal: np.ndarray, times: Callable[[np.ndarray], np.ndarray]) -> "Matrix":
        """Return the matrix with this diagonal whose product with a vector `v` is `times(v)`."""
        size = len(diagonal)
        return cls(diagonal, LinearOperator((size, size), matvec=lambda v: times(v.ravel()), dtype=float))

    @property
    def is_implicit(self) -> bool:
        return isinstance(self.whole, LinearOperator)

    @property
    def values(self) -> np.ndarray:
        """The array that `Matrix.of` takes: the diagonal of a diagonal matrix, or all of a dense one."""
        return self.diagonal if self.whole is None else self.whole

    def dense(self) -> np.ndarray:
        """Return a diagonal or dense matrix as a 2-D array."""
        return np.diag(self.diagonal) if self.whole is None else self.whole

    def __add__(self, other: "Matrix") -> "Matrix":
        diagonal = self.diagonal + other.diagonal
        if self.whole is None and other.whole is None:
            return Matrix(diagonal)
        if self.is_implicit or other.is_implicit:
            return Matrix(diagonal, self._operator() + other._operator())
        return Matrix(diagonal, self.dense() + other.dense())

    def __sub__(self, other: "Matrix") -> "Matrix":
        return self + other * -1.0

    def __mul__(self, factor: float) -> "Matrix":
        if self.whole is None or factor == 0:
            return Matrix(self.diagonal * factor)
        return Matrix(self.diagonal * factor, self.whole * factor)

    def between(self, outer: "Matrix") -> "Matrix":
        """Return `outer @ self @ outer`. `outer` must be diagonal, or else neither matrix may be implicit."""
        if outer.whole is not None:
            return Matrix.of(outer.whole @ self.dense() @ outer.whole)
        scale = outer.diagonal
        whole = self.whole
        diagonal = scale * self.diagonal * scale
        if whole is None:
            return Matrix(diagonal)
        if self.is_implicit:
            return Matrix.implicit(diagonal, lambda v: scale * (whole @ (scale * v)))
        return Matrix(diagonal, scale[:, None] * whole * scale)

    def power(self, exponent: float) -> "Matrix":
        """Return a power of a diagonal or dense matrix. Eigenvalues that round-off has made negative count as zero."""
        if self.whole is None:
            return Matrix(np.maximum(self.diagonal, 0) ** exponent)
        values, vectors = np.linalg.eigh(self.whole)
        powers = np.maximum(values, 0) ** exponent
        return Matrix.of((vectors * powers) @ vectors.T)

    def inverse(self) -> "Matrix":
        """Return the inverse.

        That of an implicit matrix multiplies by conjugate gradients. Its `diagonal` is only a stand-in, so use it for
        nothing but `largest_eigenvalue_of_product`.
        """
        if not self.is_implicit:
            return self.power(-1)
        jacobi = diags_array(1 / self.diagonal)
        return Matrix.implicit(1 / self.diagonal, lambda v: cg(self.whole, v, rtol=1e-12, M=jacobi)[0])

    def eigenvalues(self) -> np.ndarray:
        """Return all eigenvalues of a diagonal or dense matrix."""
        return self.diagonal if self.whole is None else np.linalg.eigvalsh(self.whole)

    def largest_eigenvalue(self) -> float:
        if self.is_implicit:
            return _largest_eigenvalue_by_iteration(self.whole)
        return float(self.eigenvalues().max())

    def largest_eigenvalue_of_product(self) -> "Callable[[Matrix], float]":
        """Return the function `M -> λmax(self @ M)`. It takes this matrix's square root once, for many `M`."""
        if self.is_implicit:
            return lambda other: _largest_eigenvalue_by_iteration(self.whole @ other._operator())
        root = self.power(0.5)
        return lambda other: other.between(root).largest_eigenvalue()

    def _operator(self) -> LinearOperator:
        return aslinearoperator(diags_array(self.diagonal) if self.whole is None else self.whole)


def _largest_eigenvalue_by_iteration(operator: LinearOperator) -> float:
    start = np.random.default_rng(0).normal(size=operator.shape[0])  # fixed, so that the result repeats
    if not (operator @ start).any():  # the solver fails on a matrix of zeros
        return 0.0
    eigenvalues = eigs(operator, 1, which="LR", v0=start, tol=1e-10, return_eigenvectors=False)
    return float(eigenvalues[0].real)
