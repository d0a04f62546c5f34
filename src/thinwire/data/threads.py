"""Sharing out work that Arrow and NumPy do outside the interpreter's lock."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """As `map`, down to which error is raised."""
    import pyarrow as pa  # only tables load it

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items))
