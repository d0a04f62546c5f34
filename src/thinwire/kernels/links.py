"""Rows that belong to the ends of links. `agents[c]` is the agent at the end `ends[c]`, and rises with c."""

import numpy as np
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
from thinwire.kernels.random import to_device
from thinwire.kernels.rows import Entries


def differences(x: Tensor, agents: np.ndarray, copies: Tensor, ends: np.ndarray) -> Tensor:
    """`x[agents] - copies[ends]`."""
    if not kernels.is_compiled(x):
        return x[to_device(agents, x.device)] - copies[to_device(ends, x.device)]
    result = copies.new_empty(len(ends), copies.shape[1])
    _differences(x.contiguous().numpy(), agents, copies.numpy(), ends, result.numpy())
    return result


def add_rows(copies: Tensor, ends: np.ndarray, rows: Entries) -> None:
    """`copies[ends] += rows`."""
    values, positions = rows
    if positions is None:
        copies.index_add_(0, to_device(ends, copies.device), values)
    elif kernels.is_compiled(copies):
        _add_rows(copies.numpy(), ends, values.contiguous().numpy(), positions.contiguous().numpy())
    else:
        copies.index_put_((to_device(ends, copies.device)[:, None], positions), values, accumulate=True)


def add_flows(
    x: Tensor,
    ledger: Tensor | None,
    copies: Tensor,
    agents: np.ndarray,
    ends: np.ndarray,
    far: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Add `factors * (copies[far] - copies[ends])` to `x[agents]`, and to `ledger[ends]`."""
    if kernels.is_compiled(x) and x.is_contiguous() and x.dtype == copies.dtype:
        starts, array = np.searchsorted(agents, np.arange(len(x) + 1)), copies.numpy()
        sums = array[:0] if ledger is None else ledger.numpy()
        _add_flows(x.numpy(), sums, array, starts, ends, far, factors.astype(array.dtype))
        return
    own, theirs, owners, shares = (to_device(a, x.device) for a in (ends, far, agents, factors[:, None]))
    flows = shares.to(copies.dtype) * (copies[theirs] - copies[own])
    x.index_add_(0, owners, flows.to(x.dtype))
    if ledger is not None:
        ledger.index_add_(0, own, flows)


@compiled(parallel=True)
def _differences(x: np.ndarray, agents: np.ndarray, copies: np.ndarray, ends: np.ndarray, result: np.ndarray) -> None:
    for c in prange(len(ends)):
        row, copy, difference = x[agents[c]], copies[ends[c]], result[c]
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
    starts: np.ndarray,
    ends: np.ndarray,
    far: np.ndarray,
    factors: np.ndarray,
) -> None:
    for i in prange(len(x)):
        row = x[i]
        for c in range(starts[i], starts[i + 1]):
            own, theirs, factor = copies[ends[c]], copies[far[c]], factors[c]
            for j in range(len(row)):
                row[j] += factor * (theirs[j] - own[j])
            if len(ledger):
                total = ledger[ends[c]]
                for j in range(len(row)):
                    total[j] += factor * (theirs[j] - own[j])
