"""Room for a whole model outside the working memory, for the rare moments at which one travels.

Anything large lies in a temporary file that is mapped into memory, and has no name. The operating system keeps as much
of it in memory as is free. So a process can pass on a model of which it could hold only a shard.
"""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LARGE = 2**21
"""Fewer bytes than this stay in memory."""


def empty_bytes(size: int) -> Tensor:
    """Return room for so many bytes. It is ordinary memory if they are few, or if the disk has no room."""
    if size >= LARGE and hasattr(os, "posix_fallocate"):
        try:
            with tempfile.NamedTemporaryFile(prefix="thinwire-") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # a disk that filled up later would end the process
                return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
        except OSError:
            pass
    return torch.empty(size, dtype=torch.uint8)


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous tensor of that shape on the CPU."""
    dtype = dtype or tensor.dtype
    return empty_bytes(tensor.numel() * dtype.itemsize).view(dtype).view(tensor.shape)


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty_like(tensor, dtype).copy_(tensor.detach())


def joined(pieces: Sequence[bytes | memoryview]) -> Any:
    """Return the pieces one after another: as `bytes`, or if they are large as a `memoryview`."""
    size = sum(map(len, pieces))
    if size < LARGE:
        return b"".join(pieces)
    whole = empty_bytes(size).numpy().data
    start = 0
    for piece in pieces:
        whole[start : start + len(piece)] = piece
        start += len(piece)
    return whole
