"""How many of this machine's cores are free."""

import math
import os
import time
from typing import NamedTuple

import psutil

SECONDS_BETWEEN_LOOKS = 0.2
"""The system counts time in hundredths of a second, so a shorter stretch would say little."""
IDLE_ENOUGH = 0.75
"""A core counts as free if it is so for this share of the time."""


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
        self._busy_cores = 0.0
        self._our_cores = 0.0

    def idle(self) -> int:
        """Return how many cores no process uses."""
        self._look()
        return self._cores_beside(self._busy_cores)

    def free_for_us(self) -> int:
        """Return how many cores no other process uses, but at least one."""
        self._look()
        return max(1, self._cores_beside(self._busy_cores - self._our_cores))

    def _cores_beside(self, load: float) -> int:
        return max(0, math.floor(len(self._cores) - max(0, load) + 1 - IDLE_ENOUGH))

    def _look(self) -> None:
        last = self._last
        if time.monotonic() - last.wall < SECONDS_BETWEEN_LOOKS:
            return
        now = self._read()
        self._busy_cores = (now.busy - last.busy) / (now.wall - last.wall)
        self._our_cores = (now.ours - last.ours) / (now.wall - last.wall)
        self._last = now

    def _read(self) -> _Clocks:
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        busy = sum(times.user + times.system + getattr(times, "nice", 0) for times in ours)
        return _Clocks(time.monotonic(), busy, time.process_time())
