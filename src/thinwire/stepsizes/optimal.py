"""The step size of largest determinant (the paper's equations 16, 18 and 21).

Each function returns a shape. A solver that stops early is slightly infeasible, so the caller rescales it by the rule.
"""

import logging
import warnings
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from thinwire.errors import InputError
from thinwire.stepsizes.curvature import require_invertible
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.rules import Blocks, Rules, det_root
from thinwire.stepsizes.sketch import Sketch

log = logging.getLogger("thinwire")

NAME = 'preconditioner = "optimal"'
LARGEST_PROGRAM = 300
ITERATIONS = 2500


def optimal_alone(rules: Rules) -> Blocks:
    """For one agent, or no compression."""
    blocks = []
    for L, sketch in zip(rules.curvature.mean, rules.sketches, strict=True):
        if rules.variant == 2 or not sketch.omega:
            blocks.append(require_invertible(sketch.second_moment(L), NAME).power(-1))
        else:
            blocks.append(_variant_one(require_invertible(L, NAME), sketch))
    return _better(rules, blocks, lambda shape: det_root(rules.alone(shape)))


def _variant_one(L: Matrix, sketch: Sketch) -> Matrix:
    """Maximise log det D subject to `Z ⪰ D L D` and `E(Z) ⪯ D`, in units where the diagonal rule gives `D = I`."""
    d, k, cp = sketch.d, sketch.k, _solver_for(sketch.d)
    unit = Matrix(1 / ((1 + sketch.omega) * L.diagonal)).power(0.5)
    D, Z = cp.Variable((d, d), symmetric=True), cp.Variable((d, d), symmetric=True)
    if k is None:
        spread, largest = np.diag(unit.diagonal**-2), cp.Variable()
        moment, limits = Z + sketch.omega * largest * spread, [cp.multiply(cp.diag(Z), unit.diagonal**2) <= largest]
    else:
        moment, limits = d / k * ((d - k) * cp.diag(cp.diag(Z)) + (k - 1) * Z) / (d - 1), []
    root = L.between(unit).power(0.5).dense() * np.sqrt(1 + sketch.omega)
    limits += [cp.bmat([[Z, D @ root], [root @ D, np.eye(d)]]) >> 0, moment / (1 + sketch.omega) << D]
    _solve(cp, cp.log_det(D), limits)
    return Matrix.of(D.value).between(unit)


def optimal_among(rules: Rules, steps: int, target: float) -> Blocks:
    """The best diagonal for several agents. Few agents' bounds bind, so they are added as they turn out to."""
    curvature, n = rules.curvature, rules.curvature.agents
    cp = _solver_for(sum(sketch.d for sketch in rules.sketches))

    def scaled(shape: Blocks) -> Blocks:
        omega = min(rules.bounds(shape, steps, target).values())
        return [block * omega for block in shape]

    start = shape = scaled(rules.shape("diagonal"))
    unit, noise_unit = np.concatenate([block.diagonal for block in start]), max(rules.noise(start))
    y, noise = cp.Variable(len(unit)), cp.Variable()  # D and λ, as multiples of those of the diagonal rule
    smooth = _joined([L.between(D.power(0.5)) for L, D in zip(curvature.mean, start, strict=True)])
    limits = [smooth.power(0.5).dense() @ cp.diag(y) @ smooth.power(0.5).dense() << np.eye(len(unit))]
    limits.append(noise <= n / steps / noise_unit)
    if curvature.gaps and curvature.gaps[0] > 0:
        mean = cp.geo_mean(y, max_denom=4096)
        limits.append(noise <= n * target * det_root(start) / (4 * curvature.gaps[0] * noise_unit) * mean)
    bound: set[int] = set()
    for _ in range(4):
        noises = np.array(rules.noise(shape))
        worst = set(np.argsort(-noises)[:3].tolist()) - bound
        if int(noises.argmax()) in bound:
            break
        bound |= worst
        limits += [
            limit for agent in sorted(worst) for limit in _noise_limits(cp, rules, agent, y, unit, noise, noise_unit)
        ]
        _solve(cp, cp.sum(cp.log(y)), limits)
        shape = [Matrix(part) for part in np.split(unit * y.value, np.cumsum([s.d for s in rules.sketches])[:-1])]
    return _better(rules, shape, lambda shape: det_root(scaled(shape)))


def _noise_limits(
    cp: Any, rules: Rules, agent: int, y: Any, unit: np.ndarray, noise: Any, noise_unit: float
) -> list[Any]:
    """`λmax(L_i^(1/2) (N - D L D) L_i^(1/2)) <= noise`, where for a diagonal `D` that middle is `D (E(L) - L) D`."""
    limits, start = [], 0
    for L, own, sketch in zip(rules.curvature.mean, rules.curvature.of(agent), rules.sketches, strict=True):
        span = slice(start, start := start + sketch.d)
        if rules.variant == 1 and sketch.k is None:
            scale = sketch.omega * own.top() * L.diagonal * unit[span] ** 2 / noise_unit
            limits.append(cp.multiply(scale, cp.square(y[span])) <= noise)
            continue
        # Scaled by L's diagonal, so that the solver sees entries near 1.
        size = Matrix(np.sqrt(L.diagonal))
        extra = (sketch.second_moment(L) - L).between(Matrix(unit[span] * size.diagonal)) * (1 / noise_unit)
        inverse = require_invertible(own.between(size.power(-1)), NAME).power(-1).dense()
        product = extra.power(0.5).dense() @ cp.diag(y[span])
        limits.append(cp.bmat([[noise * inverse, product.T], [product, np.eye(sketch.d)]]) >> 0)
    return limits


def _joined(blocks: Blocks) -> Matrix:
    return Matrix.of(block_diag(*(block.dense() for block in blocks)))


def _better(rules: Rules, shape: Blocks, quality: Any) -> Blocks:
    diagonal = rules.shape("diagonal")
    if all(block.eigenvalues().min() > 0 for block in shape) and quality(shape) >= quality(diagonal) * (1 - 1e-9):
        return shape
    log.warning("the solver found no step size better than the diagonal one, which is used instead")
    return diagonal


def _solver_for(size: int) -> Any:
    if size > LARGEST_PROGRAM:
        raise InputError(
            f"{NAME} solves a semidefinite program, which is practical up to {LARGEST_PROGRAM} parameters and not for "
            f'{size:,}. Use preconditioner = "diagonal"'
        )
    try:
        import cvxpy
    except ImportError as error:
        raise InputError(
            f'{NAME} needs CVXPY. Install it with: pip install "cvxpy>=1.6" (the extra "optimal")'
        ) from error
    return cvxpy


def _solve(cp: Any, objective: Any, limits: list[Any]) -> None:
    program = cp.Problem(cp.Maximize(objective), limits)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an inaccurate answer is rescaled
        program.solve(solver=cp.SCS, eps=1e-6, max_iters=ITERATIONS)
    if program.status not in cp.settings.SOLUTION_PRESENT:
        raise InputError(f'the solver for {NAME} ended as {program.status}. Use preconditioner = "diagonal"')
