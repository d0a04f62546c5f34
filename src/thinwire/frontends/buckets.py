"""A model's tensors, end to end, in rows that are small enough to copy."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, takewhile

import torch
from torch import Tensor

from thinwire.kernels.quantise import BLOCK

BUCKET = 2**20
"""The most values in a row. Rows end where the blocks of `bits` do, so that gives the same as on the whole model."""


class Bucket:
    def __init__(self, sizes: Sequence[int], start: int, stop: int) -> None:
        self.place = slice(start, stop)
        self._width, self._pieces = stop - start, list[tuple[int, slice, slice]]()
        """Each piece's tensor, its place in that, and its place in the row."""
        for i, (begin, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
            if (low := max(begin, start)) < (high := min(end, stop)):
                self._pieces.append((i, slice(low - begin, high - begin), slice(low - start, high - start)))

    def read(self, tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new block of one row."""
        row = torch.empty(1, self._width, dtype=dtype, device=device)
        for i, there, here in self._pieces:
            row[0, here] = tensors[i].flatten()[there]
        return row

    def write(self, tensors: Sequence[Tensor], row: Tensor) -> None:
        for i, there, here in self._pieces:
            whole = tensors[i].contiguous()  # a copy only for a layout such as channels_last
            whole.view(-1)[there] = row[0, here]
            if whole is not tensors[i]:
                tensors[i].copy_(whole)


def make_buckets(sizes: Sequence[int]) -> list[Bucket]:
    """Each is a little narrower than the last. The C allocator cannot put an aligned block in a gap of just its size,
    so equal buckets' temporaries would each take fresh memory, and add up to several models.
    """
    total, widths = sum(sizes), cycle(range(BUCKET, BUCKET // 2, -BLOCK))
    starts = takewhile(lambda start: start < total, accumulate(widths, initial=0))
    return [Bucket(sizes, start, stop) for start, stop in pairwise([*starts, total])]
