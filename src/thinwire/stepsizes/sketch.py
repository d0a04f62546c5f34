"""What a step-size rule needs to know of an unbiased compressor."""

from dataclasses import dataclass

import numpy as np

from thinwire.compressors import Compressor, Context
from thinwire.compressors.per_tensor import PerTensor
from thinwire.compressors.rand_k import RandK
from thinwire.stepsizes.matrix import Matrix


@dataclass(frozen=True)
class Sketch:
    """A compressor on one block of `d` values, with the variance constant `omega`. `k` is set for rand-k."""

    d: int
    omega: float
    k: int | None = None

    def second_moment(self, matrix: Matrix) -> Matrix:
        """`E(M) = E[S M S]` for rand-k, and a bound on it for any other compressor."""
        d, k = self.d, self.k
        if not self.omega:
            return matrix
        if k is None:
            return matrix + Matrix(np.full(d, self.omega * matrix.diagonal.max()))
        return (Matrix(matrix.diagonal) * (d - k) + matrix * (k - 1)) * (d / k / (d - 1))


def sketches(compressor: Compressor, context: Context) -> list[Sketch]:
    """One for each parameter tensor if the compressor works per tensor, or else one in all."""
    compressor.as_unbiased(context)
    if isinstance(compressor, PerTensor):
        return [sketches(inner, part)[0] for _, inner, part in compressor.parts(context)]
    k = compressor.k.of(context.size) if isinstance(compressor, RandK) else None
    return [Sketch(context.size, compressor.omega(context) or 0.0, k)]
