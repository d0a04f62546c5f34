"""Arrow's threads and memory. It is imported late, because only tables need it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """As `map`, down to which error is raised, for work that Arrow or NumPy does without the GIL."""
    import pyarrow as pa

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items))


def release_memory() -> None:
    """Arrow keeps what it has freed, where NumPy cannot use it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
