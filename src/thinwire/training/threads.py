"""Chooses how many threads a run uses, which is never more than `torch.get_num_threads()`.

Threads wait for each other several times a step. That costs more than it gains if the work is small, and far more if
another job holds one of their cores. So a thread must earn its place:

- **PyTorch** rounds differently with another number of threads. So its number follows from the size of the work alone,
  and a run repeats whatever else the machine does.
- **The compiled loops** give the same bits with any number. So theirs also follows the cores that are free.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numba
import torch

from thinwire.cores import CoreWatch
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.sampled import SampledObjective

PASSES_IN_AN_UPDATE = 8
"""A method reads and writes its rows about so often in a step, which is as much work as a batch of so many rows."""
# The least work that earns a thread. A product is one multiplication with its addition.
PRODUCTS_PER_LOOP_THREAD = 2**17
PRODUCTS_PER_PYTORCH_THREAD = 2**21
ACTIVATION_BYTES_PER_THREAD = 2**20
STATE_VALUES_PER_THREAD = 2**19
# About the least that these take:
SECONDS_OF_A_COMPILED_STEP = 5e-5
SECONDS_OF_A_PYTORCH_STEP = 5e-4
SECONDS_OF_A_PRODUCT = 2e-10

_watch = CoreWatch()


class RunThreads:
    """Gives a run's steps, and its passes over all rows, the threads that each can use.

    Args:
        is_compiled: whether the steps' gradients come from a compiled loop, and not from PyTorch.
    """

    def __init__(self, objective: SampledObjective, batch_size: BatchSize, is_compiled: bool) -> None:
        agents = len(objective.local)
        state_values = agents * objective.size
        shard_size = max(1, int(objective.sizes.mean()))
        batch = shard_size if batch_size == "full" else batch_size
        self._step_products = state_values * (batch + PASSES_IN_AN_UPDATE)  # a convolution has many more
        fixed_seconds = SECONDS_OF_A_COMPILED_STEP if is_compiled else SECONDS_OF_A_PYTORCH_STEP
        self.least_seconds_of_a_step = max(fixed_seconds, self._step_products * SECONDS_OF_A_PRODUCT)
        """A rough estimate, for one thread of a quick machine."""
        self._pass_products = state_values * (shard_size + PASSES_IN_AN_UPDATE)

        def for_model(products: int, rows: int) -> float:
            activations = agents * objective.activation_bytes(rows)
            return max(products / PRODUCTS_PER_PYTORCH_THREAD, activations / ACTIVATION_BYTES_PER_THREAD)

        for_state = state_values / STATE_VALUES_PER_THREAD
        self._pytorch_in_steps = for_state if is_compiled else max(for_state, for_model(self._step_products, batch))
        self._pytorch_in_passes = for_model(self._pass_products, shard_size)

    def for_steps(self) -> AbstractContextManager[None]:
        return _using(self._pytorch_in_steps, self._step_products / PRODUCTS_PER_LOOP_THREAD)

    def for_passes(self) -> AbstractContextManager[None]:
        return _using(self._pytorch_in_passes, self._pass_products / PRODUCTS_PER_LOOP_THREAD)


@contextmanager
def pytorch_threads(most: int) -> Iterator[None]:
    """Give PyTorch no more than so many threads, for the length of a block."""
    before = torch.get_num_threads()
    if most >= before:
        yield
        return
    torch.set_num_threads(most)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _using(pytorch_can_use: float, loops_can_use: float) -> Iterator[None]:
    pytorch = max(1, int(min(pytorch_can_use, torch.get_num_threads())))
    loops_before = numba.get_num_threads()
    # If PyTorch has several, the loops get as many. OpenMP ends or starts threads whenever a team changes its size.
    loops = pytorch if pytorch > 1 else max(1, min(int(loops_can_use), _watch.free()))
    numba.set_num_threads(min(loops, loops_before))
    try:
        with pytorch_threads(pytorch):
            yield
    finally:
        numba.set_num_threads(loops_before)
