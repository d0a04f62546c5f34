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
    """A row of values, which is made of stretches of some tensors."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self.width = pieces[-1].in_row.stop if pieces else 0

    def share_of(self, spans: Sequence[range]) -> "Share":
        """Return what a rank has of this bucket, if it holds only these stretches of the tensors' values."""
        in_shards = []
        in_whole_row = []
        filled = 0
        for tensor, in_tensor, in_row in self._pieces:
            span = spans[tensor]
            low = max(in_tensor.start, span.start)
            high = min(in_tensor.stop, span.stop)
            if low < high:
                packed = slice(filled, filled + high - low)
                shift = in_row.start - in_tensor.start
                in_shards.append(Piece(tensor, slice(low - span.start, high - span.start), packed))
                in_whole_row.append(Piece(0, slice(low + shift, high + shift), packed))
                filled = packed.stop
        return Share(Bucket(in_shards), Bucket(in_whole_row))

    def read(self, tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return this bucket's values as a new block of one row."""
        row = torch.empty(1, self.width, dtype=dtype, device=device)
        self.read_into(row, tensors)
        return row

    def read_into(self, row: Tensor, tensors: Sequence[Tensor]) -> None:
        for piece in self._pieces:
            row[0, piece.in_row] = tensors[piece.tensor].flatten()[piece.in_tensor]

    def write(self, tensors: Sequence[Tensor], row: Tensor) -> None:
        for piece in self._pieces:
            tensor = tensors[piece.tensor]
            whole = tensor.contiguous()  # a copy only for a layout such as channels_last
            whole.view(-1)[piece.in_tensor] = row[0, piece.in_row]
            if whole is not tensor:
                tensor.copy_(whole)


class Share(NamedTuple):
    """The values that one rank holds of a bucket, packed into a shorter row. Both fields describe that row."""

    in_shards: Bucket
    """Where its values lie in the rank's own tensors."""
    in_whole_row: Bucket
    """Where they lie in the bucket's row, taken as the only tensor."""


def make_buckets(sizes: Sequence[int]) -> list[Bucket]:
    """Return the buckets for tensors of these sizes.

    Each is a little narrower than the last. The C allocator cannot put an aligned block in a gap of just its size, so
    equal buckets' temporaries would each take fresh memory, and add up to several models.
    """
    total = sum(sizes)
    widths = cycle(range(BUCKET, BUCKET // 2, -BLOCK))
    starts = takewhile(lambda start: start < total, accumulate(widths, initial=0))
    return [_cut(sizes, start, stop) for start, stop in pairwise([*starts, total])]


def _cut(sizes: Sequence[int], start: int, stop: int) -> Bucket:
    """Return the bucket of the values from `start` to `stop`."""
    pieces = []
    for tensor, (begin, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
        low = max(begin, start)
        high = min(end, stop)
        if low < high:
            pieces.append(Piece(tensor, slice(low - begin, high - begin), slice(low - start, high - start)))
    return Bucket(pieces)
