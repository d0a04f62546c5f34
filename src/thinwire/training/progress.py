"""Shows how a run goes: a bar on a terminal, and plain lines elsewhere. Also collects the notes that it logs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from thinwire.log_lines import print_line
from thinwire.memory import format_bytes
from thinwire.training.run import Run

log = logging.getLogger("thinwire")

SECONDS_BETWEEN_LINES = 5
SECONDS_BETWEEN_REDRAWS = 0.1


class Display:
    """Shows nothing. Its subclasses do."""

    @contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        yield

    def update(self, run: Run) -> None:
        pass


class LineDisplay(Display):
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._shown_at = 0.0

    def update(self, run: Run) -> None:
        if run.is_over or time.monotonic() - self._shown_at > SECONDS_BETWEEN_LINES:
            self._shown_at = time.monotonic()
            measured = f"at step {run.rows[-1]['step']} " if run.rows and not run.is_evaluated else ""
            print_line(f"{self._prefix}{run.title}: step {run.step}/{run.steps}, {measured}{_status(run)}")


class BarDisplay(Display):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown_at = 0.0

    @contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        self._bar = Progress(
            TextColumn("{task.description:<16}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            auto_refresh=False,  # a thread that redraws would take turns with the steps that are being timed
        )
        with self._bar:
            self._task = self._bar.add_task(run.title, total=run.steps, completed=run.step, status="")
            self._shown_at = 0.0
            yield

    def update(self, run: Run) -> None:
        if run.is_over or time.monotonic() - self._shown_at > SECONDS_BETWEEN_REDRAWS:
            self._shown_at = time.monotonic()
            self._bar.update(self._task, completed=run.step, status=_status(run), refresh=True)


def make_display(shown: bool) -> Display:
    if not shown:
        return Display()
    console = Console(stderr=True)
    return BarDisplay(console) if console.is_terminal else LineDisplay()


class Notes(logging.Filter):
    """Collects the library's warnings for the summary, and lets each through only once, at one rank.

    A note about a process's own files is marked `is_own`. No other rank can give it, so it is shown where it arises.
    """

    def __init__(self, shown: bool, own_shown: bool = True) -> None:
        self._shown = shown
        self._own_shown = own_shown
        self._said = set[str]()
        self.recent: list[str] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        log.addFilter(self)
        try:
            yield
        finally:
            log.removeFilter(self)

    def take_recent(self) -> list[str]:
        notes = self.recent
        self.recent = []
        return notes

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if text not in self.recent:
            self.recent = [*self.recent, text]  # a new list, as the summary may hold the old one
        is_new = text not in self._said
        self._said.add(text)
        is_shown = self._own_shown if getattr(record, "is_own", False) else self._shown
        return record.levelno >= logging.ERROR or (is_new and is_shown)


def _status(run: Run) -> str:
    row = run.rows[-1] if run.rows else {}
    status = f"{format_bytes(row.get('bytes_per_agent', 0))} per agent"
    if (loss := row.get("loss", row.get("local_loss"))) is not None:
        status = f"loss {loss:.4g}, {status}"
    if run.team.links is not None:
        status += f", links: {', '.join(run.team.links) or 'none'}"
    return status
