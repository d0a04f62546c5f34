"""Small integers and sorted positions as bits. `compressors/packing.py` describes the formats.

The loops work on arrays with a whole byte for each bit, and `_packed` and `_unpacked` convert these at the ends.
The first of eight bits becomes a byte's highest.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from thinwire import kernels
from thinwire.kernels.compiling import compiled

_SPREAD = np.uint64(0x8040201008040201)
"""One product with this moves the eight bits of a byte to the eight bytes of a little-endian word, or back."""
_LOWEST = np.uint64(0x0101010101010101)
"""The lowest bit of each byte of a word."""


def planes_of(codes: Tensor, width: int) -> Tensor:
    """Do what `write_planes` does for a row of integers, on its own device. So only the packed bits leave a GPU."""
    if kernels.is_compiled(codes):
        return torch.from_numpy(write_planes(codes.numpy(), width))
    planes = torch.arange(width, dtype=codes.dtype, device=codes.device)[:, None]
    bits = (codes >> planes).bitwise_and_(1).flatten().byte()
    return _plain_packed(F.pad(bits, (0, -len(bits) % 8)))


def field_of(positions: Tensor, low_bits: int, spacing: int, length: int) -> Tensor:
    """Do what `write_field` does, on the positions' own device."""
    if kernels.is_compiled(positions):
        return torch.from_numpy(write_field(positions.numpy(), low_bits, spacing, length))
    places = (positions >> low_bits) + spacing * torch.arange(len(positions), device=positions.device)
    bits = torch.zeros(8 * length, dtype=torch.uint8, device=positions.device)
    return _plain_packed(bits.index_fill_(0, places, 1))


def codes_in(planes: Tensor, width: int, count: int) -> Tensor:
    """Undo `planes_of`."""
    if kernels.is_compiled(planes):
        return torch.from_numpy(read_planes(planes.numpy(), width, np.zeros(count, np.uint8)))
    bits = (planes[:, None] >> _places_in_a_byte(planes.device)).bitwise_and_(1)
    by_plane = bits.flatten()[: width * count].view(width, count)
    return (by_plane << torch.arange(width, dtype=torch.uint8, device=planes.device)[:, None]).sum(0, dtype=torch.uint8)


def _plain_packed(bits: Tensor) -> Tensor:
    return (bits.view(-1, 8) << _places_in_a_byte(bits.device)).sum(1, dtype=torch.uint8)


def _places_in_a_byte(device: torch.device) -> Tensor:
    return 7 - torch.arange(8, dtype=torch.uint8, device=device)


@compiled()
def write_planes(integers: np.ndarray, width: int) -> np.ndarray:
    """Return the low `width` bits of each integer as bytes, in planes: bit 0 of all integers, then bit 1, and so on."""
    bits = np.zeros((width * len(integers) + 7) // 8 * 8, np.uint8)
    for plane in range(width):
        plane_bits = bits[plane * len(integers) :]
        for c in range(len(integers)):
            plane_bits[c] = (integers[c] >> plane) & 1
    return _packed(bits)


@compiled()
def read_planes(data: np.ndarray, width: int, integers: np.ndarray) -> np.ndarray:
    """Read what `write_planes` wrote into `integers`, which must be zero, and return them."""
    bits = _unpacked(data)
    for plane in range(width):
        plane_bits = bits[plane * len(integers) :]
        for c in range(len(integers)):
            integers[c] |= np.int64(plane_bits[c]) << plane
    return integers


@compiled()
def write_field(positions: np.ndarray, low_bits: int, spacing: int, length: int) -> np.ndarray:
    """Return `length` bytes in which the c-th position sets the bit `(position >> low_bits) + spacing * c`."""
    bits = np.zeros(8 * length, np.uint8)
    for c in range(len(positions)):
        bits[np.uint64((positions[c] >> low_bits) + spacing * c)] = 1
    return _packed(bits)


@compiled()
def read_positions(low: np.ndarray, field: np.ndarray, low_bits: int, spacing: int, k: int, d: int) -> np.ndarray:
    """Return k ascending positions below d, from the planes of their `low` bits and the `field` of their high bits."""
    bits = _unpacked(field)
    set_bits = np.empty(len(bits) + 1, np.int64)
    count = np.uint64(0)
    for place in range(len(bits)):
        # Every place is written, and only a set bit keeps it. The bits are too erratic to predict a branch on them.
        set_bits[count] = place
        count += np.uint64(bits[place])
    if count != k:
        raise ValueError("a message has the wrong number of positions")
    positions = read_planes(low, low_bits, np.zeros(k, np.int64))
    for c in range(k):
        positions[c] |= (set_bits[c] - spacing * c) << low_bits
    if positions[-1] >= d or (positions[1:] <= positions[:-1]).any():
        raise ValueError("a message's positions are out of order or out of range")
    return positions


@compiled()
def _packed(bits: np.ndarray) -> np.ndarray:
    """Do what `np.packbits` does, which Numba lacks."""
    words = bits.view(np.uint64)
    data = np.empty(len(bits) // 8, np.uint8)
    for c in range(len(data)):
        data[c] = (words[c] * _SPREAD) >> np.uint64(56)
    return data


@compiled()
def _unpacked(data: np.ndarray) -> np.ndarray:
    """Do what `np.unpackbits` does, which Numba lacks."""
    words = np.empty(len(data), np.uint64)
    for c in range(len(data)):
        words[c] = ((np.uint64(data[c]) * _SPREAD) >> np.uint64(7)) & _LOWEST
    return words.view(np.uint8)
