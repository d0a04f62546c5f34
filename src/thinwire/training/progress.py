"""Showing how a run goes: a bar on a terminal, and plain lines elsewhere."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from thinwire.memory import format_bytes
from thinwire.training.run import Run

SECONDS_BETWEEN_LINES = 5


class Display:
    """Shows nothing."""

    @contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        yield

    def update(self, run: Run) -> None:
        pass


class Lines(Display):
    def __init__(self, console: Console) -> None:
        self._console, self._last = console, 0.0

    def update(self, run: Run) -> None:
        if run.is_over or time.monotonic() - self._last > SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            measured = f"at step {run.rows[-1]['step']} " if run.rows and run.rows[-1]["step"] != run.step else ""
            line = f"{_title(run)}: step {run.step}/{run.steps}, {measured}{_status(run)}"
            self._console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Bar(Display):
    def __init__(self, console: Console) -> None:
        self._console = console

    @contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        title, status = (TextColumn(text, markup=False) for text in ("{task.description:<16}", "{task.fields[status]}"))
        columns = title, BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), status
        # A thread that redraws would take turns with the steps that are being timed.
        with Progress(*columns, console=self._console, auto_refresh=False) as self._bar:
            self._task, self._last = (
                self._bar.add_task(_title(run), total=run.steps, completed=run.step, status=""),
                0.0,
            )
            yield

    def update(self, run: Run) -> None:
        if run.is_over or time.monotonic() - self._last > 0.1:
            self._last = time.monotonic()
            self._bar.update(self._task, completed=run.step, status=_status(run), refresh=True)


def make_display(shown: bool) -> Display:
    console = Console(stderr=True)
    return Display() if not shown else Bar(console) if console.is_terminal else Lines(console)


class Notes(logging.Filter):
    """Collects the library's warnings for the summary, and lets each through only once, at one rank.

    A note about a process's own files is marked `is_own`. No other rank can give it, so it is shown where it arises.
    """

    def __init__(self, shown: bool, own_shown: bool = True) -> None:
        self._shown = shown
        self._own_shown = own_shown
        self._said = set[str]()
        self.recent: list[str] = []

    def filter(self, record: logging.LogRecord) -> bool:
        text, self.recent = record.getMessage(), list(dict.fromkeys([*self.recent, record.getMessage()]))
        is_new = text not in self._said
        self._said.add(text)
        is_own = getattr(record, "is_own", False)
        return record.levelno >= logging.ERROR or (is_new and (self._own_shown if is_own else self._shown))


def _title(run: Run) -> str:
    return run.label + (f", seed {run.stage.seed}" if len(run.settings.seeds) > 1 else "")


def _status(run: Run) -> str:
    row = run.rows[-1] if run.rows else {}
    loss = row.get("loss", row.get("local_loss", float("nan")))
    sent = f"{format_bytes(row.get('bytes_per_agent', 0))} per agent"
    return ", ".join(filter(None, [f"loss {loss:.4g}", sent, run.remark]))
