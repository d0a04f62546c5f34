"""Blocks of rows, one row for each agent, which are dense or sparse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled
from thinwire.kernels.random import to_device


class Entries(NamedTuple):
    """A block of rows, in the form in which compressors return them.

    Without `positions`, `values[i]` is all of row i. With them, it holds the row's entries at the distinct
    `positions[i]`, and the rest are zero. A sparse block does not know the length of its rows, so it is told `width`.
    """

    values: Tensor
    positions: Tensor | None = None

    def dense(self, width: int) -> Tensor:
        """Return the whole rows. If they are dense already, that is `values` itself."""
        if self.positions is None:
            return self.values
        return self.values.new_zeros(len(self.values), width).scatter_(1, self.positions, self.values)

    def dense_copy(self, width: int) -> Tensor:
        """Return the whole rows in a new tensor, which the caller may change."""
        return self.values.clone() if self.positions is None else self.dense(width)

    def to(self, device: torch.device) -> "Entries":
        if self.values.device == device:
            return self
        positions = None if self.positions is None else self.positions.to(device)
        return Entries(self.values.to(device), positions)

    def scaled(self, factor: float) -> "Entries":
        return self if factor == 1 else Entries(self.values * factor, self.positions)

    def add_to(self, target: Tensor) -> None:
        """Add each row to the same row of `target`."""
        if self.positions is None:
            target.add_(self.values)
        elif kernels.is_compiled(target):
            _scatter_add(target.numpy(), self.values.numpy(), self.positions.numpy())
        else:
            target.scatter_add_(1, self.positions, self.values)

    def take(self, rows: Tensor) -> "Entries":
        """Return the rows with these numbers."""
        return Entries(self.values[rows], None if self.positions is None else self.positions[rows])

    def sum(self, width: int) -> Tensor:
        """Return the sum of the rows, as one dense row."""
        if self.positions is None:
            return self.values.sum(0)
        if kernels.is_compiled(self.values):
            return torch.from_numpy(_sparse_sum(self.values.numpy(), self.positions.numpy(), width, 1))
        return self.values.new_zeros(width).index_add_(0, self.positions.flatten(), self.values.flatten())

    def mean(self, width: int) -> Tensor:
        """Return the mean of the rows, as one dense row."""
        if self.positions is None:
            return self.values.mean(0)
        count = self.values.shape[0]
        if kernels.is_compiled(self.values):
            return torch.from_numpy(_sparse_sum(self.values.numpy(), self.positions.numpy(), width, count))
        return self.sum(width).div_(count)


def picked(rows: Tensor, minus: Tensor | None, positions: np.ndarray, factor: float) -> tuple[Tensor, Entries]:
    """Return the values of `rows - minus` at each row's positions, and `factor` times those as a sparse block."""
    if not kernels.is_compiled(rows):
        on_device = to_device(positions, rows.device)
        values = rows.gather(1, on_device)
        if minus is not None:
            values = values - minus.gather(1, on_device)
        return values, Entries(values * factor, on_device)
    array = rows.numpy()
    plain = np.empty(positions.shape, array.dtype)
    scaled = np.empty(positions.shape, array.dtype)
    _pick(array, None if minus is None else minus.numpy(), positions, factor, plain, scaled)
    return torch.from_numpy(plain), Entries(torch.from_numpy(scaled), torch.from_numpy(positions))


def norms(rows: Tensor, power: int) -> Tensor:
    """Return each row's 1-norm or 2-norm, as a float64 column.

    Its rounding does not depend on how many rows the block has, and so not on how agents are dealt to processes.
    """
    if kernels.is_compiled(rows):
        return torch.from_numpy(_norms(rows.contiguous().numpy(), power))
    return torch.linalg.vector_norm(rows, power, dim=1, keepdim=True, dtype=torch.float64)


def stacked(blocks: Sequence[Entries]) -> Entries:
    """Put blocks one below the other. They must come from one compressor, so that all are sparse or none is."""
    if len(blocks) == 1:
        return blocks[0]
    values = torch.cat([block.values for block in blocks])
    positions = [block.positions for block in blocks if block.positions is not None]
    return Entries(values, torch.cat(positions) if positions else None)


def finite_rows(rows: Tensor) -> Tensor | None:
    """Return a mask of the rows that are finite, or None if it is quick to see that all are."""
    if kernels.is_compiled(rows) and _all_finite(rows.numpy().ravel()):
        return None
    return rows.isfinite().all(1)


@compiled(parallel=True)
def _scatter_add(target: np.ndarray, values: np.ndarray, positions: np.ndarray) -> None:
    for i in prange(len(target)):
        for c in range(values.shape[1]):
            target[i, np.uint64(positions[i, c])] += values[i, c]


@compiled()
def _sparse_sum(values: np.ndarray, positions: np.ndarray, width: int, divisor: int) -> np.ndarray:
    total = np.zeros(width, values.dtype)
    for i in range(len(values)):
        for c in range(values.shape[1]):
            total[positions[i, c]] += values[i, c]
    if divisor != 1:
        total /= values.dtype.type(divisor)
    return total


@compiled(allocates=False)
def _pick(
    rows: np.ndarray, minus: np.ndarray | None, at: np.ndarray, factor: float, plain: np.ndarray, scaled: np.ndarray
) -> None:
    for i in range(len(rows)):
        for c in range(at.shape[1]):
            j = at[i, c]
            plain[i, c] = rows[i, j] if minus is None else rows[i, j] - minus[i, j]
            scaled[i, c] = plain[i, c] * rows.dtype.type(factor)


@compiled(parallel=True)
def _norms(rows: np.ndarray, power: int) -> np.ndarray:
    result = np.empty((len(rows), 1))
    for i in prange(len(rows)):
        total = 0.0
        for j in range(rows.shape[1]):
            magnitude = abs(np.float64(rows[i, j]))
            total += magnitude if power == 1 else magnitude * magnitude
        result[i, 0] = total if power == 1 else np.sqrt(total)
    return result


@compiled()
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for j in range(len(values)):
        finite &= values[j] - values[j] == 0  # the difference is NaN for both NaN and infinity
    return finite
