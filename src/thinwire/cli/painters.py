"""Starts the workers that will draw a report. They load Matplotlib while this process loads PyTorch."""

from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from thinwire.workers import Workers

MOST_PAINTERS = 4
IDLE_SECONDS = 30
"""Idle painters end after this long, to free their memory. Starting them again takes about a second."""


def start_painters(context: typer.Context, most_at_once: int | None) -> "Workers | None":
    """Return workers that last as long as the command, or None if it may use only one core."""
    from thinwire.cores import core_count
    from thinwire.workers import Workers

    count = min(MOST_PAINTERS, most_at_once or core_count())
    if count == 1:
        return None
    spare_cores = max(1, core_count() - 1)  # this process keeps one, as the user waits for its imports
    painters = Workers(count, "thinwire.report.drawing.grid", IDLE_SECONDS, loading_at_once=spare_cores)
    return context.with_resource(painters)
