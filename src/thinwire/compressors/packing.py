"""Floats, small integers and sorted positions as bytes. Every reader checks what it is given."""

from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels.coding import read_planes, read_positions, write_field, write_planes


def bytes_for(bits: int) -> int:
    return (bits + 7) // 8


def split(data: bytes, *lengths: int) -> list[bytes]:
    if len(data) != sum(lengths):
        raise ValueError(f"a message has {len(data)} bytes instead of {sum(lengths)}")
    return [data[end - length : end] for end, length in zip(accumulate(lengths), lengths, strict=True)]


def pack_floats(values: Tensor) -> bytes:
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy(force=True).tobytes()


def unpack_floats(data: bytes, dtype: torch.dtype, count: int) -> Tensor:
    (data,) = split(data, count * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def pack_integers(integers: np.ndarray, width: int) -> bytes:
    """The low `width` bits of each integer, one bit plane after another."""
    return write_planes(integers, width).tobytes()


def unpack_integers(data: bytes, width: int, count: int, dtype: str = "int64") -> np.ndarray:
    (data,) = split(data, bytes_for(width * count))
    return read_planes(np.frombuffer(data, np.uint8), width, np.zeros(count, dtype))


class PositionCode:
    """k ascending positions below d, in at most `min(d, k (2 + log2(d / k)))` bits.

    Elias-Fano coding stores each position's low bits as they are, and its high bits as a gap in a bit field. Where
    positions are dense a plain bitmap is shorter, and where all are kept none need be sent.
    """

    def __init__(self, k: int, d: int) -> None:
        self._k, self._d = k, d
        self._low_bits = (d // k).bit_length() - 1
        field_bits, self._spacing = k + ((d - 1) >> self._low_bits), 1
        if d <= k * self._low_bits + field_bits:
            self._low_bits, field_bits, self._spacing = 0, d if k < d else 0, 0
        self._lengths = (bytes_for(k * self._low_bits), bytes_for(field_bits))
        self.length = sum(self._lengths)

    def pack(self, positions: np.ndarray) -> bytes:
        if not self.length:
            return b""
        field = write_field(positions, self._low_bits, self._spacing, self._lengths[1])
        return pack_integers(positions, self._low_bits) + field.tobytes()

    def unpack(self, data: bytes) -> Tensor:
        """As a block of one row."""
        if not self.length:
            return torch.arange(self._d)[None]
        low, field = (np.frombuffer(part, np.uint8) for part in split(data, *self._lengths))
        return torch.from_numpy(read_positions(low, field, self._low_bits, self._spacing, self._k, self._d)[None])


position_code = lru_cache(1024)(PositionCode)
