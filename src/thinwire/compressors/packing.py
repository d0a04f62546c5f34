"""Floats, small integers and sorted positions as bytes. Every reader checks what it is given."""

from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


def bytes_for(bits: int) -> int:
    return (bits + 7) // 8


def split(data: bytes, *lengths: int) -> list[bytes]:
    if len(data) != sum(lengths):
        raise ValueError(f"a message has {len(data)} bytes instead of {sum(lengths)}")
    return [data[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]


def pack_floats(values: Tensor) -> bytes:
    return values.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def unpack_floats(data: bytes, dtype: torch.dtype, count: int) -> Tensor:
    (data,) = split(data, count * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def pack_integers(integers: np.ndarray, width: int) -> bytes:
    """The low `width` bits of each integer, one bit plane after another."""
    planes = np.empty((width, len(integers)), np.uint8)
    for bit in range(width):
        planes[bit] = (integers >> bit) & 1
    return np.packbits(planes).tobytes()


def unpack_integers(data: bytes, width: int, count: int) -> np.ndarray:
    planes = np.unpackbits(np.frombuffer(data, np.uint8), count=width * count).reshape(width, count)
    integers = np.zeros(count, np.int64)
    for bit in range(width):
        integers |= planes[bit].astype(np.int64) << bit
    return integers


class PositionCode:
    """k ascending positions below d, in at most `min(d, k (2 + log2(d / k)))` bits.

    Elias-Fano coding stores each position's low bits as they are, and its high bits as a gap in a bit field. Where
    positions are dense a plain bitmap is shorter, and where all are kept none need be sent.
    """

    def __init__(self, k: int, d: int) -> None:
        self._k, self._d = k, d
        self._low_bits = (d // k).bit_length() - 1
        self._field_bits = k + ((d - 1) >> self._low_bits)
        self._bitmap = d <= k * self._low_bits + self._field_bits
        if self._bitmap:
            self._low_bits, self._field_bits = 0, d if k < d else 0
        self._lengths = (bytes_for(k * self._low_bits), bytes_for(self._field_bits))
        self.length = sum(self._lengths)

    def pack(self, positions: np.ndarray) -> bytes:
        if not self.length:
            return b""
        field = np.zeros(self._field_bits, np.bool_)
        field[positions if self._bitmap else (positions >> self._low_bits) + np.arange(self._k)] = True
        return pack_integers(positions, self._low_bits) + np.packbits(field).tobytes()

    def unpack(self, data: bytes) -> Tensor:
        if not self.length:
            return torch.arange(self._d)
        low, field = split(data, *self._lengths)
        positions = np.flatnonzero(np.unpackbits(np.frombuffer(field, np.uint8)).view(np.bool_))
        if len(positions) != self._k:
            raise ValueError(f"a message has {len(positions)} positions instead of {self._k}")
        if not self._bitmap:
            high = positions - np.arange(self._k)
            positions = high << self._low_bits | unpack_integers(low, self._low_bits, self._k)
        if positions[-1] >= self._d or (np.diff(positions) <= 0).any():
            raise ValueError("a message's positions are out of order or out of range")
        return torch.from_numpy(positions)


position_code = lru_cache(1024)(PositionCode)
