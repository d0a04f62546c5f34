"""The point at which `f` is least, to measure a run against."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import InputError
from thinwire.objectives.problem import Functions, Task
from thinwire.objectives.sampled import SampledObjective
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

MOST_ITERATIONS = 5000
NEWTON_STEPS = 4
SHRINKAGE = 1e-9
"""In float64, the solver must bring the gradient down to this share of its size at the start."""

Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Optimum:
    """Takes the task's `optimum`, or solves for it, and measures models against it. Every process makes each call."""

    def __init__(self, objective: SampledObjective, ranks: Collectives) -> None:
        given = objective.task.optimum
        self._ranks = ranks
        self._has_warned = False
        if isinstance(given, str):
            _require_solvable(objective.task)
        # In float32 the loss is too coarse to show the last digits of a gap.
        self._objective = _in_float64(objective) if objective.task.is_convex else objective
        if isinstance(given, Tensor) and given.numel() != objective.size:
            raise InputError(f"the optimum has {given.numel():,} numbers, and the model trains {objective.size:,}")
        self._point = (given if isinstance(given, Tensor) else self._solve()).flatten().double().to(objective.device)
        self._least = self._at(self._point, gradient=False)[0]
        if not math.isfinite(self._least):
            raise InputError(f"the loss at the optimum is {self._least}")

    def measure(self, x: Tensor, buffers: Tensor) -> dict[str, float]:
        gap = self._at(x, gradient=False, buffers=buffers)[0] - self._least
        if gap < -1e3 * torch.finfo(self._objective.dtype).eps * max(1, abs(self._least)) and not self._has_warned:
            self._has_warned = True
            log.warning("the loss has fallen below that at the optimum, which therefore is not the least")
        return {"optimality_gap": gap, "distance": float((x.double() - self._point).norm())}

    def _at(self, x: Tensor, gradient: bool, buffers: Tensor | None = None) -> tuple[float, Tensor | None]:
        """Return `f` at this point, and if asked its gradient."""
        objective = self._objective
        agents = objective.task.agents
        x = x.to(objective.device, objective.dtype)
        buffers = objective.statistics[0] if buffers is None else buffers
        scores = objective.scores(x, buffers, gradient=gradient)
        ours = objective.weights * scores.sums["loss"] / objective.sizes
        loss = math.fsum(self._ranks.gather(float(ours.sum()))) / agents + float(objective.penalty(x))
        return loss, None if scores.gradient is None else self._ranks.reduce(scores.gradient) / agents

    def _solve(self) -> Tensor:
        """Minimise `f`. Rank 0 names the points, so that rounding cannot set the processes on different paths."""
        ranks = self._ranks
        start = self._objective.replica.start.double().cpu().numpy()

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._at(torch.tensor(point), gradient=True)
            assert gradient is not None
            return loss, gradient.double().cpu().numpy()

        if ranks.leads:
            precision = torch.finfo(self._objective.dtype).eps
            found = _minimise(lambda point: evaluate(np.frombuffer(ranks.broadcast(point.tobytes()))), start, precision)
            ranks.broadcast(b"")
        else:
            found = None
            while asked := ranks.broadcast(b""):
                evaluate(np.frombuffer(asked))
        if not (point := ranks.broadcast(b"" if found is None else found.tobytes())):
            raise InputError(
                "the solver found no point at which the gradient vanishes. Standardise the inputs or raise l2, or "
                "give the optimum yourself"
            )
        return torch.tensor(np.frombuffer(point))


def _require_solvable(task: Task) -> None:
    if isinstance(task.loss, Functions):
        return
    if not task.is_convex or task.nonconvex:
        raise InputError(
            'optimum = "solve" is for logistic, two-layer-logistic and softmax, with their own loss and no nonconvex '
            "penalty. For another model, give the optimum yourself"
        )
    if not task.l2:
        raise InputError('optimum = "solve" needs l2 above 0, as else there may be no least point, or many')


def _in_float64(objective: SampledObjective) -> SampledObjective:
    task = objective.task
    module, loss = copy.deepcopy((task.module, task.loss))
    exact = replace(task, module=module.double(), dtype=torch.float64, test=None, metrics={})
    exact = replace(exact, loss=loss.double() if isinstance(loss, torch.nn.Module) else loss)
    return type(objective)(exact, objective.local, objective.all_sizes, objective.seed, objective.device, False)


def _minimise(evaluate: Evaluate, start: np.ndarray, precision: float) -> np.ndarray | None:
    """Return a point at which the gradient vanishes, if one is found.

    L-BFGS stops where the loss no longer shows progress. Newton's steps go on from there, as they need only gradients.
    """
    from scipy.optimize import minimize

    wanted = max(SHRINKAGE, 100 * precision) * max(np.linalg.norm(evaluate(start)[1]), precision**0.5)
    options = {"ftol": 0, "gtol": 0, "maxiter": MOST_ITERATIONS, "maxfun": 2 * MOST_ITERATIONS}
    point = minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options).x
    gradient = evaluate(point)[1]
    for _ in range(NEWTON_STEPS):
        moved = point - _newton_step(evaluate, point, gradient, precision)
        if not np.linalg.norm(slope := evaluate(moved)[1]) < np.linalg.norm(gradient):
            break
        point = moved
        gradient = slope
    return point if np.linalg.norm(gradient) <= wanted else None


def _newton_step(evaluate: Evaluate, point: np.ndarray, gradient: np.ndarray, precision: float) -> np.ndarray:
    from scipy.sparse.linalg import LinearOperator, cg

    def times_hessian(direction: np.ndarray) -> np.ndarray:
        reach = precision**0.5 * (1 + np.linalg.norm(point)) / (np.linalg.norm(direction) or 1)
        return (evaluate(point + reach * direction)[1] - gradient) / reach

    hessian = LinearOperator((len(point),) * 2, times_hessian, dtype=float)
    with np.errstate(all="ignore"):  # a step that fails is not taken
        return np.nan_to_num(cg(hessian, gradient, rtol=1e-4, maxiter=200)[0])
