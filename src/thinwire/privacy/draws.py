"""The randomness of a query, which must stay secret: its sample, its noise, and whatever the model draws.

All else in thinwire is drawn from the run's seed, which every neighbour knows. Here each query has a new key of 256
bits from the operating system. AES in counter mode stretches that, as the system's own generator is slow to ask for
megabytes at every step.
"""

import hashlib
import os
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from thinwire.kernels.normal import fill_normal

KEY_BYTES = 32
AES_BLOCK = 16
PAIRS_AT_ONCE = 2**16
"""Normal numbers are made in pieces that fit the CPU's cache."""
_ZEROS = memoryview(bytes(2**20))


def secret_key() -> bytes:
    return os.urandom(KEY_BYTES)


def repeatable_key(seed: int, agent: int, query: int) -> bytes:
    """Return a key that anyone who knows the seed can work out."""
    return hashlib.sha256(f"{seed} {agent} {query}".encode()).digest()


class Draws:
    """One agent's random numbers for one query."""

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(AES_BLOCK))).encryptor()

    def sample(self, rows: int, chance: float) -> np.ndarray:
        """Take each of this many rows by itself, with at most this chance, and return the places of those taken."""
        if chance >= 1:
            return np.arange(rows)
        bits = np.empty(rows, np.uint32)
        self.fill(bits)
        return np.flatnonzero(bits < int(chance * 2**32))

    def seed(self) -> int:
        """Return a seed for PyTorch's generators, from which dropout draws."""
        return int.from_bytes(self._stream.update(_ZEROS[:8]), "little")

    def fill(self, array: np.ndarray) -> None:
        """Overwrite a contiguous array with random bits."""
        target = array.view(np.uint8)
        for start in range(0, len(target), len(_ZEROS)):
            piece = target[start : start + len(_ZEROS)]
            self._stream.update_into(_ZEROS[: len(piece)], piece.data)


def normal(draws: Sequence[Draws], deviations: Tensor, count: int) -> Tensor:
    """Return `count` normal numbers from each of the `draws`, with its standard deviation, in a new matrix."""
    noise = deviations.new_empty(len(draws), count)
    width = min(count, 2 * PAIRS_AT_ONCE)
    agents_at_once = max(1, 2 * PAIRS_AT_ONCE // width)
    for first_agent in range(0, len(draws), agents_at_once):
        agents = slice(first_agent, first_agent + agents_at_once)
        for first in range(0, count, width):
            _fill_normal(noise[agents, first : first + width], draws[agents], deviations[agents])
    return noise


def _fill_normal(noise: Tensor, draws: Sequence[Draws], deviations: Tensor) -> None:
    pairs = (noise.shape[1] + 1) // 2
    radius_bits = np.empty((len(draws), pairs), np.int64)
    angle_bits = np.empty((len(draws), pairs), np.int32)
    for place, own in enumerate(draws):
        own.fill(radius_bits[place])
        own.fill(angle_bits[place])
    fill_normal(noise, radius_bits, angle_bits, deviations)
