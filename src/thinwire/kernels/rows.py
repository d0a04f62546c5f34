"""Blocks of rows, one per agent, whole or sparse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled


class Entries(NamedTuple):
    """`values[i]` is row i: all of it, or its entries at the distinct `positions[i]`."""

    values: Tensor
    positions: Tensor | None = None

    def dense(self, width: int) -> Tensor:
        if self.positions is None:
            return self.values
        return self.values.new_zeros(len(self.values), width).scatter_(1, self.positions, self.values)

    def dense_copy(self, width: int) -> Tensor:
        return self.values.clone() if self.positions is None else self.dense(width)

    def to(self, device: torch.device) -> "Entries":
        return Entries(self.values.to(device), None if self.positions is None else self.positions.to(device))

    def scaled(self, factor: float) -> "Entries":
        return self if factor == 1 else Entries(self.values * factor, self.positions)

    def add_to(self, target: Tensor) -> None:
        if self.positions is None:
            target.add_(self.values)
        elif kernels.is_compiled(target):
            _scatter_add(target.numpy(), self.values.numpy(), self.positions.numpy())
        else:
            target.scatter_add_(1, self.positions, self.values)

    def mean(self, width: int) -> Tensor:
        if self.positions is None:
            return self.values.mean(0)
        if kernels.is_compiled(self.values):
            return torch.from_numpy(_sparse_mean(self.values.numpy(), self.positions.numpy(), width))
        total = self.values.new_zeros(width).index_add_(0, self.positions.flatten(), self.values.flatten())
        return total / len(self.values)


def norms(rows: Tensor, power: int) -> Tensor:
    """Each row's 1- or 2-norm as a float64 column, which does not depend on how many rows the block has."""
    if kernels.is_compiled(rows):
        return torch.from_numpy(_norms(rows.contiguous().numpy(), power))
    return torch.linalg.vector_norm(rows, power, dim=1, keepdim=True, dtype=torch.float64)


def stacked(blocks: Sequence[Entries]) -> Entries:
    """One compressor's blocks, one below the other."""
    if len(blocks) == 1:
        return blocks[0]
    positions = [block.positions for block in blocks if block.positions is not None]
    return Entries(torch.cat([block.values for block in blocks]), torch.cat(positions) if positions else None)


def finite_rows(rows: Tensor) -> Tensor | None:
    """Which rows are finite, or None if it is quick to see that all are."""
    if kernels.is_compiled(rows) and _all_finite(rows.contiguous().numpy().reshape(-1)):
        return None
    return rows.isfinite().all(1)


@compiled(parallel=True)
def _scatter_add(target: np.ndarray, values: np.ndarray, positions: np.ndarray) -> None:
    for i in prange(len(target)):
        for c in range(values.shape[1]):
            target[i, np.uint64(positions[i, c])] += values[i, c]


@compiled()
def _sparse_mean(values: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
    total = np.zeros(width, values.dtype)
    for i in range(len(values)):
        for c in range(values.shape[1]):
            total[positions[i, c]] += values[i, c]
    total /= len(values)
    return total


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
        finite &= values[j] - values[j] == 0
    return finite
