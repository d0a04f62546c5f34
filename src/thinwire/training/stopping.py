"""What ends a run before its last step: a signal, a target, or the user's callback."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from thinwire.errors import InputError, StoppedError
from thinwire.metrics.columns import COSTS, require_column
from thinwire.metrics.evaluation import Metrics
from thinwire.report import Target
from thinwire.training.instance import Instance
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

Callback = Callable[[Metrics], Any]
WITHOUT_THE_MEAN = ("local_", "worst_", "average_gradient", *COSTS)
"""Columns that begin so are measured without the mean model."""


class Stopping:
    """Decides when to stop. Every process makes each call, but only rank 0 calls the callback."""

    def __init__(self, stop_at: str | None, callback: Callback | None, ranks: Collectives) -> None:
        self._target = Target.parse(stop_at) if stop_at else None
        self._callback = callback
        self._ranks = ranks
        self.is_wanted = False
        """Whether this process has been asked to save and stop."""
        self._by_sigterm = False

    def reached(self, row: Metrics) -> str | None:
        """Return a reason to end, if this row meets the target."""
        if self._target and self._target.met_by(row):
            return f"reached {self._target} at step {row['step']:,}"
        return None

    def ask_callback(self, row: Metrics) -> str | None:
        """Return a reason to end, if the callback returns True. Other values may well be just its logger's."""
        answer = self._callback(row) if self._callback and self._ranks.leads else None
        is_flag = isinstance(answer, bool) or getattr(answer, "dtype", None) in (np.dtype(bool), torch.bool)
        stops = self._ranks.gather(is_flag and bool(answer))[0]
        return f"the callback ended it at step {row['step']:,}" if stops else None

    def require_measured(self, columns: Sequence[str], instance: Instance) -> None:
        """Refuse a target whose column would stay empty."""
        if not self._target:
            return
        column = self._target.column
        require_column("stop_at", column, columns)
        if need := _lacking_for(column, instance):
            raise InputError(f"stop_at needs {column}, which is measured only with {need}")

    def warn_if_never_measured(self, rows: Sequence[Metrics]) -> None:
        if self._target and all(row.get(self._target.column) is None for row in rows):
            log.warning("stop_at had no effect, as this run has no %s", self._target.column)

    @contextmanager
    def on_signals(self, can_save: bool) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM ask for a checkpoint and a stop. A second Ctrl-C stops at once."""
        if not can_save or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def error(self, what_became_of_it: str) -> StoppedError:
        """Return the error with which a job ends that was asked to stop."""
        return stopped_error(what_became_of_it, self._by_sigterm)

    def _ask_to_stop(self, number: int, frame: object) -> None:
        self.is_wanted = True
        self._by_sigterm |= number == signal.SIGTERM
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def stopped_error(words: str, by_sigterm: bool) -> StoppedError:
    error = StoppedError(f"on SIGTERM, {words}" if by_sigterm else words)
    error.by_sigterm = by_sigterm
    return error


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into a `StoppedError`, so that a site takes its leave also while it has no run to save."""

    def stop(number: int, frame: object) -> None:
        raise stopped_error("stopped, with no run under way. Continue with --resume", by_sigterm=True)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _lacking_for(column: str, instance: Instance) -> str | None:
    """Name what a run lacks in order to fill this column, if anything."""
    settings = instance.settings
    if column.removeprefix("worst_").removeprefix("local_").startswith("test_") and not instance.task.test:
        return "test data"
    if column.startswith("worst_") and column.removeprefix("worst_") not in settings.worst_agent:
        return "worst_agent"
    if column == "average_gradient" and not settings.average_gradient:
        return "average_gradient = true"
    if not (settings.mean_model or column.startswith(WITHOUT_THE_MEAN)):
        return "mean_model = true"
    return None
