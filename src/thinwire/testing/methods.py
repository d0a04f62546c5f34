"""Checks, in the simulator, that a method finds the optimum, repeats exactly and resumes exactly."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.exchange.gossip import CompressedGossip
from thinwire.graphs.conditions import Conditions, Event
from thinwire.graphs.graph import ring
from thinwire.methods.base import Method
from thinwire.objectives.problem import Problem
from thinwire.teams.cluster import Cluster
from thinwire.testing.problem import FEATURES, L2, optimum, require, shards
from thinwire.training import state
from thinwire.training.instance import Instance
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.tasks import make_task
from thinwire.transport.collectives import Collectives

AGENTS = 5
"""The size of the ring, in every check that does not vary it."""
DTYPES = (torch.float64, torch.float32)
ROUND_OFF = {torch.float64: 1e-10, torch.float32: 1000 * torch.finfo(torch.float32).eps}
"""The rounding error that a short run may add to values near 1."""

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
"""The network of `check_conditions`, on which everything goes wrong a little."""


def check_method(
    method: Method,
    *,
    steps: int = 1000,
    tolerance: float = 1e-6,
    keeps_mean: bool = True,
    zero_mean: Callable[[Any], Tensor] | None = None,
) -> None:
    """Check a method on logistic regression with 8 features, `l2 = 0.1` and smoothness near 1.

    With 1, 2 and 3 agents and full batches, every agent must end within `tolerance` of the optimum, relative to the
    optimum's norm. With random batches a run must repeat exactly, and resume exactly from its saved state. All that is
    in float64, and again in float32 but for 1 and 2 agents. There it may end three times as far off, plus a rounding
    error for each step.

    Args:
        keeps_mean: whether the agents' mean point must stay put while their gradients are constant and sum to zero.
            That holds for methods that are linear in the gradient, and not for adaptive or sketched ones.
        zero_mean: from the state to rows whose mean must always be zero, such as `lambda s: s.y - s.v` for a tracker.

    Example:
        >>> check_method(thinwire.GNSD(lr=0.3), steps=100, tolerance=0.01, zero_mean=lambda s: s.y - s.v)
    """
    for dtype in DTYPES:
        with _failures_naming(dtype):
            agent_counts = (1, 2, 3) if dtype == torch.float64 else (3,)
            for agents in agent_counts:
                run = _start(method, _logistic(agents), steps, "full", dtype)
                _check_optimum(run, list(range(agents)), tolerance, f"with {agents} agents it ends")
            _check_resuming(method, dtype, None, after_step=lambda run: _check_zero_means(run, zero_mean))
            if keeps_mean:
                _check_mean_stays_put(method, dtype)


def check_conditions(
    method: Method, *, steps: int = 1500, tolerance: float = 1e-6, conditions: Conditions = UNRELIABLE
) -> None:
    """Check a gossip method on a network that changes, with the problem of `check_method`.

    With full batches, the agents present at the end must be within `tolerance` of the optimum of their own rows. With
    random batches a run must repeat and resume exactly. All that is in float64, and again in float32 with the allowance
    of `check_method`.

    The agents are a ring of five. Unless other `conditions` are given, links fail and agents sleep at random, and two
    links are slow. In the first 25 steps a link is cut and mended, two agents leave, and one of them returns.

    A method that is refused on such a network raises `InputError`, as it would in a run.
    """
    present = _present_after(steps, conditions)
    for dtype in DTYPES:
        with _failures_naming(dtype):
            run = _start(method, _logistic(AGENTS), steps, "full", dtype, conditions)
            _check_optimum(run, present, tolerance, "the agents present end")
            _check_resuming(method, dtype, conditions)


def _present_after(steps: int, conditions: Conditions) -> list[int]:
    """Return the agents that have joined as often as they have left by this step."""
    past = [event for event in conditions.event if event.step <= steps]
    left = [agent for event in past for agent in event.leave]
    joined = [agent for event in past for agent in event.join]
    return [agent for agent in range(AGENTS) if left.count(agent) == joined.count(agent)]


@contextmanager
def _failures_naming(dtype: torch.dtype) -> Iterator[None]:
    """Put "in float32, " or the like before the message of any check that fails inside."""
    try:
        yield
    except AssertionError as error:
        error.args = (f"in {str(dtype).removeprefix('torch.')}, {error}",)
        raise


def _check_optimum(run: Run, present: list[int], tolerance: float, who_ends: str) -> None:
    """Finish the run, and check that the agents in `present` are at the optimum of their rows."""
    task = run.instance.task
    x = _finished(run).x.numpy()
    if task.dtype == torch.float32:  # a noisy method takes another path, and so ends elsewhere in its neighbourhood
        round_off = max(run.steps * torch.finfo(task.dtype).eps, ROUND_OFF[task.dtype])
        tolerance = 3 * tolerance + round_off
    all_shards = shards(task.agents)
    best = optimum([all_shards[agent] for agent in present])
    points = np.broadcast_to(x, (task.agents, FEATURES))[present]  # a server has one point for all
    error = np.linalg.norm(points - best, axis=-1).max() / np.linalg.norm(best)
    require(error <= tolerance, f"{who_ends} {error:.2g} from the optimum, not within {tolerance:.3g}")


def _check_resuming(
    method: Method, dtype: torch.dtype, conditions: Conditions | None, after_step: Callable[[Run], None] | None = None
) -> None:
    """Check that a run on random batches gives the same when it is repeated, and when it is resumed halfway."""

    def start() -> Run:
        return _start(method, _logistic(AGENTS), steps=40, batch_size=4, dtype=dtype, conditions=conditions)

    first = start()
    repeated = start()
    resumed = start()
    while first.step < 20:
        first.advance(pause_every=1)
        if after_step:
            after_step(first)
    resumed.restore(copy.deepcopy(first.snapshot()))
    require(torch.equal(_finished(first).x, _finished(repeated).x), "two runs with one seed differ")
    require(torch.equal(first.x, _finished(resumed).x), "a resumed run differs, so something is kept outside the state")


def _check_zero_means(run: Run, zero_mean: Callable[[Any], Tensor] | None) -> None:
    """Check the rows whose mean over the agents must be zero: each stream's `M Xh`, and those of `zero_mean`."""
    rows_by_name = {}
    for name, part in state.fields(run.state).items():
        if isinstance(part, CompressedGossip):
            rows_by_name[f"{name}.mixed"] = part.mixed
    if zero_mean:
        rows_by_name["zero_mean"] = zero_mean(run.state)
    for name, rows in rows_by_name.items():
        is_zero = rows.mean(0).norm() < ROUND_OFF[run.instance.task.dtype]
        require(is_zero, f"the mean of {name} is not zero at step {run.step}")


def _check_mean_stays_put(method: Method, dtype: torch.dtype) -> None:
    run = _start(method, _opposed_gradients(), 20, "full", dtype)
    start = run.instance.start()[0]
    mean_at_end = _finished(run).x.view(-1, len(start)).mean(0)
    drift = (mean_at_end - start).norm()
    require(drift < ROUND_OFF[dtype], f"the mean point moved by {drift:.2g} though the gradients sum to zero")


def _logistic(agents: int) -> Problem:
    return Problem("logistic", None, shards(agents), l2=L2)


def _opposed_gradients() -> Problem:
    """Return a problem with linear losses, whose gradients are constant and sum to zero over the agents."""
    generator = torch.Generator().manual_seed(0)
    slopes = torch.randn(AGENTS, 1, FEATURES, generator=generator, dtype=torch.float64)
    one_row_each = [(slope, torch.zeros(1)) for slope in slopes - slopes.mean(0)]
    model = nn.Linear(FEATURES, 1, bias=False)
    nn.init.ones_(model.weight)
    return Problem(model, lambda output, _: output.mean(), one_row_each)


def _start(
    method: Method,
    problem: Problem,
    steps: int,
    batch_size: int | str,
    dtype: torch.dtype,
    conditions: Conditions | None = None,
) -> Run:
    """Return a run on a ring, at step 0. Its steps and batch size replace the method's own."""
    seed = 0
    task = make_task(problem, Collectives(), seed, dtype)
    settings = RunSettings(steps=steps, eval_every=steps)
    instance = Instance(task, ring(task.agents), settings, seed, Cluster(), conditions)
    method = method.model_copy(update={"batch_size": batch_size, "steps": None})
    return Run(instance.prepare(method), instance)


def _finished(run: Run) -> Run:
    """Take the run to its end, check that it did not diverge, and return it."""
    while not run.is_over:
        run.advance()
    require(run.divergence is None, str(run.divergence))
    return run
