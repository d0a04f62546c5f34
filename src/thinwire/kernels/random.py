"""Randomness as a pure function of (seed, agent, step, purpose).

`make_keys` hashes those four into a *key*, which names a sequence of draws: that of the generator SplitMix64, seeded
with the key. Any draw of it can be computed directly. Nothing has state, so any process can repeat any agent's draws,
and a checkpoint holds no generator. Stored runs resume exactly only while these functions give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import numpy as np
import torch
from numba import prange

from thinwire.kernels.compiling import compiled

# The purposes. Draws for different purposes are independent, even for one agent at one step.
BATCH: Final = 0  # the rows of a batch
DROPOUT: Final = 1  # whatever a model draws in its forward pass
COIN: Final = 2  # a toss that all agents share
OUTPUT: Final = 3  # the step whose point a run returns, if that is chosen at random
PROBE: Final = 4  # trials and estimates outside the steps
LINK: Final = 5  # which links are on
AWAKE: Final = 6  # which agents are awake
METHOD: Final = 7  # a method's own draws
MESSAGE: Final = 16  # the i-th message of a step has the purpose MESSAGE + i

GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)
"""SplitMix64's increment: 2^64 over the golden ratio."""


@compiled(inline="always")
def _hash(key: np.uint64, counter: int) -> np.uint64:
    """Return SplitMix64's output number `counter`, counted from 0, for the seed `key`."""
    z = key + (np.uint64(counter) + np.uint64(1)) * GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compiled(inline="always")
def _uniform(key: np.uint64, counter: int) -> np.float64:
    """Return that output as a number in [0, 1), made of its highest 53 bits."""
    return np.int64(_hash(key, counter) >> np.uint64(11)) * 2.0**-53


@compiled()
def make_keys(seed: int, first_agent: int, agents: int, step: int, purpose: int) -> np.ndarray:
    """Return one key for each of `agents` agents, counted from `first_agent`."""
    keys = np.empty(agents, np.uint64)
    for i in range(agents):
        run_key = _hash(np.uint64(0), seed)
        agent_key = _hash(run_key, first_agent + i)
        step_key = _hash(agent_key, step)
        keys[i] = _hash(step_key, purpose)
    return keys


@compiled()
def split_keys(keys: np.ndarray, part: int) -> np.ndarray:
    """Return a new key for each key, for one part of a larger draw. The parts are independent of each other."""
    parts = np.empty_like(keys)
    for i in range(len(keys)):
        parts[i] = _hash(~keys[i], part)  # inverted, or the new key would be one of the old key's own draws
    return parts


@compiled(parallel=True)
def uniform(keys: np.ndarray, count: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) for each key."""
    draws = np.empty((len(keys), count))
    for i in prange(len(keys)):
        for j in range(count):
            draws[i, j] = _uniform(keys[i], j)
    return draws


@compiled()
def integers(keys: np.ndarray, limits: np.ndarray, count: int) -> np.ndarray:
    """Return `count` integers below `limits[i]` for each key, with replacement."""
    draws = np.empty((len(keys), count), np.int64)
    for i in range(len(keys)):
        for j in range(count):
            draws[i, j] = int(_uniform(keys[i], j) * limits[i])
    return draws


@compiled()
def batches(seed: int, first_agent: int, sizes: np.ndarray, first_step: int, steps: int, count: int) -> np.ndarray:
    """Return the rows of each agent's batch at each of so many steps, as `[steps, agents, count]` places in shards."""
    rows = np.empty((steps, len(sizes), count), np.int64)
    for step in range(steps):
        keys = make_keys(seed, first_agent, len(sizes), first_step + step, BATCH)
        rows[step] = integers(keys, sizes, count)
    return rows


@compiled()
def subsets(keys: np.ndarray, limit: int, count: int) -> np.ndarray:
    """Return `count` distinct integers below `limit` for each key, by Floyd's algorithm."""
    draws = np.empty((len(keys), count), np.int64)
    taken = np.zeros(limit, np.bool_)
    for i in range(len(keys)):
        for j in range(count):
            highest = limit - count + j
            pick = int(_uniform(keys[i], j) * (highest + 1))
            draws[i, j] = highest if taken[pick] else pick
            taken[draws[i, j]] = True
        for j in range(count):  # quicker than clearing all of `taken` for the next key
            taken[draws[i, j]] = False
    return draws


def as_normal(draws: torch.Tensor) -> torch.Tensor:
    """Turn the numbers of `uniform` into standard normal ones."""
    return torch.special.ndtri(draws.clamp(min=2.0**-54))  # a draw of 0 would become minus infinity


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array as a tensor on the device. Draws are made on the CPU, so that every device sees the same."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # a copy from pinned memory does not stall the GPU
    return tensor.to(device, non_blocking=True)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """Return PyTorch's global generators, from which a model on this device draws its dropout."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    return generators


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
