"""How every loop is compiled."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(allocates: bool = True, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return Numba's `njit` decorator, with a cache on the disk if there is anywhere to write one.

    | Option | Means |
    |---|---|
    | `allocates=False` | the loop makes no array, so it need not count references, which can take as long as its work |
    | `parallel=True` | threads share the turns of a `prange` loop |
    | `inline="always"` | the function becomes part of each caller, and is compiled with the caller's options |
    | `fastmath={"reassoc"}` | sums may be taken in any order, and so in vector instructions |
    | `error_model="numpy"` | dividing by zero gives infinity or NaN, so no division needs a test |
    """
    options["_nrt"] = allocates  # Numba's runtime, which allocates arrays and counts references to them

    def decorate(loop: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(loop)
        except RuntimeError:  # neither the install nor the home is writable
            return njit(**options)(loop)

    return decorate
