"""Every method with every seed: the checks before the start, each run in turn, and the results."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python
from torch import nn

from thinwire.errors import InputError, RunError
from thinwire.exchange.gauged import UnsoundError
from thinwire.methods.automatic import automatic_values
from thinwire.methods.base import Method
from thinwire.metrics.columns import columns_of
from thinwire.metrics.evaluation import Metrics
from thinwire.sites.membership import LostError
from thinwire.sites.site import Site, connect, lag_of
from thinwire.store.checkpoints import Origin, read_newest_piece
from thinwire.store.events import EventsFile
from thinwire.store.folder import Folder
from thinwire.store.layout import CHECKPOINTS, EVENTS, RESULTS, model_name, run_name
from thinwire.store.summary import Summary, find_summary
from thinwire.teams.cluster import Cluster
from thinwire.teams.team import Team
from thinwire.training import locks
from thinwire.training.checkpoints import Checkpoints, saved_origins
from thinwire.training.instance import Instance
from thinwire.training.loop import Loop
from thinwire.training.outputs import Outputs
from thinwire.training.progress import Display, Notes
from thinwire.training.resuming import EarlierAttempts, defaults_of, load_checkpoint
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings
from thinwire.training.stopping import Callback, StoppedError, Stopping
from thinwire.training.summary import describe_job, describe_method, describe_run, fingerprint
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

RANKS_OWN_KEYS = ("device", "timeout", "title")
"""Ranks may differ in these settings."""
SITES_OWN_KEYS = (*RANKS_OWN_KEYS, "site", "report", "problem")
AFTER_A_LOSS = "Continue with --resume, or if the others have finished, copy the model of one of them"

MakeInstance = Callable[[int, Team, int], Instance]
"""Makes one seed's data, model and graph. It is given the seed, the team, and the rules for preparing tables."""


class PlannedRun(NamedTuple):
    place: int
    """The method's place in the job."""
    name: str
    """Of its model and its checkpoints."""
    method: Method
    """Prepared."""
    automatic: dict[str, Any]
    notes: list[str]
    """What was logged while it was prepared."""


@dataclass
class Job:
    """Call `check_start`, then `train`, and `close` once nothing more is to be written to `out`.

    Args:
        described: what the instances are made from, as JSON or settings.
        ranks: the processes that were started together. At a site that is this one alone.
        site: given if this process is one site among others.
        base: the folder at which the paths in `described` start.
        on_end: called with each run as it ends.
    """

    make_instance: MakeInstance
    methods: Sequence[Method]
    settings: RunSettings
    described: dict[str, Any]
    ranks: Collectives
    out: Path | None = None
    _: KW_ONLY
    resume: bool = False
    overwrite: bool = False
    site: Site | None = None
    display: Display = field(default_factory=Display)
    base: Path | None = None
    callback: Callback | None = None
    on_end: Callable[[Run], None] = lambda run: None

    def __post_init__(self) -> None:
        self.rows: list[Metrics] = []
        self.summary: Summary = {}
        labels = [method.label or method.name for method in self.methods]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise InputError(f"two methods have the label {repeated[0]!r}. Give each its own `label`")
        seeds = self.settings.seeds
        self._runs = [run_name(index, label, seed) for seed in seeds for index, label in enumerate(labels)]
        if self.site:
            self.described = self.described | {"site": self.site.name}
            self._require_fit_for_site()
        given = self.settings.model_dump(mode="json") | to_jsonable_python(self.described)
        given["method"] = [describe_method(method) for method in self.methods]
        self._given = json.loads(json.dumps(given))  # as it will read when it is compared with a saved copy
        self._notes = Notes(self.ranks.leads)
        self._stopping = Stopping(self.settings.stop_at, self.callback, self.ranks)
        self._columns: list[str] = []
        self._outputs = Outputs(None, self.summary, self._columns, len(self._runs))
        self._events = EventsFile()
        self._lock = ExitStack()

    @property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that all sites must have in common."""
        return _without(self._given, SITES_OWN_KEYS)

    def check_start(self) -> None:
        """Refuse ranks that differ, and a folder that is taken."""
        is_restart = bool(self.out and locks.is_restart(self.out))
        self.resume |= any(self.ranks.gather(is_restart))
        with self.ranks.barrier():
            self._require_ranks_alike(self._given | {"resume": self.resume, "writes results": self.out is not None})
            if self.out:
                self._checked_folder(self.out)
            elif self.resume:
                raise InputError("resume=True needs out=, the folder that holds the checkpoints")

    def rehearse(self) -> None:
        """Refuse what `train` would before its first step, and write nothing. This is not for a site."""
        with Notes(shown=False, own_shown=False).listening():
            instance = self._checked_instance(self.settings.seeds[0], Cluster(self.ranks))
            for method in self.methods:
                instance.prepare(method)

    def train(self) -> Iterator[tuple[str, int, nn.Module | None]]:
        """Yield each run's label, seed and model as it ends. A run that diverged has no model."""
        with self._meeting() as team, self._notes.listening():
            for seed in self.settings.seeds:
                instance = self._checked_instance(seed, team)
                plans = [self._plan(index, instance) for index in range(len(self.methods))]
                if seed == self.settings.seeds[0]:
                    self._open(instance, [plan.method for plan in plans])
                for plan in plans:
                    self._notes.recent = plan.notes
                    run = Run(plan.method, instance, lambda: self._stopping.is_wanted)
                    model = self._train(run, plan)
                    self.on_end(run)
                    yield run.label, seed, model
                    del run  # before the next one allocates its state
            self._outputs.flush()

    def close(self) -> None:
        with self._lock, suppress(RunError):  # only an error leaves something unwritten, and that one is to be shown
            self._outputs.flush()

    # Before the first step

    def _require_fit_for_site(self) -> None:
        if len(self._runs) > 1:
            raise InputError(f"a site trains one method with one seed, and this asks for {len(self._runs)} runs")
        if self.settings.output != "last":
            raise InputError('a site may miss the step that output = "random" draws. Remove that')
        if self.settings.stop_at:
            raise InputError("a site measures on its own data, so sites would not agree on stop_at. Remove it")

    def _require_ranks_alike(self, settings: dict[str, Any]) -> None:
        Cluster(self.ranks).require_alike(_without(settings, RANKS_OWN_KEYS))

    def _checked_folder(self, out: Path) -> Folder:
        folder = Folder(out)
        locks.require_fit_for_runs(folder, self._runs, resume=self.resume, overwrite=self.overwrite)
        if self.site:
            folder.require_free([EVENTS])
        return folder

    @cached_property
    def _earlier(self) -> EarlierAttempts:
        if self.out and self.resume:
            return EarlierAttempts(saved_origins(self.out / CHECKPOINTS, self.ranks))
        return EarlierAttempts()

    @contextmanager
    def _meeting(self) -> Iterator[Team]:
        """Yield the team to train with: our ranks, or the sites, for as long as we are connected to them."""
        if not self.site:
            yield Cluster(self.ranks)
            return
        facts = self._saved_facts()
        with self.site as site:
            timeout = self.settings.timeout
            yield connect(site, self.shared_settings, timeout, lag_of(site), facts=facts, on_event=self._events.add)

    def _saved_facts(self) -> list[Any]:
        """Return what the sites agreed on at the start of the run that this site resumes."""
        saved = read_newest_piece(self.out / CHECKPOINTS / self._runs[0]) if self.out and self.resume else None
        return (saved.values["facts"] if saved else None) or []

    def _checked_instance(self, seed: int, team: Team) -> Instance:
        instance = self.make_instance(seed, team, self._earlier.data_rules)
        self._columns = columns_of(instance.task)
        self._stopping.require_measured(self._columns, instance)
        instance.check_data()
        return instance

    def _plan(self, index: int, instance: Instance) -> PlannedRun:
        given = self.methods[index]
        name = run_name(index, given.label or given.name, instance.seed)
        method = instance.prepare(self._earlier.continued(name, given, instance))
        return PlannedRun(index, name, method, automatic_values(given, method), self._notes.take_recent())

    def _open(self, instance: Instance, prepared: list[Method]) -> None:
        """Take the folder and begin the summary. No result is written or removed until every setting has passed."""
        if len(set(instance.team.in_step.gather(self.resume))) > 1:
            raise InputError("this method needs every site at one step, so start all of them with --resume, or none")
        self._given["problem"] = fingerprint(instance)
        self._require_ranks_alike(self._given)
        folder, earlier = self._take_folder(self.out, prepared) if self.out else (None, {})
        title = self.described.get("title", "thinwire")
        self.summary = describe_job(title, self._given, instance, prepared, earlier)
        self._outputs = Outputs(folder if self.ranks.leads else None, self.summary, self._columns, len(self._runs))
        if self.site and folder:
            self._events.open(folder)

    def _take_folder(self, out: Path, prepared: list[Method]) -> tuple[Folder | None, Summary]:
        """Return the folder if this process looks after its disk, and the summary of an earlier attempt."""
        holds_lock = self._lock.enter_context(locks.locked(out, self.ranks))
        with self.ranks.barrier():
            folder = self._checked_folder(out) if holds_lock else None  # again, as another job may have had it since
            earlier = find_summary(out) if self.resume else {}
            if self.resume:
                defaults = defaults_of(self.settings) | defaults_of(self.described | {"method": list(self.methods)})
                methods = list(zip(self.methods, prepared, strict=True))
                self._earlier.require_unchanged(earlier, self._given, defaults, methods)
        with self.ranks.barrier():
            if folder:
                folder.clear(() if self.resume else RESULTS)
                folder.claim_checkpoints(self._runs)
            locks.mark_launch(out)
        return folder, earlier

    # One run

    def _train(self, run: Run, plan: PlannedRun) -> nn.Module | None:
        checkpoints = self._checkpoints(run, plan)
        if checkpoints and self.resume:
            self._restore(run, checkpoints)
        record = partial(self._record, run, plan)
        loop = Loop(run, self._columns, checkpoints, self._outputs, self._stopping, self.display)
        with self._stopping.on_signals(can_save=bool(self.out)), self.display.showing(run):
            try:
                was_stopped = loop.train(on_begin=lambda: record("running"))
            except UnsoundError as error:
                record("diverged", message=str(error))
                raise
            except LostError as error:
                self._save_after_loss(run, plan, checkpoints, error)
                raise
        self.rows += [dict.fromkeys(self._columns) | row for row in run.rows]
        if run.divergence:
            record("diverged", message=run.divergence)
            log.warning("%s: %s", run.label, run.divergence)
            return None
        model = run.model()
        file = self._write_model(run, plan, model)
        if was_stopped:
            record("stopped", model=file)
            where = f"at step {run.step} of {run.label!r}"
            raise StoppedError(f"stopped and saved {where}. Continue with --resume" if self.out else f"stopped {where}")
        self._stopping.warn_if_never_measured(run.rows)
        record("finished", model=file, message=run.early_end, assessment=run.assessment())
        return model

    def _checkpoints(self, run: Run, plan: PlannedRun) -> Checkpoints | None:
        if not self.out:
            return None
        own_settings = self._given | {"method": {plan.place: self._given["method"][plan.place]}}
        origin = Origin(own_settings, plan.automatic)
        return Checkpoints(self.out / CHECKPOINTS / plan.name, run.instance.reported_agents, origin, self.ranks)

    def _restore(self, run: Run, checkpoints: Checkpoints) -> None:
        saved = load_checkpoint(run, checkpoints)
        with self.ranks.barrier():
            if saved:
                run.restore(saved)
            elif self._outputs.entry_of(run.label, run.instance.seed).get("status") == "finished":
                raise InputError(
                    f"{run.label!r} has finished, but no whole checkpoint of it is left, so resuming would start it "
                    "over. Use --overwrite for that, or another folder"
                )

    def _save_after_loss(self, run: Run, plan: PlannedRun, checkpoints: Checkpoints | None, error: LostError) -> None:
        """Save what a site has when it has lost the others, and add that to the error."""
        file = None
        if checkpoints and (snapshot := run.last_whole_snapshot()):
            checkpoints.save(snapshot, keep_all=True)  # a site that was lost may have only an older one
            file = self._write_model(run, plan, run.model())
            error.args = (f"{error}. Step {snapshot['step']} is saved, and our own model. {AFTER_A_LOSS}",)
        self._record(run, plan, "stopped", message=str(error), model=file)

    def _write_model(self, run: Run, plan: PlannedRun, model: nn.Module) -> str | None:
        """Write a run's model, and return its place in the folder."""
        self._outputs.write_model(plan.name, run.instance.seed, model, run.instance.task.schema, self.base)
        return model_name(plan.name) if self.out else None

    def _record(self, run: Run, plan: PlannedRun, status: str, **more: Any) -> None:
        entry = describe_run(run, plan.automatic) | {"status": status, "notes": self._notes.recent}
        self._outputs.record(run.label, entry | {key: value for key, value in more.items() if value})


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
