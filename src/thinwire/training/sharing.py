"""Decides how many independent runs go side by side, and with how many threads each."""

from contextlib import AbstractContextManager

import torch

from thinwire.cores import CoreWatch, core_count
from thinwire.memory import memory_limit, processes_that_fit
from thinwire.methods.base import Method
from thinwire.training.instance import Instance
from thinwire.training.threads import pytorch_threads

WORTH_WORKERS = 10.0
"""The least seconds of work for which workers are started unasked. Each takes a few to load PyTorch and the data."""
BYTES_OF_A_PROCESS = 2**30


class Sharing:
    """Shares the machine among some runs.

    Args:
        most_at_once: the user's `--jobs`. Without it, the cores and the memory that are free decide.
    """

    def __init__(self, runs: int = 1, most_at_once: int | None = 1) -> None:
        self._is_automatic = most_at_once is None
        self._most = min(runs, most_at_once or core_count())
        self._watch = CoreWatch()

    def threads(self, instance: Instance, method: Method) -> AbstractContextManager[None]:
        """Keep PyTorch to one run's share of its threads.

        The share is the same whether or not others run just now, so that the result does not depend on that.
        """
        return pytorch_threads(max(1, torch.get_num_threads() // self._room_for(instance, method)))

    def at_once(self, instance: Instance, method: Method, runs: int, seconds_of_each: float) -> int:
        """Return how many workers are to take so many runs like this one, or 1 if this process is to, in turn."""
        most = min(runs, self._room_for(instance, method))
        if most == 1 or not self._is_automatic:
            return most
        if runs * seconds_of_each < WORTH_WORKERS:
            return 1
        return max(1, min(most, self._watch.free(), processes_that_fit(instance.memory_needed(method))))

    def _room_for(self, instance: Instance, method: Method) -> int:
        """Return how many such runs could go at once if the machine were idle."""
        if self._most == 1 or not self._is_automatic:
            return self._most
        if instance.objective.device.type != "cpu":  # one run can keep a card busy, and may fill it
            return 1
        fitting = memory_limit() // (BYTES_OF_A_PROCESS + instance.memory_needed(method))
        return max(1, min(self._most, int(fitting)))
