"""What ends a run before its last step: a signal, a target, or the user's callback."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from thinwire.errors import InputError, RunError
from thinwire.report import Target
from thinwire.training.evaluation import Metrics
from thinwire.training.outputs import require_column
from thinwire.training.stage import Stage
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

Callback = Callable[[Metrics], Any]
WITHOUT_THE_MEAN = ("local_", "worst_", "step", "bytes", "rounds", "samples", "seconds", "average_gradient")


class StoppedError(RunError):
    """The job was asked to stop, and it has saved."""


class Stopping:
    """Every process makes each call. The callback is rank 0's."""

    def __init__(self, stop_at: str | None, callback: Callback | None, team: Collectives) -> None:
        self.target, self._callback, self._team = Target.parse(stop_at) if stop_at else None, callback, team
        self.is_wanted = False
        """Whether this process has been asked to save and stop."""

    def reached(self, row: Metrics) -> str | None:
        return f"reached {self.target} at step {row['step']:,}" if self.target and self.target.met_by(row) else None

    def ask_callback(self, row: Metrics) -> str | None:
        """Only True stops, as a callback may well return whatever its logger does."""
        answer = self._callback(row) if self._callback and self._team.leads else None
        is_flag = isinstance(answer, bool) or getattr(answer, "dtype", None) in (np.dtype(bool), torch.bool)
        stops = self._team.gather(is_flag and bool(answer))[0]
        return f"the callback ended it at step {row['step']:,}" if stops else None

    def require_measured(self, columns: Sequence[str], stage: Stage) -> None:
        if not self.target:
            return
        column, settings = self.target.column, stage.settings
        require_column("stop_at", column, columns)
        lacks = {
            "test data": column.removeprefix("worst_").removeprefix("local_").startswith("test_")
            and not stage.task.test,
            "worst_agent": column.startswith("worst_") and column.removeprefix("worst_") not in settings.worst_agent,
            "average_gradient = true": column == "average_gradient" and not settings.average_gradient,
            "mean_model = true": not (settings.mean_model or column.startswith(WITHOUT_THE_MEAN)),
        }
        for need in filter(lacks.get, lacks):
            raise InputError(f"stop_at needs {column}, which is measured only with {need}")

    def warn_if_never_measured(self, rows: Sequence[Metrics]) -> None:
        if self.target and all(row.get(self.target.column) is None for row in rows):
            log.warning("stop_at had no effect, as this run has no %s", self.target.column)

    @contextmanager
    def on_signals(self, can_save: bool) -> Iterator[None]:
        """Ctrl-C and SIGTERM ask for a checkpoint and a stop. A second Ctrl-C stops at once."""

        def ask_to_stop(number: int, frame: object) -> None:
            self.is_wanted = True
            if number == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.default_int_handler)

        listens = can_save and threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM) if listens}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
