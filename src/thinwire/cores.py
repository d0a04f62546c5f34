"""How many cores this machine has for us, and how many of them are free."""

import math
import os
import time
from typing import NamedTuple

import psutil

SECONDS_BETWEEN_LOOKS = 0.2
"""The system counts time in hundredths of a second, so a shorter stretch would say little."""
IDLE_ENOUGH = 0.75
"""A core counts as free if it is so for this share of the time."""


def core_count() -> int:
    """Return how many cores this process may use, within a container's quota too."""
    import joblib  # which is slow to import

    return joblib.cpu_count()


class _Clocks(NamedTuple):
    wall: float
    busy: float
    """The CPU time of all processes, on the cores that we may use."""
    ours: float


class CoreWatch:
    """Measures the load between two of its looks. Until the first is due, all cores count as free."""

    def __init__(self) -> None:
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        self._last = self._read()
        self._free = len(self._cores)

    def free(self) -> int:
        """Return how many cores no other process has used of late, but at least one."""
        last = self._last
        if time.monotonic() - last.wall >= SECONDS_BETWEEN_LOOKS:
            now = self._read()
            load_of_others = max(0, (now.busy - last.busy) - (now.ours - last.ours)) / (now.wall - last.wall)
            self._free = max(1, math.floor(len(self._cores) - load_of_others + (1 - IDLE_ENOUGH)))
            self._last = now
        return self._free

    def _read(self) -> _Clocks:
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        busy = sum(times.user + times.system + getattr(times, "nice", 0) for times in ours)
        return _Clocks(time.monotonic(), busy, time.process_time())
