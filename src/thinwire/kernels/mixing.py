"""Products with `M = W - I`, where W is a graph's mixing matrix, in time proportional to the links.

Row i of `M rows` is the sum, over agent i's neighbours j, of `W[i, j] (rows[j] - rows[i])`. Dense rows are summed in
this form, so that rounded weights cannot move agents that agree.
"""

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
    """Multiplies by the rows of `M` that belong to this process's agents.

    It multiplies a block of messages: first those of the local agents, then those heard from other processes.
    `weights[i, j]` is the weight that agent i gives to row j of that block. The diagonal is left out, as it is minus
    the sum of the rest.
    """

    def __init__(self, weights: csr_array, device: torch.device) -> None:
        # Agent i has the links from `starts[i]` to `starts[i + 1]`. Each has a source row in the block, and a weight.
        self._starts = weights.indptr.astype(np.int64)
        self._sources = weights.indices.astype(np.int64)
        self._weights = weights.data
        self._agents = weights.shape[0]
        self._device = device

    def mix(self, rows: Tensor) -> Tensor:
        """Return `W rows`."""
        mixed = rows[: self._agents].clone(memory_format=torch.contiguous_format)
        self.add_mixed(mixed, rows, 1.0)
        return mixed

    def add_mixed(self, total: Tensor, rows: Tensor, factor: float) -> None:
        """Do `total += factor * M rows`, in the precision of `total`."""
        if kernels.is_compiled(total) and total.is_contiguous():
            _add_mixed(
                self._starts, self._sources, self._weights, float(factor), rows.contiguous().numpy(), total.numpy()
            )
            return
        for agents, neighbours, shares in self._slots:
            differences = rows[neighbours].to(total.dtype) - rows[agents]
            total.index_add_(0, agents, (factor * shares).to(total.dtype) * differences)

    def accumulate(self, total: Tensor, rows: Entries) -> None:
        """Do `total += M rows`, for dense or sparse rows and a `total` in float64."""
        values, positions = rows
        if positions is None:
            self.add_mixed(total, values, 1.0)
        elif kernels.is_compiled(total):
            value_array = values.contiguous().numpy()
            position_array = positions.contiguous().numpy()
            _add_sparse(self._starts, self._sources, self._weights, value_array, position_array, total.numpy())
        else:
            for agents, neighbours, shares in self._slots:
                total.index_put_((agents[:, None], positions[neighbours]), shares * values[neighbours], accumulate=True)
                total.index_put_((agents[:, None], positions[agents]), -shares * values[agents], accumulate=True)

    @cached_property
    def _slots(self) -> list[tuple[Tensor, ...]]:
        """The links in groups for the PyTorch path, each as its agents, their neighbours and a column of weights.

        Slot s holds the s-th link of each agent that has one, so that no two writes of one operation meet.
        """
        degrees = np.diff(self._starts)
        slots = []
        for slot in range(degrees.max()):
            agents = np.flatnonzero(degrees > slot)
            links = self._starts[agents] + slot
            arrays = (agents, self._sources[links], self._weights[links, None])
            slots.append(tuple(torch.tensor(array).to(self._device) for array in arrays))
        return slots


@compiled(parallel=True)
def _add_mixed(
    starts: np.ndarray, sources: np.ndarray, weights: np.ndarray, factor: float, rows: np.ndarray, total: np.ndarray
) -> None:
    """Do `total += factor * M rows` for dense rows. One pass over a row takes two links, which is all of a ring's."""
    real = total.dtype.type
    for i in prange(len(total)):
        own = rows[i]
        result = total[i]
        for link in range(starts[i], starts[i + 1], 2):
            has_second = link + 1 < starts[i + 1]  # if not, the first is read again, with the weight 0
            first = rows[sources[link]]
            second = rows[sources[link + has_second]]
            first_weight = real(factor * weights[link])
            second_weight = real(factor * weights[link + 1]) if has_second else real(0)
            for j in range(len(own)):
                result[j] += first_weight * (real(first[j]) - own[j]) + second_weight * (real(second[j]) - own[j])


@compiled(parallel=True)
def _add_sparse(
    starts: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    positions: np.ndarray,
    total: np.ndarray,
) -> None:
    """Do `total += M rows` for sparse rows. Their positions differ, so each is added by itself."""
    for i in prange(len(total)):
        own_weight = 0.0
        for link in range(starts[i], starts[i + 1]):
            _scatter(total[i], weights[link], values[sources[link]], positions[sources[link]])
            own_weight -= weights[link]
        _scatter(total[i], own_weight, values[i], positions[i])


@compiled(inline="always")
def _scatter(row: np.ndarray, weight: float, values: np.ndarray, positions: np.ndarray) -> None:
    """Do `row[positions] += weight * values`."""
    for c in range(len(values)):
        row[np.uint64(positions[c])] += weight * values[c]
