"""Measures the time that a run spends on training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from numba.core.event import install_timer


class Stopwatch:
    """Adds up the seconds of training, without those for compiling kernels, which would burden the first method."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        compiling: list[float] = []
        with install_timer("numba:compiler_lock", compiling.append):
            yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds += time.perf_counter() - start - sum(compiling)
