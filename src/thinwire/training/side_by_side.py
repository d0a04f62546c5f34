"""Trains the runs of an experiment's jobs in several processes at once, if that is worth it.

Each worker trains one run at a time, with a copy of its job. It writes that run's checkpoints and model itself, and
tells this process the rest. So this one alone holds the folders and writes the summaries and the metrics, as it does
when the runs go in turn.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any

from thinwire.errors import RunError, StoppedError
from thinwire.training.instance import Instance
from thinwire.training.job import Job, PlannedRun, RunId
from thinwire.training.progress import LineDisplay
from thinwire.training.sharing import Sharing
from thinwire.training.stopping import Stopping
from thinwire.transport.collectives import Collectives
from thinwire.workers import LOG, Workers, tell, tell_log, when_asked_to_stop

log = logging.getLogger("thinwire")

WORKER_LOST = "a worker was killed, perhaps for lack of memory. Continue with --resume, and a lower --jobs"


def train_jobs(jobs: Mapping[str, Job], most_at_once: int | None, on_job: Callable[[Job], None]) -> None:
    """Train in turn, until the runs that are left are worth workers. `on_job` is called as each job begins."""
    waiting = deque(run_id for job in jobs.values() for run_id in job.run_ids)
    sharing = Sharing(len(waiting), most_at_once)
    workers = 1
    began = time.monotonic()
    seconds_of_last_run = 0.0

    def hands_over(instance: Instance, plan: PlannedRun) -> bool:
        """Before each run, start its clock, and work out how many workers the runs that are left should have."""
        nonlocal workers, began
        began = time.monotonic()
        seconds = max(seconds_of_last_run, instance.least_seconds_of(plan.method))
        workers = sharing.at_once(instance, plan.method, len(waiting), seconds)
        return workers > 1

    for job in jobs.values():
        job.sharing = sharing
    for job in jobs.values():
        on_job(job)
        for _ in job.train(hands_over):
            seconds_of_last_run = time.monotonic() - began
            waiting.popleft()
        if workers > 1:
            Coordinator(jobs, waiting, on_job).train(workers)
            return


class Coordinator:
    """Deals the waiting runs out to workers, in their order, and passes what those tell it on to the jobs."""

    def __init__(self, jobs: Mapping[str, Job], waiting: deque[RunId], on_job: Callable[[Job], None]) -> None:
        self._jobs = jobs
        self._waiting = waiting
        self._on_job = on_job
        self._stopping = Stopping(None, None, Collectives())
        self._errors: list[BaseException] = []

    def train(self, count: int) -> None:
        """Train all runs. After an error or a signal, those under way save and stop, and no other begins."""
        with self._stopping.on_signals(can_save=True), Workers(count, preload=__name__) as workers:
            while workers.running or self._may_begin_a_run:
                if self._may_begin_a_run and len(workers.running) < count:
                    self._begin(workers)
                    continue
                if self._errors or self._stopping.is_wanted:
                    workers.ask_to_stop()
                news = workers.wait_for_news()
                self._errors += news.errors
                for message in news.messages:
                    self._hear(*message)
        for job in self._jobs.values():
            job.flush()
        self._raise_if_unfinished()

    @property
    def _may_begin_a_run(self) -> bool:
        return bool(self._waiting) and not (self._errors or self._stopping.is_wanted)

    def _begin(self, workers: Workers) -> None:
        run_id = self._waiting.popleft()
        job = run_id.job
        try:
            if not job.is_open:
                self._on_job(job)
                job.open_for_workers()
            copy = job.copy_for_worker(run_id.label, partial(tell, job.case))
            run_of_copy = RunId(copy, run_id.seed, run_id.place)
            workers.begin(partial(_train_in_worker, run_of_copy))
        except Exception as error:
            self._errors.append(error)

    def _hear(self, case: str, kind: str, *arguments: Any) -> None:
        """Take a worker's message. Its kind is LOG, or else the name of a method of `Outputs`."""
        job = self._jobs[case]
        if kind != LOG:
            job.take_output(kind, *arguments)
            return
        with job.notes.listening():  # which shows each note once
            log.log(*arguments)

    def _raise_if_unfinished(self) -> None:
        faults = [error for error in self._errors if not isinstance(error, StoppedError)]
        if faults and not isinstance(faults[0], BrokenExecutor):
            raise faults[0]
        if faults:
            raise RunError(WORKER_LOST)
        if self._errors or self._waiting:
            raise self._stopping.error("stopped and saved the runs that were under way. Continue with --resume")


# In a worker

_instances: dict[tuple[str, int], Instance] = {}
"""The last run's instance, by its case and seed. The next run is likely to have the same."""


def _train_in_worker(run_id: RunId) -> None:
    job = run_id.job
    when_asked_to_stop(job.ask_to_stop)
    tell_log(job.case)
    job.display = LineDisplay(f"{job.case}, " if job.case else "")
    known = _instances.pop((job.case, run_id.seed), None)
    _instances.clear()
    _instances[job.case, run_id.seed] = job.train_one(run_id, known)
