"""The shapes `P` of a matrix step size `D = ω P`, and the largest scale `ω` that the CFGD paper's theory allows.

| Symbol | Is |
|---|---|
| `L_i`, `L` | agent i's smoothness matrix, and the mean over the `n` agents |
| `E(M)` | `E[S M S]`, the mean over the compressor's random sketches `S` |
| `N` | the curvature that a compressed step meets: `E(P L P)` in variant 1, and `P E(L) P` in variant 2 |
| `λ` | the noise that compression adds, at the agent where it is largest |

Variant 1 compresses the gradient before `D` is applied, and variant 2 after. `docs/server.md` states the rules.
"""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.errors import InputError
from thinwire.stepsizes.curvature import Curvature, require_invertible
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.sketch import Sketch

Blocks = list[Matrix]
"""A block-diagonal matrix: one block for each parameter tensor, or a single one."""

POWERS = {"inverse": -1.0, "inverse-sqrt": -0.5}
"""The preconditioners whose shape is a power of `L`, with that power."""


def det_root(blocks: Blocks) -> float:
    """Return `det^(1/d)`, the paper's measure of a matrix's size. It goes through logarithms, so as not to overflow."""
    eigenvalues = np.concatenate([block.eigenvalues() for block in blocks])
    return float(np.exp(np.log(eigenvalues).mean()))


def scaled(blocks: Blocks, factor: float) -> Blocks:
    return [block * factor for block in blocks]


@dataclass(frozen=True)
class Rules:
    """The step-size rules for one problem, one compressor and one variant."""

    curvature: Curvature
    sketches: list[Sketch]
    variant: int

    def shape(self, preconditioner: str) -> Blocks:
        """Return the `P` that a preconditioner names. "optimal" is not here, but in the module of that name."""
        needed_by = f'preconditioner = "{preconditioner}"'
        if preconditioner in POWERS:
            return [require_invertible(L, needed_by).power(POWERS[preconditioner]) for L in self.curvature.mean]
        if preconditioner in ("scalar", "identity"):
            return [Matrix(np.ones(sketch.d)) for sketch in self.sketches]
        return [require_invertible(Matrix(L.diagonal), needed_by).power(-1) for L in self.curvature.mean]

    def single_node_step(self, shape: Blocks) -> Blocks:
        """Return `D` for one agent, or for no compression. Each block gets the largest `ω` with `ω N ⪯ P`."""
        blocks = zip(shape, self._second_moments(shape), strict=True)
        return [P * (1 / _largest_relative_eigenvalue(N, P)) for P, N in blocks]

    def distributed_bounds(self, shape: Blocks, steps: int, target: float) -> dict[str, float]:
        """Return the bounds on `ω` for several agents, by name. They are the paper's equation 20, with c = 1/2.

        The "steps" bound keeps the noise from adding up over the run. The "target" bound keeps the error that is left
        at the end below `target`.
        """
        n = self.curvature.agents
        noise = max(self.noise(shape))
        gaps = self.curvature.gaps
        bounds = {"smoothness": self._smoothness_bound(shape)}
        if noise > 0:
            bounds["steps"] = math.sqrt(n / (steps * noise))
            if gaps and gaps.heterogeneity > 0:
                bounds["target"] = n * target * det_root(shape) / (4 * gaps.heterogeneity * noise)
        return bounds

    def noise(self, shape: Blocks) -> list[float]:
        """Return each agent's `λmax(L_i^(1/2) (N - P L P) L_i^(1/2))`. The largest of them is `λ`."""
        blocks = zip(shape, self.curvature.mean, self._second_moments(shape), strict=True)
        noise_by_block = [(N - L.between(P)).largest_eigenvalue_of_product() for P, L, N in blocks]
        noises = []
        for agent in range(self.curvature.agents):
            pairs = zip(noise_by_block, self.curvature.of(agent), strict=True)
            noises.append(max(noise_with(L_i) for noise_with, L_i in pairs))
        return noises

    def marina_bound(self, shape: Blocks, p: float) -> float:
        """Return det-MARINA's `ω = 2 r / (1 + sqrt(1 + 4 a b v r))`, if a step sends whole gradients with chance `p`.

        `r` is the smoothness bound, `v = λmax(E(P) - P)`, and `b = mean_i λmax(L_i) λmax(L⁻¹ L_i)`.
        """
        r = self._smoothness_bound(shape)
        a = (1 - p) / (self.curvature.agents * p)
        blocks = zip(shape, self.sketches, strict=True)
        v = max((sketch.second_moment(P) - P).largest_eigenvalue() for P, sketch in blocks)
        if a * v <= 0:  # nothing is compressed
            return r
        b = np.mean(self._marina_smoothness())
        return 2 * r / (1 + math.sqrt(1 + 4 * a * b * v * r))

    def _marina_smoothness(self) -> list[float]:
        """Return each agent's `λmax(L_i) λmax(L⁻¹ L_i)`."""
        inverses = [require_invertible(L, "det-marina").inverse() for L in self.curvature.mean]
        ratio_by_block = [inverse.largest_eigenvalue_of_product() for inverse in inverses]
        products = []
        for agent in range(self.curvature.agents):
            blocks = self.curvature.of(agent)
            largest = max(L_i.largest_eigenvalue() for L_i in blocks)
            ratio = max(ratio_of(L_i) for ratio_of, L_i in zip(ratio_by_block, blocks, strict=True))
            products.append(largest * ratio)
        return products

    def _smoothness_bound(self, shape: Blocks) -> float:
        """Return the largest `ω` with `D L D ⪯ D`, which is all that an uncompressed step needs to descend."""
        blocks = zip(shape, self.curvature.mean, strict=True)
        return 1 / max(_largest_relative_eigenvalue(L.between(P), P) for P, L in blocks)

    def _second_moments(self, shape: Blocks) -> Blocks:
        """Return `N`."""
        blocks = zip(shape, self.curvature.mean, self.sketches, strict=True)
        if self.variant == 1:
            return [sketch.second_moment(L.between(P)) for P, L, sketch in blocks]
        return [sketch.second_moment(L).between(P) for P, L, sketch in blocks]


def _largest_relative_eigenvalue(matrix: Matrix, shape: Matrix) -> float:
    """Return `λmax(P^(-1/2) M P^(-1/2))`, which is the least `c` with `M ⪯ c P`."""
    largest = matrix.between(shape.power(-0.5)).largest_eigenvalue()
    if not largest > 0:
        raise InputError("the smoothness is zero, so theory sets no step size. Check the data, or give lr")
    return largest
