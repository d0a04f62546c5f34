"""Products with `M = W - I`, in time proportional to the links."""

from functools import cached_property

import numpy as np
import torch
from numba import njit, prange
from scipy.sparse import csr_array
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.rows import Entries


class Mixer:
    """The rows of `M` for a block of agents.

    `weights[i, j]` is what agent i gives to row j of a message block, whose first rows are the agents' own. The
    diagonal is left out: it is minus the sum of the rest.
    """

    def __init__(self, weights: csr_array, device: torch.device) -> None:
        self._links = (weights.indptr.astype(np.int64), weights.indices.astype(np.int64), weights.data)
        self._agents, self._device = weights.shape[0], device

    def mix(self, rows: Tensor) -> Tensor:
        """`W rows`, summed as differences, so that rounded weights cannot move agents that agree."""
        if kernels.is_compiled(rows):
            array = rows.contiguous().numpy()
            starts, sources, weights = self._links
            return torch.from_numpy(_mix(starts, sources, weights.astype(array.dtype), array))
        mixed = rows[: self._agents].clone()
        for agents, neighbours, shares in self._slots:
            mixed.index_add_(0, agents, shares.to(rows.dtype) * (rows[neighbours] - rows[agents]))
        return mixed

    def accumulate(self, total: Tensor, rows: Entries) -> None:
        """`total += M rows`, in float64."""
        values, positions = rows
        if kernels.is_compiled(total):
            if positions is None:
                _add_dense(*self._links, values.contiguous().numpy(), total.numpy())
            else:
                _add_sparse(*self._links, values.contiguous().numpy(), positions.contiguous().numpy(), total.numpy())
            return
        for agents, neighbours, shares in self._slots:
            for senders, weight in ((neighbours, shares), (agents, -shares)):
                if positions is None:
                    total.index_add_(0, agents, weight * values[senders])
                else:
                    total.index_put_((agents[:, None], positions[senders]), weight * values[senders], accumulate=True)

    @cached_property
    def _slots(self) -> list[tuple[Tensor, ...]]:
        """Slot s holds each agent's s-th link, so that no two writes of one operation meet."""
        starts, sources, weights = self._links
        degrees = np.diff(starts)
        slots = []
        for slot in range(degrees.max()):
            agents = np.flatnonzero(degrees > slot)
            links = starts[agents] + slot
            slots.append(
                tuple(torch.tensor(a).to(self._device) for a in (agents, sources[links], weights[links, None]))
            )
        return slots


def add_scaled(x: Tensor, total: Tensor, factor: float) -> None:
    """`x += factor * total` for a float64 `total`, without a float64 copy of `x`."""
    if kernels.is_compiled(x) and x.is_contiguous():
        _add_scaled(x.numpy().reshape(-1), total.numpy().reshape(-1), factor)
    else:
        x.add_(total, alpha=factor)


@njit(cache=True, parallel=True)
def _mix(starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    mixed = np.empty((len(starts) - 1, rows.shape[1]), rows.dtype)
    for i in prange(len(mixed)):
        own, result = rows[i], mixed[i]
        for j in range(len(own)):
            result[j] = own[j]
        for link in range(starts[i], starts[i + 1]):
            weight, other = weights[link], rows[sources[link]]
            for j in range(len(own)):
                result[j] += weight * (other[j] - own[j])
    return mixed


@njit(cache=True, parallel=True)
def _add_dense(
    starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, rows: np.ndarray, total: np.ndarray
) -> None:
    for i in prange(len(total)):
        own, result = rows[i], total[i]
        for link in range(starts[i], starts[i + 1]):
            weight, other = weights[link], rows[sources[link]]
            for j in range(len(own)):
                result[j] += weight * (np.float64(other[j]) - own[j])


@njit(cache=True, parallel=True)
def _add_sparse(
    starts: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    positions: np.ndarray,
    total: np.ndarray,
) -> None:
    for i in prange(len(total)):
        own_weight = 0.0
        for link in range(starts[i], starts[i + 1]):
            _scatter(total[i], weights[link], values[sources[link]], positions[sources[link]])
            own_weight -= weights[link]
        _scatter(total[i], own_weight, values[i], positions[i])


@njit(cache=True, inline="always")
def _scatter(row: np.ndarray, weight: float, values: np.ndarray, positions: np.ndarray) -> None:
    for c in range(len(values)):
        row[np.uint64(positions[c])] += weight * values[c]


@njit(cache=True, parallel=True)
def _add_scaled(x: np.ndarray, total: np.ndarray, factor: float) -> None:
    for j in prange(len(x)):
        x[j] += factor * total[j]
