"""Takes a site through its jobs: one for each case of an experiment, each with a run for every method and seed.

1. **Agree.** With several runs, all sites first agree on the facts of every run, and keep those as records. So no
   later run needs a site that is lost meanwhile. A single run agrees on its facts as it starts.
2. **Train** each run with the sites that are there. A site that has restarted enters every run in turn. One that it has
   finished comes from its checkpoint. In any other, its first wait shows whether the neighbours have left.
3. **Conclude** it. The sites pool the final model's results, and keep those as a record too. So a site that has missed
   a run still gets its result, and all choose the same best setting.
"""

import gc
import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinwire.errors import LostError
from thinwire.exchange.gauged import UnsoundError
from thinwire.link_events import FINISHED, LinkEvent
from thinwire.log_lines import time_now
from thinwire.sites.connections import Contact, FileChanged
from thinwire.sites.dispatcher import Peer
from thinwire.sites.facts import Values
from thinwire.sites.site import Site, close_team, farewell, lag_of, make_team, open_agenda
from thinwire.sites.team import NotPlannedError, SharedStart, SiteTeam
from thinwire.store.agenda import read_records, write_records
from thinwire.store.checkpoints import read_newest_piece
from thinwire.training.conclusion import conclude, read_outcome
from thinwire.training.instance import Instance
from thinwire.training.job import Ended, Job, PlannedRun, RunId, share_budget
from thinwire.training.resuming import FREE_KEYS
from thinwire.training.run import Run

log = logging.getLogger("thinwire")

AGREEING = 0
"""The number on the agenda of the first step above. The runs follow it."""
ROSTER_KEY = "sites file"
SECONDS_BETWEEN_COLLECTIONS = 10


class RunOverError(Exception):
    """The other sites have left the run that this one waits in."""


class Item(RunId):
    """One run, and the keys of its records. A key follows from the settings, so it holds if a sweep gains a value."""

    @property
    def data_key(self) -> str:
        """Names the facts about the data and the starting model, which all methods of one seed share."""
        settings = self.job.shared_settings
        about_data = {key: value for key, value in settings.items() if key not in (*FREE_KEYS, "method", "seeds")}
        return f"data {_digest(about_data)} {self.seed}"

    @property
    def method_key(self) -> str:
        """Names the facts from preparing the method, such as its automatic settings. They hold for any `steps`."""
        method = self.job.shared_settings["method"][self.place]
        return f"method {_digest([self.data_key, method | {'steps': None}])}"

    @property
    def outcome_key(self) -> str:
        """Names the run's `Outcome`. A run that is given more steps needs a new one."""
        settings = self.job.settings
        steps = self.job.methods[self.place].steps or settings.steps
        return f"outcome {_digest([self.job.case, self.method_key, steps, settings.pool])}"


def train_at_site(site: Site, jobs: Sequence[Job], out: Path | None) -> Iterator[Ended]:
    """Yield each run as it ends. `out` holds the jobs' folders, or is that of the only one."""
    share_budget(jobs, out)
    with site:
        yield from _SiteJobs(site, jobs, out).train()


def shared_settings(jobs: Sequence[Job]) -> dict[str, Any]:
    """Return what all sites must have in common. The first case stands whole, so that an error can name a key."""
    first, *others = (job.shared_settings for job in jobs)
    return first | ({"checksum of the other cases": _digest(others)} if others else {})


class _SiteJobs:
    def __init__(self, site: Site, jobs: Sequence[Job], out: Path | None) -> None:
        self._site = site
        self._jobs = jobs
        self._out = out
        self._items = [Item(*run_id) for job in jobs for run_id in job.run_ids]
        self._has_several_runs = len(self._items) > 1
        self._item: Item | None = None
        """The run that we are in."""
        self._contacts: dict[str, Contact] = {}
        """Each neighbour's last connection."""

        saved = read_records(out) if out and jobs[0].resume else {}
        self._agenda = open_agenda(site, shared_settings(jobs), jobs[0].settings.timeout)
        self._agenda.learn(saved)
        self._agenda.dispatcher.on_connect.append(self._note_connection)
        self._agenda.dispatcher.on_file_change = self._note_file_change
        self._shared_start = SharedStart(self._agenda.expected, jobs[0].resume) if self._has_several_runs else None

    def train(self) -> Iterator[Ended]:
        if self._shared_start:
            with suppress(RunOverError):
                self._agree()
            close_team(self._site, FINISHED)
            self._shared_start.is_planning = False
        collected_at = time.monotonic()
        for number, item in enumerate(self._items, AGREEING + 1):
            self._item = item
            if time.monotonic() - collected_at > SECONDS_BETWEEN_COLLECTIONS:
                gc.collect()  # a run and its team refer to each other, so their tensors would else pile up
                collected_at = time.monotonic()
            with item.job.notes.listening():
                yield self._take_part(number, item)
            item.job.notes.take_recent()  # or they would count as the next run's too
        for item in self._items:  # a fuller result may have come since
            self._record_outcome(item)
        for job in self._jobs:
            job.flush()

    # Agreeing

    def _agree(self) -> None:
        """Set up every run in turn with all sites, unless that has been done, and keep what they have gathered."""
        if self._has_agreed():
            return
        team = self._enter(AGREEING, self._jobs[0], facts=())
        agreed = {ROSTER_KEY: team.facts.take_read()}
        for item in self._items:
            with item.job.notes.listening():
                if item.place == 0:  # the methods that follow share this instance
                    instance = item.job.checked_instance(item.seed, team)
                    agreed[item.data_key] = team.facts.take_read()
                try:
                    item.job.plan(item, instance)
                    agreed[item.method_key] = team.facts.take_read()
                except NotPlannedError:
                    team.facts.take_read()
                    agreed[item.method_key] = []
        for key, entries in agreed.items():
            if key not in self._agenda.records:  # a run that has begun must keep the facts that it began with
                self._agenda.publish(key, entries)

    def _has_agreed(self) -> bool:
        keys = [key for item in self._items for key in (item.data_key, item.method_key)]
        return all(key in self._agenda.records for key in (ROSTER_KEY, *keys))

    def _facts_of(self, item: Item) -> list[Values]:
        """Return what the sites have agreed on for a run. A single run has that in its checkpoints, if anywhere."""
        if self._has_several_runs:
            keys = (ROSTER_KEY, item.data_key, item.method_key)
            return [entry for key in keys for entry in self._agenda.look_up(key)]
        folder = item.checkpoint_folder
        if not (folder and item.job.resume):
            return []
        saved = read_newest_piece(folder)
        return (saved.values["facts"] if saved else None) or []

    # One run

    def _take_part(self, number: int, item: Item) -> Ended:
        """Train a run and conclude it.

        If it fails here and is the only one, the job ends with that error. Among several runs, the others decide:

        | The run has | Its entry here | The job |
        |---|---|---|
        | finished at other sites | gets their results, and is "missed" unless our own model diverged | goes on |
        | finished nowhere, and diverged at some site | is "diverged" | goes on |
        | been lost to all, as when a site in lockstep is killed | is "stopped" | ends with the error |
        """
        try:
            run, ended = self._train(number, item)
        except (RunOverError, LostError, UnsoundError) as error:
            if not self._has_several_runs:
                raise
            self._conclude_without_model(item, error)
            ended = Ended(item, None)
        else:
            self._conclude(item, run)
        self._record_outcome(item)
        self._save_records()
        return ended

    def _train(self, number: int, item: Item) -> tuple[Run, Ended]:
        job = item.job
        team = self._enter(number, job, self._facts_of(item))
        instance = job.checked_instance(item.seed, team)
        try:
            plan = job.plan(item, instance)
        except RunOverError:  # a method in lockstep waits even to be prepared
            self._open(job, instance, [])
            raise
        job.require_resuming_alike(team, plan)
        self._open(job, instance, [plan])
        run = job.start(instance, plan)
        return run, job.train_run(run, plan)

    def _conclude(self, item: Item, run: Run) -> None:
        finished = None if run.divergence else run
        if finished and not finished.trains_alone:
            self._agenda.note_model()
        close_team(self._site, FINISHED)
        conclude(self._agenda, item.outcome_key, self._site.name, finished, has_diverged=not finished)

    def _conclude_without_model(self, item: Item, error: Exception) -> None:
        is_over = isinstance(error, RunOverError)
        close_team(self._site, FINISHED if is_over else farewell(error))
        conclude(self._agenda, item.outcome_key, self._site.name, None, has_diverged=isinstance(error, UnsoundError))
        if item.outcome_key not in self._agenda.records:
            raise LostError(str(error)) if is_over else error
        if item.job.entry_of(item).get("status") != "finished":
            log.warning("%s: %s", item.title, error)

    def _enter(self, number: int, job: Job, facts: Sequence[Values]) -> SiteTeam:
        dispatcher = self._agenda.enter(number)
        dispatcher.raise_if_run_is_over = self._raise_if_run_is_over
        site = self._site
        return make_team(
            site, dispatcher, job.settings.timeout, lag_of(site), True, facts, self._shared_start, self._note
        )

    def _raise_if_run_is_over(self) -> None:
        """End a wait for sites that have gone on."""
        agenda = self._agenda
        if not agenda.has_read_all:
            return
        if self._item is None:
            if self._has_agreed():
                raise RunOverError
        # An outcome alone is no reason, as all sites may have resumed, and be passing through this run together.
        elif agenda.is_finished_elsewhere or (agenda.gone and self._item.outcome_key in agenda.records):
            kind = RunOverError if self._has_several_runs else LostError
            raise kind("the other sites have ended this run without this one")
        elif self._has_several_runs and agenda.gone >= set(agenda.dispatcher.endpoint.neighbours):
            raise RunOverError("all neighbours have left this run")

    def _open(self, job: Job, instance: Instance, plans: Sequence[PlannedRun]) -> None:
        """Open a job at its first run. Under `overwrite` that clears the later cases too.

        If this site is killed and resumes, it would else take their older results for its own.
        """
        if job.is_open:
            return
        job.open(instance, plans)
        if job.overwrite and sum(other.is_open for other in self._jobs) == 1:
            for other in self._jobs:
                if not other.is_open:
                    other.clear_results()
        self._save_records()

    def _record_outcome(self, item: Item) -> None:
        if item.job.is_open and (outcome := read_outcome(self._agenda.look_up(item.outcome_key))):
            item.job.record_outcome(item, outcome)

    def _save_records(self) -> None:
        if self._out and any(job.is_open for job in self._jobs):
            write_records(self._out, self._agenda.records)

    # events.csv

    def _note_connection(self, peer: Peer) -> None:
        self._contacts[peer.name] = self._agenda.dispatcher.endpoint.contact(peer.name, peer.connection)
        self._note(LinkEvent(time_now(), self._site.step, peer.name, "connected", ""))

    def _note_file_change(self, event: FileChanged) -> None:
        log.warning("%s: %s", event.neighbour, event.change)
        self._note(LinkEvent(time_now(), self._site.step, event.neighbour, "changed", event.change))

    def _note(self, event: LinkEvent) -> None:
        """Add who the site in an event is, and which run this is, and write it."""
        contact = self._agenda.dispatcher.endpoint.contact(event.neighbour)
        if event.event in ("connected", "opened", "closed"):
            contact = self._contacts.get(event.neighbour, contact)
        event = event._replace(**contact._asdict())
        if self._item:
            event = event._replace(method=self._item.label, seed=str(self._item.seed))
        (self._item or self._items[0]).job.events.add(event)


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
