"""Training time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from numba.core.event import install_timer


class Stopwatch:
    """Leaves out the one-off compiling and loading of kernels, which would otherwise burden the first method."""

    def __init__(self, device: torch.device) -> None:
        self.seconds, self._device = 0.0, device

    @contextmanager
    def running(self) -> Iterator[None]:
        start, compiling = time.perf_counter(), [0.0]
        with install_timer("numba:compiler_lock", compiling.append):
            yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds += time.perf_counter() - start - sum(compiling)
