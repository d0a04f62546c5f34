"""Arrow's threads and memory. PyArrow is imported late, because only tables need it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over the items in threads, for work that Arrow or NumPy does without the GIL.

    The results keep their order. If several items fail, the error of the first is raised.
    """
    import pyarrow as pa

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items))


def release_memory() -> None:
    """Return Arrow's freed memory to the system. Arrow would keep it, where NumPy cannot use it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
