"""Gossip link by link, for networks in which not every link takes part in every step.

Each end of a link has a public copy of its agent's row, and `copies` holds these. A call lists the ends that take part:
`ends[c]` is a row of `copies`, and `agents[c]` is the row of `x` of the agent at that end. `agents` must be ascending.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import Entries


def differences(x: Tensor, agents: np.ndarray, copies: Tensor, ends: np.ndarray) -> Tensor:
    """Return `x[agents] - copies[ends]`: what each end has yet to tell the other."""
    if not kernels.is_compiled(x):
        return x[to_device(agents, x.device)] - copies[to_device(ends, x.device)]
    copies_array = copies.numpy()
    result = np.empty((len(ends), copies.shape[1]), copies_array.dtype)
    _differences(x.contiguous().numpy(), agents, copies_array, ends, result)
    return torch.from_numpy(result)


def add_rows(copies: Tensor, ends: np.ndarray, rows: Entries) -> None:
    """Do `copies[ends] += rows`, for dense or sparse rows."""
    values, positions = rows
    if positions is None:
        copies.index_add_(0, to_device(ends, copies.device), values)
    elif kernels.is_compiled(copies):
        _add_rows(copies.numpy(), ends, values.contiguous().numpy(), positions.contiguous().numpy())
    else:
        row_numbers = to_device(ends, copies.device)[:, None]
        copies.index_put_((row_numbers, positions), values, accumulate=True)


def add_flows(
    x: Tensor,
    ledger: Tensor | None,
    copies: Tensor,
    agents: np.ndarray,
    ends: np.ndarray,
    far: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Add `factors * (copies[far] - copies[ends])` to `x[agents]`, and to `ledger[ends]`.

    `far[c]` is the other end of the link of `ends[c]`. The ledger, if there is one, sums what has flowed over each end.
    """
    if kernels.is_compiled(x) and x.is_contiguous() and x.dtype == copies.dtype:
        copies_array = copies.numpy()
        ledger_array = copies_array[:0] if ledger is None else ledger.numpy()
        _add_flows(x.numpy(), ledger_array, copies_array, agents, ends, far, factors)
        return
    own = to_device(ends, x.device)
    theirs = to_device(far, x.device)
    shares = to_device(factors[:, None], x.device).to(copies.dtype)
    flows = shares * (copies[theirs] - copies[own])
    x.index_add_(0, to_device(agents, x.device), flows.to(x.dtype))
    if ledger is not None:
        ledger.index_add_(0, own, flows)


@compiled(parallel=True)
def _differences(x: np.ndarray, agents: np.ndarray, copies: np.ndarray, ends: np.ndarray, result: np.ndarray) -> None:
    for c in prange(len(ends)):
        row = x[agents[c]]
        copy = copies[ends[c]]
        difference = result[c]
        for j in range(len(row)):
            difference[j] = row[j] - copy[j]


@compiled(parallel=True)
def _add_rows(copies: np.ndarray, ends: np.ndarray, values: np.ndarray, positions: np.ndarray) -> None:
    for c in prange(len(ends)):
        for k in range(values.shape[1]):
            copies[ends[c], np.uint64(positions[c, k])] += values[c, k]


@compiled(parallel=True)
def _add_flows(
    x: np.ndarray,
    ledger: np.ndarray,
    copies: np.ndarray,
    agents: np.ndarray,
    ends: np.ndarray,
    far: np.ndarray,
    factors: np.ndarray,
) -> None:
    """A ledger without rows stands for none."""
    starts = _first_ends(agents, len(x))
    for i in prange(len(x)):
        row = x[i]
        for c in range(starts[i], starts[i + 1]):
            own = copies[ends[c]]
            theirs = copies[far[c]]
            factor = x.dtype.type(factors[c])
            for j in range(len(row)):
                row[j] += factor * (theirs[j] - own[j])
            if len(ledger):
                total = ledger[ends[c]]
                for j in range(len(row)):
                    total[j] += factor * (theirs[j] - own[j])


@compiled()
def _first_ends(agents: np.ndarray, count: int) -> np.ndarray:
    """Return `starts`, such that agent i has the ends from `starts[i]` to `starts[i + 1]`."""
    starts = np.zeros(count + 1, np.int64)
    for agent in agents:
        starts[agent + 1] += 1
    for i in range(count):
        starts[i + 1] += starts[i]
    return starts
