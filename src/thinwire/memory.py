"""Refuses work that cannot fit, before anything is allocated."""

from pathlib import Path

import psutil

from thinwire.errors import InputError


def memory_limit() -> int:
    """Return the bytes that this machine, or this container, can hold."""
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no control group, or one without a limit
        return total


def processes_that_fit(each_needs: float) -> int:
    """Return how many further processes fit, each as large as this one is now, and then `each_needs` bytes more."""
    ours = psutil.Process().memory_info().rss
    free = min(psutil.virtual_memory().available, memory_limit() - ours)
    return int(free // (ours + each_needs))


def require_memory(size: float, what: str, remedy: str, limit: int | None = None, where: str = "here") -> None:
    """Refuse to need more bytes than the limit, which by default is this machine's."""
    limit = limit or memory_limit()
    if size > limit:
        needs = f"{what} needs about {format_bytes(size)} of memory"
        raise InputError(f"{needs}, of {format_bytes(limit)} {where}. {remedy}")


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.0f} PB"
