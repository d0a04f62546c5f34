"""Finds the step size of largest determinant, for `preconditioner = "optimal"`.

These are the CFGD paper's equations 16, 18 and 21, mostly solved as semidefinite programs by CVXPY. In a program,
`A << B` means that `B - A` is positive semidefinite. A solver that stops early is slightly infeasible, so each function
returns only a shape, which the caller rescales by the usual rule. The symbols are those of `rules`.
"""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from thinwire.errors import InputError
from thinwire.stepsizes.curvature import require_invertible
from thinwire.stepsizes.matrix import Matrix
from thinwire.stepsizes.rules import Blocks, Rules, det_root, scaled
from thinwire.stepsizes.sketch import Sketch

log = logging.getLogger("thinwire")

SETTING = 'preconditioner = "optimal"'
MAX_PARAMETERS = 300
MAX_ITERATIONS = 2500
MAX_SOLVES = 4
AGENTS_ADDED_PER_SOLVE = 3


def optimal_single_node(rules: Rules) -> Blocks:
    """Return the best shape for one agent, or for no compression."""
    blocks = []
    for L, sketch in zip(rules.curvature.mean, rules.sketches, strict=True):
        if rules.variant == 2 or not sketch.omega:  # the answer is E(L)⁻¹, and needs no solver
            blocks.append(require_invertible(sketch.second_moment(L), SETTING).power(-1))
        else:
            blocks.append(_solve_variant_one(require_invertible(L, SETTING), sketch))
    return _unless_diagonal_is_better(rules, blocks, rules.single_node_step)


def _solve_variant_one(L: Matrix, sketch: Sketch) -> Matrix:
    """Maximise log det D subject to `Z ⪰ D L D` and `E(Z) ⪯ D`.

    The program is in units in which the diagonal rule gives `D = I`, so that the solver sees entries near 1.
    """
    d = sketch.d
    k = sketch.k
    cp = _import_solver(d)
    unit = Matrix(1 / ((1 + sketch.omega) * L.diagonal)).power(0.5)
    D = cp.Variable((d, d), symmetric=True)
    Z = cp.Variable((d, d), symmetric=True)

    # E(Z) is written as in `Sketch.second_moment`.
    constraints = []
    if k is None:
        largest_entry = cp.Variable()
        identity_in_units = np.diag(unit.diagonal**-2)
        second_moment = Z + sketch.omega * largest_entry * identity_in_units
        constraints.append(cp.multiply(cp.diag(Z), unit.diagonal**2) <= largest_entry)
    else:
        second_moment = d / k * ((d - k) * cp.diag(cp.diag(Z)) + (k - 1) * Z) / (d - 1)

    root = L.between(unit).power(0.5).dense() * np.sqrt(1 + sketch.omega)
    constraints.append(cp.bmat([[Z, D @ root], [root @ D, np.eye(d)]]) >> 0)  # Z ⪰ D L D, by its Schur complement
    constraints.append(second_moment / (1 + sketch.omega) << D)
    _maximise(cp, cp.log_det(D), constraints)
    return Matrix.of(D.value).between(unit)


def optimal_distributed(rules: Rules, steps: int, target: float) -> Blocks:
    """Return the best diagonal shape for several agents.

    Each agent's noise is a costly constraint, and few of them bind. So it solves with those of the noisiest agents, and
    again with more if another agent then turns out to be the noisiest.
    """

    def step_of(shape: Blocks) -> Blocks:
        return scaled(shape, min(rules.distributed_bounds(shape, steps, target).values()))

    cp = _import_solver(sum(sketch.d for sketch in rules.sketches))
    shape = step_of(rules.shape("diagonal"))
    program = _DiagonalProgram(cp, rules, shape, steps, target)
    constrained: set[int] = set()
    for _ in range(MAX_SOLVES):
        noises = np.array(rules.noise(shape))
        if int(noises.argmax()) in constrained:
            break
        noisiest = set(np.argsort(-noises)[:AGENTS_ADDED_PER_SOLVE].tolist())
        for agent in sorted(noisiest - constrained):
            program.limit_noise_of(agent)
        constrained |= noisiest
        shape = program.solve()
    return _unless_diagonal_is_better(rules, shape, step_of)


class _DiagonalProgram:
    """The program for the diagonal `D` of largest determinant within the three bounds for several agents.

    Its variables are `D` and the noise `λ`, as multiples of their values at `start`, so the solver sees numbers near 1.
    """

    def __init__(self, cp: Any, rules: Rules, start: Blocks, steps: int, target: float) -> None:
        self._cp = cp
        self._rules = rules
        self._step_unit = np.concatenate([block.diagonal for block in start])
        self._noise_unit = max(rules.noise(start))
        self._step = cp.Variable(len(self._step_unit))
        self._noise = cp.Variable()

        curvature = rules.curvature
        blocks = [L.between(D.power(0.5)).dense() for L, D in zip(curvature.mean, start, strict=True)]
        root = Matrix.of(block_diag(*blocks)).power(0.5).dense()
        smoothness_bound = root @ cp.diag(self._step) @ root << np.eye(len(self._step_unit))
        steps_bound = self._noise <= curvature.agents / steps / self._noise_unit
        self._constraints = [smoothness_bound, steps_bound]

        gaps = curvature.gaps
        if gaps and gaps.heterogeneity > 0:
            allowed_at_start = curvature.agents * target * det_root(start) / (4 * gaps.heterogeneity * self._noise_unit)
            target_bound = self._noise <= allowed_at_start * cp.geo_mean(self._step, max_denom=4096)
            self._constraints.append(target_bound)

    def limit_noise_of(self, agent: int) -> None:
        """Require `λmax(L_i^(1/2) (N - D L D) L_i^(1/2)) <= λ` for this agent, in every block."""
        rules = self._rules
        start = 0
        for L, L_i, sketch in zip(rules.curvature.mean, rules.curvature.of(agent), rules.sketches, strict=True):
            self._constraints.append(self._noise_constraint(L, L_i, sketch, slice(start, start + sketch.d)))
            start += sketch.d

    def solve(self) -> Blocks:
        _maximise(self._cp, self._cp.sum(self._cp.log(self._step)), self._constraints)
        block_ends = np.cumsum([sketch.d for sketch in self._rules.sketches])
        return [Matrix(part) for part in np.split(self._step_unit * self._step.value, block_ends[:-1])]

    def _noise_constraint(self, L: Matrix, L_i: Matrix, sketch: Sketch, span: slice) -> Any:
        cp = self._cp
        step = self._step[span]
        unit = self._step_unit[span]
        if self._rules.variant == 1 and sketch.k is None:
            # Here N - D L D is a multiple of I: omega times the largest entry on the diagonal of D L D.
            weights = sketch.omega * L_i.largest_eigenvalue() * L.diagonal * unit**2 / self._noise_unit
            return cp.multiply(weights, cp.square(step)) <= self._noise

        # Here N - D L D is D (E(L) - L) D, as D is diagonal, and a Schur complement makes the constraint linear in D.
        # Both sides are scaled by L's diagonal, so that the solver sees entries near 1.
        scale = Matrix(np.sqrt(L.diagonal))
        variance = (sketch.second_moment(L) - L).between(Matrix(unit * scale.diagonal)) * (1 / self._noise_unit)
        inverse = require_invertible(L_i.between(scale.power(-1)), SETTING).power(-1).dense()
        product = variance.power(0.5).dense() @ cp.diag(step)
        return cp.bmat([[self._noise * inverse, product.T], [product, np.eye(sketch.d)]]) >> 0


def _unless_diagonal_is_better(rules: Rules, shape: Blocks, step_of: Callable[[Blocks], Blocks]) -> Blocks:
    """Return the solver's shape, or the plain diagonal one if that gives a step size of larger determinant."""
    diagonal = rules.shape("diagonal")
    is_positive_definite = all(block.eigenvalues().min() > 0 for block in shape)
    if is_positive_definite and det_root(step_of(shape)) >= det_root(step_of(diagonal)) * (1 - 1e-9):
        return shape
    log.warning("the solver found no step size better than the diagonal one, which is used instead")
    return diagonal


def _import_solver(parameters: int) -> Any:
    """Return the module `cvxpy`, or refuse if it is missing or the program would be too large for it."""
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"{SETTING} solves a semidefinite program, which is practical up to {MAX_PARAMETERS} parameters and not "
            f'for {parameters:,}. Use preconditioner = "diagonal"'
        )
    try:
        import cvxpy
    except ImportError as error:
        raise InputError(
            f'{SETTING} needs CVXPY. Install it with: pip install "cvxpy>=1.6" (the extra "optimal")'
        ) from error
    return cvxpy


def _maximise(cp: Any, objective: Any, constraints: list[Any]) -> None:
    """Solve a program, which leaves the answer in the `value` of its variables."""
    program = cp.Problem(cp.Maximize(objective), constraints)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns of an inaccurate answer, but every answer is rescaled
        program.solve(solver=cp.SCS, eps=1e-6, max_iters=MAX_ITERATIONS)
    if program.status not in cp.settings.SOLUTION_PRESENT:
        raise InputError(f'the solver for {SETTING} ended as {program.status}. Use preconditioner = "diagonal"')
