"""Compiled CPU loops, each beside the plain PyTorch code that gives the same result on other devices."""

import numba
import torch


def is_compiled(tensor: torch.Tensor) -> bool:
    """Whether the compiled loops serve this tensor."""
    return tensor.is_cpu


def share_threads() -> None:
    """Give Numba as many threads as PyTorch has, so that one setting governs both."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(threads)  # starting Numba's OpenMP pool resets the count that the two share
