"""Floats, small integers and sorted positions as bytes.

A message is written as *pieces*, which are rows of bytes on the device of its values. Only those leave a GPU.

The bytes may come from another machine, so every reader checks them, and raises `ValueError` if they are malformed.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels.coding import field_of, planes_of, read_planes, read_positions


def bytes_for(bits: int) -> int:
    """Return how many whole bytes hold this many bits."""
    return (bits + 7) // 8


def split(data: bytes, *lengths: int) -> list[bytes]:
    """Cut a message into pieces of these lengths, which must add up to its own."""
    _require_length(data, sum(lengths))
    ends = accumulate(lengths)
    return [data[end - length : end] for end, length in zip(ends, lengths, strict=True)]


def joined(pieces: Iterable[Tensor]) -> bytes:
    """Return the pieces end to end."""
    return b"".join([piece.numpy(force=True).data for piece in pieces])


def float_piece(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def pack_floats(values: Tensor) -> bytes:
    return joined([float_piece(values)])


def unpack_floats(data: bytes, dtype: torch.dtype, count: int) -> Tensor:
    _require_length(data, count * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def unpack_integers(data: bytes, width: int, count: int) -> np.ndarray:
    """Read what `planes_of` wrote: first bit 0 of all the integers, then bit 1, and so on up to `width` bits."""
    _require_length(data, bytes_for(width * count))
    return read_planes(np.frombuffer(data, np.uint8), width, np.zeros(count, np.int64))


def _require_length(data: bytes, length: int) -> None:
    if len(data) != length:
        raise ValueError(f"a message has {len(data)} bytes instead of {length}")


class PositionCode:
    """Packs k ascending positions below d into `length` bytes, which is at most `min(d, k (2 + log2(d / k)))` bits.

    The low bits of each position come first, as they are. A bit field follows, in which the c-th position sets the bit
    `high + spacing * c`, where `high` is the rest of its bits. That one layout has three uses:

    | Positions are | Code | Low bits | Spacing |
    |---|---|---|---|
    | sparse | Elias-Fano | log2(d / k) | 1, so that positions with the same high bits set different bits |
    | dense | a plain bitmap | 0 | 0 |
    | all kept | nothing is sent | | |
    """

    def __init__(self, k: int, d: int) -> None:
        self._k = k
        self._d = d
        self._low_bits = (d // k).bit_length() - 1
        self._spacing = 1
        field_bits = k + ((d - 1) >> self._low_bits)
        elias_fano_bits = k * self._low_bits + field_bits
        if d <= elias_fano_bits:  # a bitmap is no longer
            self._low_bits = 0
            self._spacing = 0
            field_bits = d if k < d else 0
        self._low_length = bytes_for(k * self._low_bits)
        self._field_length = bytes_for(field_bits)
        self.length = self._low_length + self._field_length

    def pieces(self, positions: Tensor) -> list[Tensor]:
        if not self.length:
            return []
        field = field_of(positions, self._low_bits, self._spacing, self._field_length)
        return [planes_of(positions, self._low_bits), field] if self._low_bits else [field]

    def unpack(self, data: bytes) -> Tensor:
        """Return the positions, as a block of one row."""
        if not self.length:
            return torch.arange(self._d)[None]
        low_bytes, field_bytes = split(data, self._low_length, self._field_length)
        low = np.frombuffer(low_bytes, np.uint8)
        field = np.frombuffer(field_bytes, np.uint8)
        positions = read_positions(low, field, self._low_bits, self._spacing, self._k, self._d)
        return torch.from_numpy(positions[None])


position_code = lru_cache(1024)(PositionCode)
"""Returns the `PositionCode` for k and d from a cache, as every message needs one."""
