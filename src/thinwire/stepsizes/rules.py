"""The largest step size `D = ω P` that theory allows, for a shape `P`.

Matrices are lists of diagonal blocks. Variant 1 compresses the gradient before `D` is applied, variant 2 after.
"""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.errors import InputError
from thinwire.stepsizes.curvature import Curvature, require_invertible
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.sketch import Sketch

Blocks = list[Matrix]
POWERS = {"inverse": -1.0, "inverse-sqrt": -0.5}


def det_root(blocks: Blocks) -> float:
    """`det^(1/d)`, through logarithms."""
    return float(np.exp(np.log(np.concatenate([block.eigenvalues() for block in blocks])).mean()))


def relative_top(matrix: Matrix, shape: Matrix) -> float:
    """`top_P(M) = λmax(P^(-1/2) M P^(-1/2))`."""
    top = matrix.between(shape.power(-0.5)).top()
    if not top > 0:
        raise InputError("the smoothness is zero, so theory sets no step size. Check the data, or give lr")
    return top


@dataclass(frozen=True)
class Rules:
    curvature: Curvature
    sketches: list[Sketch]
    variant: int

    def shape(self, preconditioner: str) -> Blocks:
        name = f'preconditioner = "{preconditioner}"'
        if preconditioner in POWERS:
            return [require_invertible(L, name).power(POWERS[preconditioner]) for L in self.curvature.mean]
        if preconditioner in ("scalar", "identity"):
            return [Matrix(np.ones(sketch.d)) for sketch in self.sketches]
        return [require_invertible(Matrix(L.diagonal), name).power(-1) for L in self.curvature.mean]

    def alone(self, shape: Blocks) -> Blocks:
        """For one agent, or no compression: each block with its own `ω = 1 / top_P(N)`."""
        return [P * (1 / relative_top(N, P)) for P, N in zip(shape, self._second_moments(shape), strict=True)]

    def bounds(self, shape: Blocks, steps: int, target: float) -> dict[str, float]:
        """For several agents `ω` is the least of these (the paper's equation 20, with c = 1/2)."""
        n, noise, gaps = self.curvature.agents, max(self.noise(shape)), self.curvature.gaps
        bounds = {"smoothness": self._descent(shape)}
        if noise > 0:
            bounds["steps"] = math.sqrt(n / (steps * noise))
            if gaps and gaps[0] > 0:
                bounds["target"] = n * target * det_root(shape) / (4 * gaps[0] * noise)
        return bounds

    def noise(self, shape: Blocks) -> list[float]:
        """Each agent's `λmax(L_i^(1/2) (N - P L P) L_i^(1/2))`."""
        blocks = zip(shape, self.curvature.mean, self._second_moments(shape), strict=True)
        tops = [(N - L.between(P)).top_of_product() for P, L, N in blocks]
        own = map(self.curvature.of, range(self.curvature.agents))
        return [max(top(L_i) for top, L_i in zip(tops, blocks_i, strict=True)) for blocks_i in own]

    def marina(self, shape: Blocks, p: float) -> float:
        """det-MARINA's `ω`, where `p` is the chance that a step sends whole gradients."""
        n, r = self.curvature.agents, self._descent(shape)
        a = (1 - p) / (n * p)
        v = max((sketch.second_moment(P) - P).top() for P, sketch in zip(shape, self.sketches, strict=True))
        if a * v <= 0:
            return r
        ratios = [require_invertible(L, "det-marina").inverse().top_of_product() for L in self.curvature.mean]
        b = np.mean(
            [
                max(L_i.top() for L_i in own) * max(ratio(L_i) for ratio, L_i in zip(ratios, own, strict=True))
                for own in map(self.curvature.of, range(n))
            ]
        )
        return 2 * r / (1 + math.sqrt(1 + 4 * a * b * v * r))

    def _descent(self, shape: Blocks) -> float:
        """The largest `ω` with `D L D ⪯ D`."""
        return 1 / max(relative_top(L.between(P), P) for P, L in zip(shape, self.curvature.mean, strict=True))

    def _second_moments(self, shape: Blocks) -> Blocks:
        """`N = E(P L P)` for variant 1, and `P E(L) P` for variant 2."""
        return [
            sketch.second_moment(L.between(P)) if self.variant == 1 else sketch.second_moment(L).between(P)
            for P, L, sketch in zip(shape, self.curvature.mean, self.sketches, strict=True)
        ]
