"""Small integers and sorted positions as bits, the first of which is a byte's highest."""

import numpy as np

from thinwire.kernels.compiling import compiled

# One product moves the eight bits of a byte to the eight bytes of a little-endian word, or back.
_SPREAD, _LOWEST = np.uint64(0x8040201008040201), np.uint64(0x0101010101010101)


@compiled()
def write_planes(integers: np.ndarray, width: int) -> np.ndarray:
    """The low `width` bits of each integer, one bit plane after another."""
    bits = np.zeros((width * len(integers) + 7) // 8 * 8, np.uint8)
    for plane in range(width):
        row = bits[plane * len(integers) :]
        for c in range(len(integers)):
            row[c] = (integers[c] >> plane) & 1
    return _packed(bits)


@compiled()
def read_planes(data: np.ndarray, width: int, integers: np.ndarray) -> np.ndarray:
    """Fills and returns `integers`, which must be zero."""
    bits = _unpacked(data)
    for plane in range(width):
        row = bits[plane * len(integers) :]
        for c in range(len(integers)):
            integers[c] |= np.int64(row[c]) << plane
    return integers


@compiled()
def write_field(positions: np.ndarray, low_bits: int, spacing: int, length: int) -> np.ndarray:
    """`length` bytes in which position c sets the bit `(position >> low_bits) + spacing * c`."""
    bits = np.zeros(8 * length, np.uint8)
    for c in range(len(positions)):
        bits[np.uint64((positions[c] >> low_bits) + spacing * c)] = 1
    return _packed(bits)


@compiled()
def read_positions(low: np.ndarray, field: np.ndarray, low_bits: int, spacing: int, k: int, d: int) -> np.ndarray:
    bits = _unpacked(field)
    places, count = np.empty(len(bits) + 1, np.int64), np.uint64(0)
    for place in range(len(bits)):
        places[count] = place
        count += np.uint64(bits[place])  # no branch, as the bits are too erratic to predict
    if count != k:
        raise ValueError("a message has the wrong number of positions")
    positions = read_planes(low, low_bits, np.zeros(k, np.int64))
    for c in range(k):
        positions[c] |= (places[c] - spacing * c) << low_bits
    if positions[-1] >= d or (positions[1:] <= positions[:-1]).any():
        raise ValueError("a message's positions are out of order or out of range")
    return positions


@compiled()
def _packed(bits: np.ndarray) -> np.ndarray:
    words, data = bits.view(np.uint64), np.empty(len(bits) // 8, np.uint8)
    for c in range(len(data)):
        data[c] = (words[c] * _SPREAD) >> np.uint64(56)
    return data


@compiled()
def _unpacked(data: np.ndarray) -> np.ndarray:
    words = np.empty(len(data), np.uint64)
    for c in range(len(data)):
        words[c] = (np.uint64(data[c]) * _SPREAD) >> np.uint64(7) & _LOWEST
    return words.view(np.uint8)
