"""Chooses how many threads a run uses, which is never more than `torch.get_num_threads()`.

Threads wait for each other several times a step. That costs more than it gains if the work is small, and far more if
another job holds one of their cores. So a thread must earn its place:

- **PyTorch** rounds differently with another number of threads. So its number follows from the size of the work alone,
  and a run repeats whatever else the machine does.
- **The compiled loops** give the same bits with any number. So theirs also follows the cores that are free.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numba
import torch

from thinwire.cores import CoreWatch
from thinwire.objectives.objective import BatchSize
from thinwire.objectives.sampled import SampledObjective

PASSES_IN_AN_UPDATE = 8
"""A method reads and writes its rows about so often in a step, which is as much work as a batch of so many rows."""
# The least work that earns a thread:
PRODUCTS_IN_A_LOOP = 2**17
PRODUCTS_IN_PYTORCH = 2**21
ACTIVATION_BYTES = 2**20
STATE_VALUES = 2**19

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
        self.step_products = state_values * (batch + PASSES_IN_AN_UPDATE)
        """About how many multiplications a step takes. A convolution has many more."""
        self._pass_products = state_values * (shard_size + PASSES_IN_AN_UPDATE)

        def for_model(products: int, rows: int) -> float:
            return max(products / PRODUCTS_IN_PYTORCH, agents * objective.activation_bytes(rows) / ACTIVATION_BYTES)

        for_state = state_values / STATE_VALUES
        self._pytorch_in_steps = for_state if is_compiled else max(for_state, for_model(self.step_products, batch))
        self._pytorch_in_passes = for_model(self._pass_products, shard_size)

    def for_steps(self) -> AbstractContextManager[None]:
        return _using(self._pytorch_in_steps, self.step_products / PRODUCTS_IN_A_LOOP)

    def for_passes(self) -> AbstractContextManager[None]:
        return _using(self._pytorch_in_passes, self._pass_products / PRODUCTS_IN_A_LOOP)


def at_most(threads: int) -> AbstractContextManager[None]:
    """Lower the number of threads for the length of a block."""
    return _using(threads, threads) if threads < torch.get_num_threads() else nullcontext()


@contextmanager
def _using(pytorch_can_use: float, loops_can_use: float) -> Iterator[None]:
    limit = torch.get_num_threads()
    if limit == 1:
        yield
        return
    loops_before = numba.get_num_threads()
    pytorch = max(1, int(min(pytorch_can_use, limit)))
    # OpenMP ends and starts threads whenever a team of several follows one of another size.
    loops = pytorch if pytorch > 1 else max(1, min(int(loops_can_use), _watch.free_for_us()))
    numba.set_num_threads(min(loops, loops_before))
    if pytorch != limit:
        torch.set_num_threads(pytorch)
    try:
        yield
    finally:
        numba.set_num_threads(loops_before)
        if pytorch != limit:
            torch.set_num_threads(limit)
