"""Randomness as a pure function of (seed, agent, step, purpose).

A key names a stream, and draw `j` of a stream is the SplitMix64 hash of `key + j * GOLDEN`. Nothing has state, so any
process can repeat any agent's draws.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import numpy as np
import torch
from numba import prange

from thinwire.kernels.compiling import compiled

BATCH: Final = 0
DROPOUT: Final = 1
COIN: Final = 2
OUTPUT: Final = 3
PROBE: Final = 4
LINK: Final = 5
AWAKE: Final = 6
METHOD: Final = 7
MESSAGE: Final = 16  # the i-th message of a step has the purpose MESSAGE + i

GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)


@compiled(inline="always")
def _hash(key: np.uint64, counter: int) -> np.uint64:
    z = key + (np.uint64(counter) + np.uint64(1)) * GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compiled(inline="always")
def _uniform(key: np.uint64, counter: int) -> np.float64:
    return np.int64(_hash(key, counter) >> np.uint64(11)) * 2.0**-53


@compiled()
def make_keys(seed: int, first_agent: int, agents: int, step: int, purpose: int) -> np.ndarray:
    """One key for each of `agents` agents, counted from `first_agent`."""
    keys = np.empty(agents, np.uint64)
    for i in range(agents):
        keys[i] = _hash(_hash(_hash(_hash(np.uint64(0), seed), first_agent + i), step), purpose)
    return keys


@compiled()
def split_keys(keys: np.ndarray, part: int) -> np.ndarray:
    """Keys of independent streams, for one part of a larger draw."""
    parts = np.empty_like(keys)
    for i in range(len(keys)):
        parts[i] = _hash(~keys[i], part)
    return parts


@compiled(parallel=True)
def uniform(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each key."""
    draws = np.empty((len(keys), count))
    for i in prange(len(keys)):
        for j in range(count):
            draws[i, j] = _uniform(keys[i], j)
    return draws


@compiled()
def integers(keys: np.ndarray, limits: np.ndarray, count: int) -> np.ndarray:
    """`count` integers below `limits[i]` for each key, with replacement."""
    draws = np.empty((len(keys), count), np.int64)
    for i in range(len(keys)):
        for j in range(count):
            draws[i, j] = int(_uniform(keys[i], j) * limits[i])
    return draws


@compiled()
def subsets(keys: np.ndarray, limit: int, count: int) -> np.ndarray:
    """`count` distinct integers below `limit` for each key, by Floyd's algorithm."""
    draws = np.empty((len(keys), count), np.int64)
    taken = np.zeros(limit, np.bool_)
    for i in range(len(keys)):
        for j in range(count):
            highest = limit - count + j
            pick = int(_uniform(keys[i], j) * (highest + 1))
            draws[i, j] = highest if taken[pick] else pick
            taken[draws[i, j]] = True
        for j in range(count):
            taken[draws[i, j]] = False
    return draws


def as_normal(draws: torch.Tensor) -> torch.Tensor:
    """Standard normal numbers from those of `uniform`."""
    return torch.special.ndtri(draws.clamp(min=2.0**-54))


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Draws are made on the CPU, so that every device sees the same ones; a pinned copy does not stall a GPU."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """The generators that dropout draws from."""
    return [
        torch.default_generator,
        *([torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []),
    ]


@contextmanager
def seeded(key: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch's global generators, and put them back afterwards."""
    generators = global_generators(device)
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(key)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
