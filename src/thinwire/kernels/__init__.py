"""The loops that take most of a step's time, compiled for the CPU by Numba.

Most files have one shape. Public functions take tensors and ask `is_compiled`. If so, they hand NumPy views to a
private loop further down; if not, they run plain PyTorch that gives the same result on any device. **Read the PyTorch
branch first**: it says what the loop computes. The loops for models take arrays, and `objectives/` has their
counterparts.

| File | Job |
|---|---|
| `compiling` | the decorator `compiled`, and what its options mean |
| `random` | random numbers as a pure function of seed, agent, step and purpose |
| `normal` | normal numbers from random bits, for privacy's noise |
| `rows` | `Entries`, a block of dense or sparse rows; norms and finiteness |
| `measure` | a tensor's length, and a sketch by which a site measures its moves |
| `combine` | `x + factor * (y - minus)` in one pass |
| `mixing` | products with the mixing matrix of a fixed graph |
| `links` | the same work link by link, for networks that change |
| `select`, `scan` | top-k selection, and its innermost step in vector instructions |
| `quantise` | the rounding of the compressor "bits:B" |
| `coding` | integers and positions as bits |
| `linear` | losses and gradients of the linear models |
| `prefetch` | a hint that memory will soon be read |
| `chain` | gradients of small networks, built on `layers`, then `products`, then `lanes` |

Some habits recur in the loops:

- `np.uint64(index)` tells Numba that an index is not negative. It then leaves out the test for counting from the end,
  which would also keep the loop from using vector instructions.
- `real = array.dtype.type` casts a number to the array's type, as a Python float would lift float32 to float64.
- A condition is added as 0 or 1 where the CPU could not predict a branch on it.
- `prange` deals whole rows or blocks to the threads, so no sum depends on how many there are.

Numba notices a change only in the file that defines a loop. After editing a function that another file's loops call,
delete this folder's `__pycache__`.
"""

import numba
import torch


def is_compiled(tensor: torch.Tensor) -> bool:
    """Whether the compiled loops serve this tensor. Call it as `kernels.is_compiled`, so that tests can replace it."""
    return tensor.is_cpu


def is_flat_floats(tensor: torch.Tensor) -> bool:
    """Whether a compiled loop can take this tensor's own memory as one flat array of floats."""
    return tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous() and is_compiled(tensor)


def share_threads() -> None:
    """Give Numba as many threads as PyTorch has, so that one setting governs both."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(threads)  # starting Numba's OpenMP pool resets the count that the two share
