"""Checking on a few rows that a fast back end gives the replica's loss, gradient and buffers."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinwire.kernels import random
from thinwire.objectives import equivalence
from thinwire.objectives.backends.base import UnsupportedModelError, Workload
from thinwire.objectives.module_copies import has_hooks
from thinwire.objectives.replica import Replica
from thinwire.objectives.shards import Batch, map_tensors
from thinwire.parameters import Layout

PROBED_AGENTS = 3
PROBED_STEP = -1
"""No real step has this number, so a probe's batch is never taken for a step's."""

OnBatch = Callable[[Batch, Tensor, Tensor, Tensor, Tensor], Tensor]
"""A function that does what `FastBackend.on_batch` does."""
MakeCase = Callable[[], tuple[Batch, Tensor]]
"""Returns a batch and the points to probe at, both with the agent as the first axis."""


class AgentResult(NamedTuple):
    loss: Tensor
    gradient: Tensor
    statistics: Tensor


def probe(workload: Workload, on_batch: OnBatch, batch_size: int, moves_statistics: bool = True) -> str | None:
    """Return why `on_batch` cannot stand in for the replica, or None if it can.

    Args:
        moves_statistics: False for a function that is meant to leave the buffers as they are.
    """
    return _fault_of(workload, on_batch, partial(_training_case, workload, batch_size), moves_statistics)


def probe_closed_form(workload: Workload, on_batch: OnBatch) -> str | None:
    """Return why a linear model's formulas cannot stand in for the replica, or None if they can."""
    if torch.is_inference_mode_enabled():  # the formulas work there, but the replica has no gradient to compare
        return None
    with torch.autocast("cpu", enabled=False):  # which would coarsen the replica alone
        return _fault_of(workload, on_batch, partial(_linear_case, workload), moves_statistics=False)


def short_reason(error: Exception) -> str:
    """Return the first sentence of an error, for the warning that a model is not batched."""
    message = str(error)
    if "randomness" in message:
        return "it draws random numbers"
    first_line = message.strip().partition("\n")[0]
    first_sentence = first_line.partition(". ")[0]
    return first_sentence[:120] or type(error).__name__


def _fault_of(workload: Workload, on_batch: OnBatch, make_case: MakeCase, moves_statistics: bool) -> str | None:
    replica = workload.replica
    modules = [part for part in (replica.module, replica.loss) if isinstance(part, nn.Module)]
    if any(map(has_hooks, modules)):
        return "it has hooks"  # one that clips, say, may do nothing on the probe's rows
    try:
        with random.seeded(0, replica.device), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop, and more slowly
            batch, x = make_case()
            _require_same_results(workload, on_batch, batch, x, moves_statistics)
    except Exception as error:
        return short_reason(error)
    finally:
        replica.reset()
    return None


def points_near_start(replica: Replica, count: int) -> Tensor:
    """Return random points to probe at. No two are alike and no layer is zero, as either could hide a fault."""
    x = replica.start.repeat(count, 1)
    for layer in replica.parameters.views(x).values():
        scale = layer.square().mean().sqrt().clamp(min=0.01)
        layer += 0.1 * scale * torch.randn_like(layer)
    return x


def _training_case(workload: Workload, batch_size: int) -> tuple[Batch, Tensor]:
    """Return real rows, and points near the start."""
    agents = min(workload.agents, PROBED_AGENTS)
    keys = random.make_keys(0, 0, agents, 0, random.PROBE)
    batch = workload.cached_batch(PROBED_STEP, random.integers(keys, workload.task.train.sizes, batch_size))
    return batch, points_near_start(workload.replica, agents)


def _linear_case(workload: Workload) -> tuple[Batch, Tensor]:
    """Return the signs of two real rows, and a point at which their scores are about 1.

    Raw features can saturate the loss, and then the comparison would measure only round-off. The case is small because
    the replica needs dense rows, and sparse ones may be very wide.
    """
    rows = np.array([[0, workload.task.train.sizes[0] - 1]])
    inputs, labels = workload.stacked_batch(slice(0, 1), rows)
    signs = inputs.nan_to_num().sign()
    x = torch.randn_like(workload.replica.start)[None] / math.sqrt(1 + signs.count_nonzero())
    return (signs, labels), x


def _require_same_results(
    workload: Workload, on_batch: OnBatch, batch: Batch, x: Tensor, moves_statistics: bool
) -> None:
    replica = workload.replica
    expected = []
    for i, point in enumerate(x):
        loss, gradient = replica.gradient_on(map_tensors(itemgetter(i), batch), point, replica.start_statistics)
        statistics = replica.statistics() if moves_statistics else replica.start_statistics
        expected.append(AgentResult(loss, gradient + workload.task.l2 * point, statistics))

    for found, wanted in zip(_run_backend(replica, on_batch, batch, x), expected, strict=True):
        if not _agree(found, wanted, replica.parameters):
            raise UnsupportedModelError("batching would change its result")


def _run_backend(replica: Replica, on_batch: OnBatch, batch: Batch, x: Tensor) -> list[AgentResult]:
    # Whatever reads the module's own weights, and not the agent's, now spoils the result.
    replica.install(torch.full_like(replica.start, torch.nan), replica.start_statistics)
    gradients = torch.empty_like(x)
    statistics = replica.start_statistics.repeat(len(x), 1)
    version = x._version
    losses = on_batch(batch, x, torch.ones_like(x[:, 0]), gradients, statistics).detach()
    if x._version != version:
        raise UnsupportedModelError("it changes its own weights")
    return [AgentResult(losses[i], gradients[i], statistics[i]) for i in range(len(x))]


def _agree(found: AgentResult, expected: AgentResult, parameters: Layout) -> bool:
    precision = parameters.precision
    if not equivalence.agree(found.loss, expected.loss, precision):
        return False
    if not equivalence.agree(found.statistics, expected.statistics, precision):
        return False
    return equivalence.gradients_agree(found.gradient, expected.gradient, parameters)
