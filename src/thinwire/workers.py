"""Processes that work side by side with this one, and never outlive it. They are joblib's, which start afresh."""

import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self, TypeVar

from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend import get_context

from thinwire import plugins, startup

T = TypeVar("T")
SECONDS_BETWEEN_LOOKS = 0.1
SAFE_PATH = {"PYTHONSAFEPATH": "1"}
"""Keeps a new interpreter from taking a `random.py` in the working folder for the real one."""


class News(NamedTuple):
    messages: list[Any]
    """What the workers have told us. A task's messages all come before its end."""
    errors: list[BaseException]
    """Of the tasks that have ended. If a worker was killed, all tasks end with a `BrokenExecutor`."""


class Workers:
    """Starts so many processes at once. Use it in a `with` block, at whose end they are killed.

    Args:
        preload: the module that their tasks need, which they import before any task comes.
        idle_seconds: a worker ends after so long without a task, and another starts when one is needed.
        loading_at_once: how many of them may be importing `preload` at a time. By default all may.
    """

    def __init__(
        self, count: int, preload: str, idle_seconds: float | None = None, loading_at_once: int | None = None
    ) -> None:
        self.running: set[Future[None]] = set()
        """The tasks that were begun, and whose end `wait_for_news` has not yet reported."""
        context = get_context()
        self._inbox, outbox = context.Pipe(duplex=False)
        # Nothing is ever written to these two pipes. The workers see them close.
        sees_us_end, self._while_we_live = context.Pipe(duplex=False)
        sees_us_ask, self._until_we_ask = context.Pipe(duplex=False)
        with _safe_path():  # the first lock starts a helper of joblib's
            turn_to_load = context.Semaphore(loading_at_once or count)
            setup = (outbox, context.Lock(), sees_us_end, sees_us_ask, turn_to_load, preload, plugins.loaded_files())
            self._executor = ProcessPoolExecutor(
                count, timeout=idle_seconds, initializer=_set_up, initargs=setup, env=SAFE_PATH
            )
            self._executor.submit(int)  # the first task starts all workers
        if idle_seconds is None:  # then no other will start
            outbox.close()  # or we would wait for the rest of a message whose sender has been killed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(kill_workers=True)

    def begin(self, task: Callable[[], None]) -> None:
        """Give a worker a task that reports by `tell`."""
        try:
            begun = self._executor.submit(task)
        except BrokenExecutor as error:  # a worker has been killed just now, which `wait_for_news` is to report
            begun = Future()
            begun.set_exception(error)
        self.running.add(begun)

    def wait_for_news(self) -> News:
        """Wait a moment, or until a task ends, and return what has happened since the last call."""
        ended, self.running = wait(self.running, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
        errors = [error for task in ended if (error := task.exception())]
        return News(list(self._messages()), errors)

    def results_of(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Return the results of some tasks. If somebody has killed a worker, this process does them all."""
        try:
            return [future.result() for future in list(map(self._executor.submit, tasks))]
        except BrokenExecutor:
            return [task() for task in tasks]

    def _messages(self) -> Iterator[Any]:
        while self._inbox.poll():
            try:
                message = self._inbox.recv()
            except (EOFError, OSError):  # the workers are gone, and their tasks will say why
                return
            yield message

    def ask_to_stop(self) -> None:
        """Have every task call what it gave to `when_asked_to_stop`."""
        self._until_we_ask.close()


@contextmanager
def _safe_path() -> Iterator[None]:
    added = SAFE_PATH.keys() - os.environ.keys()
    os.environ.update({name: SAFE_PATH[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


# What a task may call

LOG = "log"
"""The kind of message that holds the arguments of `logging.log`."""

_outbox: Connection
_outbox_lock: Any
_is_asked_to_stop = threading.Event()
_stop_task: Callable[[], None] = lambda: None  # noqa: E731


def tell(subject: Any, kind: str, *contents: Any) -> None:
    """Send a message to the process that has started this worker."""
    with _outbox_lock:
        _outbox.send((subject, kind, *contents))


def tell_log(subject: Any) -> None:
    """From now on, tell all that thinwire logs here, rather than print it."""

    class Telling(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            tell(subject, LOG, record.levelno, "%s", record.getMessage())

    logging.getLogger("thinwire").handlers = [Telling()]


def when_asked_to_stop(stop: Callable[[], None]) -> None:
    """Name the function that ends the present task early. Another thread calls it."""
    global _stop_task
    _stop_task = stop
    if _is_asked_to_stop.is_set():
        stop()


def _set_up(
    outbox: Connection,
    lock: Any,
    parent_ends: Connection,
    parent_asks: Connection,
    turn_to_load: Any,
    preload: str,
    files: list[Any],
) -> None:
    global _outbox, _outbox_lock
    _outbox = outbox
    _outbox_lock = lock
    # joblib would take the data that a worker keeps from task to task for a leak, and replace the worker.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides what becomes of those
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=[parent_ends], daemon=True).start()
    threading.Thread(target=_stop_when_asked, args=[parent_asks], daemon=True).start()
    with turn_to_load:
        startup.load(preload)
    plugins.load_files(files)  # so that tasks can hold the user's own classes


def _end_with_parent(pipe: Connection) -> None:
    with suppress(EOFError):
        pipe.recv()
    os._exit(1)


def _stop_when_asked(pipe: Connection) -> None:
    with suppress(EOFError):
        pipe.recv()
    _is_asked_to_stop.set()
    _stop_task()
