"""Cuts a model's tensors, laid end to end, into rows that are small enough to copy."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.kernels.quantise import BLOCK

BUCKET = 2**20
"""The most values in a row. Rows end at the boundaries of `bits`' blocks, so that its result does not change."""


class Piece(NamedTuple):
    """The stretch of one tensor that lies in a bucket."""

    tensor: int
    in_tensor: slice
    in_row: slice


class Bucket:
    """The values from `start` to `stop`, of tensors that have these `sizes`."""

    def __init__(self, sizes: Sequence[int], start: int, stop: int) -> None:
        self.width = stop - start
        self._pieces = []
        self._is_partial = False
        for tensor, (begin, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
            low = max(begin, start)
            high = min(end, stop)
            if low < high:
                self._pieces.append(Piece(tensor, slice(low - begin, high - begin), slice(low - start, high - start)))

    def within(self, spans: Sequence[range]) -> "Bucket":
        """Return this bucket for tensors that hold only these stretches of their values. It reads the rest as zeros."""
        part = Bucket((), 0, self.width)
        part._is_partial = True
        for tensor, in_tensor, in_row in self._pieces:
            span = spans[tensor]
            low = max(in_tensor.start, span.start)
            high = min(in_tensor.stop, span.stop)
            shift = in_row.start - in_tensor.start
            if low < high:
                held = slice(low - span.start, high - span.start)
                part._pieces.append(Piece(tensor, held, slice(low + shift, high + shift)))
        return part

    def read(self, tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return this bucket's values as a new block of one row."""
        row = (torch.zeros if self._is_partial else torch.empty)(1, self.width, dtype=dtype, device=device)
        for piece in self._pieces:
            row[0, piece.in_row] = tensors[piece.tensor].flatten()[piece.in_tensor]
        return row

    def write(self, tensors: Sequence[Tensor], row: Tensor) -> None:
        for piece in self._pieces:
            tensor = tensors[piece.tensor]
            whole = tensor.contiguous()  # a copy only for a layout such as channels_last
            whole.view(-1)[piece.in_tensor] = row[0, piece.in_row]
            if whole is not tensor:
                tensor.copy_(whole)


def make_buckets(sizes: Sequence[int]) -> list[Bucket]:
    """Return the buckets for tensors of these sizes.

    Each is a little narrower than the last. The C allocator cannot put an aligned block in a gap of just its size, so
    equal buckets' temporaries would each take fresh memory, and add up to several models.
    """
    total = sum(sizes)
    widths = cycle(range(BUCKET, BUCKET // 2, -BLOCK))
    starts = takewhile(lambda start: start < total, accumulate(widths, initial=0))
    return [Bucket(sizes, start, stop) for start, stop in pairwise([*starts, total])]
