"""The noise of an unbiased compressor, as the step-size rules need it.

The CFGD paper calls such a compressor a *sketch*: a random matrix `S` with `E[S] = I`, so that `S g` is what is sent.
"""

from dataclasses import dataclass

import numpy as np

from thinwire.compressors import Compressor, Context
from thinwire.compressors.per_tensor import PerTensor
from thinwire.compressors.rand_k import RandK
from thinwire.stepsizes.matrix import Matrix


@dataclass(frozen=True)
class Sketch:
    """An unbiased compressor on one block of the parameters."""

    d: int
    """The number of values in the block."""
    omega: float
    """The variance constant, for which `E |S g - g|² <= omega |g|²`. It is 0 without compression."""
    k: int | None = None
    """The number of values that rand-k keeps, or None for any other compressor."""

    def second_moment(self, matrix: Matrix) -> Matrix:
        """Return `E(M) = E[S M S]`. It is exact for rand-k, and an upper bound for any other compressor."""
        if not self.omega:
            return matrix
        d = self.d
        k = self.k
        if k is None:
            return matrix + Matrix(np.full(d, self.omega * matrix.diagonal.max()))
        return (Matrix(matrix.diagonal) * (d - k) + matrix * (k - 1)) * (d / k / (d - 1))


def sketches(compressor: Compressor, context: Context) -> list[Sketch]:
    """Return a sketch for each parameter tensor if the compressor works per tensor, or else one for the whole row."""
    compressor.as_unbiased(context)  # raises if the compressor is biased
    if isinstance(compressor, PerTensor):
        return [sketches(inner, part)[0] for _, inner, part in compressor.parts(context)]
    k = compressor.k.of(context.size) if isinstance(compressor, RandK) else None
    return [Sketch(context.size, compressor.omega(context) or 0.0, k)]
