"""Prints the lines that say how a command goes."""

import sys
from datetime import UTC, datetime


def print_line(text: str) -> None:
    """Print to the standard error. Unless that is a terminal, the line may be read later, and begins with the time."""
    print(text if sys.stderr.isatty() else f"{time_now()} {text}", file=sys.stderr)


def time_now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
