"""The contract of a method, in the simulator."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.exchange.gossip import CompressedGossip
from thinwire.frontends.tasks import make_task
from thinwire.graphs.conditions import Conditions, Event
from thinwire.graphs.graph import ring
from thinwire.methods.base import Method
from thinwire.objectives.problem import Problem
from thinwire.teams.cluster import Cluster
from thinwire.testing.problem import L2, optimum, require, shards
from thinwire.training import state
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.transport.collectives import Collectives

DTYPES = (torch.float64, torch.float32)
ROUND_OFF = {torch.float64: 1e-10, torch.float32: 1000 * torch.finfo(torch.float32).eps}
"""What a short run may add to values near 1."""

UNRELIABLE = Conditions(
    link_up=0.8,
    awake=0.9,
    delay=((0, 1, 2), (2, 3, 1)),
    event=(
        Event(step=4, cut=((3, 4),)),
        Event(step=8, mend=((3, 4),)),
        Event(step=14, leave=(0,)),
        Event(step=17, leave=(1,)),
        Event(step=25, join=(1,)),
    ),
)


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
    optimum's norm. With random batches a run must repeat exactly, and resume exactly from its saved state. All that is
    in float64, and again in float32 but for 1 and 2 agents. There it may end three times as far off, plus a rounding
    error for each step.

    Args:
        keeps_mean: whether the agents' mean point must stay put while their gradients are constant and sum to zero.
            That holds for methods that are linear in the gradient, and not for adaptive or sketched ones.
        zero_mean: from the state to rows whose mean must always be zero, such as `lambda s: s.y - s.v` for a tracker.
    """
    for dtype in DTYPES:
        with _naming(dtype):
            for agents in (1, 2, 3) if dtype == torch.float64 else (3,):
                run = _start(method, _logistic(agents), steps, "full", dtype)
                _check_optimum(run, list(range(agents)), tolerance, f"with {agents} agents it ends")
            _check_resuming(method, dtype, None, lambda run: _check_means(run, zero_mean))
            if keeps_mean:
                run = _start(method, _opposed_gradients(), 20, "full", dtype)
                start = run.instance.start()[0]
                drift = (_finished(run).x.view(-1, len(start)).mean(0) - start).norm()
                require(
                    drift < ROUND_OFF[dtype], f"the mean point moved by {drift:.2g} though the gradients sum to zero"
                )


def check_conditions(
    method: Method, *, steps: int = 1500, tolerance: float = 1e-6, conditions: Conditions = UNRELIABLE
) -> None:
    """Hold a gossip method to the contract on a network that changes, with the problem of `check_method`.

    With full batches, the agents present at the end must be within `tolerance` of the optimum of their own rows. With
    random batches a run must repeat and resume exactly. All that is in float64, and again in float32 with the allowance
    of `check_method`.

    The agents are a ring of five. Unless other `conditions` are given, links fail and agents sleep at random, and two
    links are slow. In the first 25 steps a link is cut and mended, two agents leave, and one of them returns.

    A method that is refused on such a network raises `InputError`, as it would in a run.
    """
    past = [event for event in conditions.event if event.step <= steps]
    present = [i for i in range(5) if sum(e.leave.count(i) - e.join.count(i) for e in past) == 0]
    for dtype in DTYPES:
        with _naming(dtype):
            run = _start(method, _logistic(5), steps, "full", dtype, conditions)
            _check_optimum(run, present, tolerance, "the agents present end")
            _check_resuming(method, dtype, conditions)


@contextmanager
def _naming(dtype: torch.dtype) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        error.args = (f"in {str(dtype).removeprefix('torch.')}, {error}",)
        raise


def _check_optimum(run: Run, present: list[int], tolerance: float, who: str) -> None:
    task, x = run.instance.task, _finished(run).x.numpy()
    if task.dtype == torch.float32:  # a noisy method takes another path, and so ends elsewhere in its neighbourhood
        tolerance = 3 * tolerance + max(run.steps * torch.finfo(task.dtype).eps, ROUND_OFF[task.dtype])
    best = optimum([shards(task.agents)[agent] for agent in present])
    points = np.broadcast_to(x, (task.agents, len(best)))[present]  # a server has one point
    error = np.linalg.norm(points - best, axis=-1).max() / np.linalg.norm(best)
    require(error <= tolerance, f"{who} {error:.2g} from the optimum, not within {tolerance:.3g}")


def _check_resuming(
    method: Method, dtype: torch.dtype, conditions: Conditions | None, watch: Callable[[Run], None] = lambda run: None
) -> None:
    first, second, resumed = (_start(method, _logistic(5), 40, 4, dtype, conditions) for _ in range(3))
    while first.step < 20:
        first.advance(pause_every=1)
        watch(first)
    resumed.restore(copy.deepcopy(first.snapshot()))
    require(torch.equal(_finished(first).x, _finished(second).x), "two runs with one seed differ")
    require(torch.equal(first.x, _finished(resumed).x), "a resumed run differs, so something is kept outside the state")


def _check_means(run: Run, zero_mean: Callable[[Any], Tensor] | None) -> None:
    parts = state.fields(run.state).items()
    rows = {f"{name}.mixed": part.mixed for name, part in parts if isinstance(part, CompressedGossip)}
    for name, values in (rows | ({"zero_mean": zero_mean(run.state)} if zero_mean else {})).items():
        is_zero = values.mean(0).norm() < ROUND_OFF[run.instance.task.dtype]
        require(is_zero, f"the mean of {name} is not zero at step {run.step}")


def _logistic(agents: int) -> Problem:
    return Problem("logistic", None, shards(agents), l2=L2)


def _opposed_gradients() -> Problem:
    slopes = torch.randn(5, 1, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    model = nn.Linear(8, 1, bias=False)
    nn.init.ones_(model.weight)
    return Problem(model, lambda output, _: output.mean(), [(row, torch.zeros(1)) for row in slopes - slopes.mean(0)])


def _start(
    method: Method,
    problem: Problem,
    steps: int,
    batch_size: int | str,
    dtype: torch.dtype,
    conditions: Conditions | None = None,
) -> Run:
    task = make_task(problem, Collectives(), 0, dtype)
    instance = Instance(task, ring(task.agents), RunSettings(steps=steps, eval_every=steps), 0, Cluster(), conditions)
    return Run(instance.prepare(method.model_copy(update={"batch_size": batch_size, "steps": None})), instance)


def _finished(run: Run) -> Run:
    while not run.is_over:
        run.advance()
    require(run.divergence is None, str(run.divergence))
    return run
