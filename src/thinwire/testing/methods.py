"""The contract of a method, in the simulator."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.exchange.gossip import CompressedGossip
from thinwire.frontends.tasks import make_task
from thinwire.graphs.graph import ring
from thinwire.methods.base import Method
from thinwire.objectives.problem import Problem
from thinwire.testing.problem import L2, optimum, require, shards
from thinwire.training import state
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.stage import Stage
from thinwire.transport.collectives import Collectives


def check_method(
    method: Method,
    *,
    steps: int = 1000,
    tolerance: float = 1e-6,
    keeps_mean: bool = True,
    zero_mean: Callable[[Any], Tensor] | None = None,
) -> None:
    """Hold a method to the contract, on logistic regression with 8 features, `l2 = 0.1` and smoothness near 1.

    With 1, 2 and 3 agents and full batches, every agent must end within `tolerance` of the optimum, relative to the
    optimum's norm. With random batches a run must repeat exactly, and resume exactly from its saved state.

    Args:
        keeps_mean: whether the agents' mean point must stay put while their gradients are constant and sum to zero.
            That holds for methods that are linear in the gradient, and not for adaptive or sketched ones.
        zero_mean: from the state to rows whose mean must always be zero, such as `lambda s: s.y - s.v` for a tracker.
    """
    best = optimum()
    for agents in (1, 2, 3):
        run = _finished(_start(method, _logistic(agents), steps, "full"))
        error = np.linalg.norm(run.x.numpy() - best, axis=-1).max() / np.linalg.norm(best)
        require(
            error <= tolerance, f"with {agents} agents it ends {error:.2g} from the optimum, not within {tolerance}"
        )

    first, second, resumed = (_start(method, _logistic(5), 40, 4) for _ in range(3))
    while first.step < 20:
        first.advance(pause_every=1)
        _check_means(first, zero_mean)
    resumed.restore(copy.deepcopy(first.snapshot()))
    require(torch.equal(_finished(first).x, _finished(second).x), "two runs with one seed differ")
    require(torch.equal(first.x, _finished(resumed).x), "a resumed run differs, so something is kept outside the state")

    if keeps_mean:
        run = _start(method, _opposed_gradients(), 20, "full")
        start = run.stage.start()[0]
        drift = (_finished(run).x.view(-1, len(start)).mean(0) - start).norm()
        require(drift < 1e-10, f"the mean point moved by {drift:.2g} though the gradients sum to zero")


def _check_means(run: Run, zero_mean: Callable[[Any], Tensor] | None) -> None:
    parts = state.fields(run.state).items()
    rows = {f"{name}.mixed": part.mixed for name, part in parts if isinstance(part, CompressedGossip)}
    for name, values in (rows | ({"zero_mean": zero_mean(run.state)} if zero_mean else {})).items():
        require(values.mean(0).norm() < 1e-10, f"the mean of {name} is not zero at step {run.step}")


def _logistic(agents: int) -> Problem:
    return Problem("logistic", None, shards(agents), l2=L2)


def _opposed_gradients() -> Problem:
    slopes = torch.randn(5, 1, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    model = nn.Linear(8, 1, bias=False)
    nn.init.ones_(model.weight)
    return Problem(model, lambda output, _: output.mean(), [(row, torch.zeros(1)) for row in slopes - slopes.mean(0)])


def _start(method: Method, problem: Problem, steps: int, batch_size: int | str) -> Run:
    task = make_task(problem, Collectives(), 0, torch.float64)
    stage = Stage(task, ring(task.agents), RunSettings(steps=steps, eval_every=steps), 0, Collectives())
    return Run(stage.prepare(method.model_copy(update={"batch_size": batch_size, "steps": None})), stage)


def _finished(run: Run) -> Run:
    while not run.is_over:
        run.advance()
    require(run.divergence is None, str(run.divergence))
    return run
