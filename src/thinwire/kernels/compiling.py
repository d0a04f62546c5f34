"""How every loop is compiled."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(allocates: bool = True, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `njit`, with a cache on the disk if there is anywhere to write one.

    A loop that `allocates` no array need not count references, which can take as long as its work.
    """
    options["_nrt"] = allocates

    def decorate(loop: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(loop)
        except RuntimeError:  # neither the install nor the home is writable
            return njit(**options)(loop)

    return decorate
