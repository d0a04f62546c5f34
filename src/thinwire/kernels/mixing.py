"""Products with `M = W - I`, in time proportional to the links."""

from functools import cached_property

import numpy as np
import torch
from numba import prange
from scipy.sparse import csr_array
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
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
        mixed = rows[: self._agents].clone(memory_format=torch.contiguous_format)
        self.add_mixed(mixed, rows, 1.0)
        return mixed

    def add_mixed(self, total: Tensor, rows: Tensor, factor: float) -> None:
        """`total += factor * M rows`, in the precision of `total`."""
        if kernels.is_compiled(total) and total.is_contiguous():
            array, (starts, sources, weights) = total.numpy(), self._links
            _add_mixed(starts, sources, (factor * weights).astype(array.dtype), rows.contiguous().numpy(), array)
            return
        for agents, neighbours, shares in self._slots:
            differences = rows[neighbours].to(total.dtype) - rows[agents]
            total.index_add_(0, agents, (factor * shares).to(total.dtype) * differences)

    def accumulate(self, total: Tensor, rows: Entries) -> None:
        """`total += M rows`, in float64."""
        values, positions = rows
        if positions is None:
            self.add_mixed(total, values, 1.0)
        elif kernels.is_compiled(total):
            _add_sparse(*self._links, values.contiguous().numpy(), positions.contiguous().numpy(), total.numpy())
        else:
            for agents, neighbours, shares in self._slots:
                for senders, weight in ((neighbours, shares), (agents, -shares)):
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


@compiled(parallel=True)
def _add_mixed(
    starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, rows: np.ndarray, total: np.ndarray
) -> None:
    real = total.dtype.type
    for i in prange(len(total)):
        own, result = rows[i], total[i]
        for link in range(starts[i], starts[i + 1], 2):  # two links a pass, which is all that a ring has
            paired = link + 1 < starts[i + 1]
            first, second = rows[sources[link]], rows[sources[link + paired]]
            a, b = weights[link], weights[link + 1] if paired else real(0)
            for j in range(len(own)):
                result[j] += a * (real(first[j]) - own[j]) + b * (real(second[j]) - own[j])


@compiled(parallel=True)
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


@compiled(inline="always")
def _scatter(row: np.ndarray, weight: float, values: np.ndarray, positions: np.ndarray) -> None:
    for c in range(len(values)):
        row[np.uint64(positions[c])] += weight * values[c]
