"""Every method with every seed: the checks before the start, each run in turn, and the results."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pydantic_core import to_jsonable_python
from torch import nn

from thinwire.errors import InputError, LostError, RunError
from thinwire.exchange.gauged import UnsoundError
from thinwire.methods.automatic import automatic_values
from thinwire.methods.base import Method
from thinwire.metrics.columns import columns_of
from thinwire.metrics.evaluation import Metrics
from thinwire.store.checkpoints import Origin, pieces_in
from thinwire.store.events import EventsFile
from thinwire.store.folder import Folder
from thinwire.store.layout import CHECKPOINTS, EVENTS, RESULTS, model_name, run_name
from thinwire.store.ledger import has_ledger
from thinwire.store.summary import Summary, find_summary
from thinwire.teams.cluster import Cluster
from thinwire.teams.team import Team
from thinwire.training import locks
from thinwire.training.budget import Budget, Funding, fund_simulated_run
from thinwire.training.checkpoints import Checkpoints, saved_origins
from thinwire.training.instance import Instance
from thinwire.training.loop import Loop
from thinwire.training.outputs import Outputs, ToldOutputs
from thinwire.training.progress import Display, Notes
from thinwire.training.resuming import EarlierAttempts, defaults_of, load_checkpoint, require_resumable
from thinwire.training.run import Run, run_title
from thinwire.training.settings import RunSettings
from thinwire.training.sharing import Sharing
from thinwire.training.stopping import Callback, Stopping
from thinwire.training.summary import describe_job, describe_method, describe_privacy, describe_run, fingerprint
from thinwire.transport.collectives import Collectives

if TYPE_CHECKING:
    from thinwire.sites.site import Site
    from thinwire.training.conclusion import Outcome

log = logging.getLogger("thinwire")

RANKS_OWN_KEYS = ("device", "timeout", "title")
"""Ranks may differ in these settings."""
SITES_OWN_KEYS = (*RANKS_OWN_KEYS, "site", "report", "problem")
AFTER_A_LOSS = "Continue with --resume, or if the others have finished, copy the model of one of them"
MISSED = {"status": "missed", "message": "the other sites ended this run without this one, so its model is with them"}
ANOTHER_MODEL = "the model here is the mean of {ours}, whereas the pooled results are of that of {theirs}"
DIVERGED_ELSEWHERE = {"status": "diverged", "message": "it diverged at other sites, and none finished it"}

T = TypeVar("T")
MakeInstance = Callable[[int, Team, int], Instance]
"""Makes one seed's data, model and graph. It is given the seed, the team, and the rules for preparing tables."""


class RunId(NamedTuple):
    """Says which run of which job is meant, and gives the names that it goes by."""

    job: "Job"
    seed: int
    place: int
    """The method's place in the job."""

    @property
    def label(self) -> str:
        return self.job.labels[self.place]

    @property
    def title(self) -> str:
        """What messages call the run: its label, its seed if there are several, and its case if that has a name."""
        title = run_title(self.label, self.seed, self.job.settings)
        return f"{title} in case {self.job.case!r}" if self.job.case else title

    @property
    def file_name(self) -> str:
        """The name of its model, and of its folder of checkpoints."""
        return run_name(self.job.file_numbers[self.place], self.label, self.seed)

    @property
    def checkpoint_folder(self) -> Path | None:
        """Where its checkpoints are, if the job writes results."""
        return self.job.out / CHECKPOINTS / self.file_name if self.job.out else None

    @property
    def budget_key(self) -> str:
        """Its name in the privacy ledger, which all cases of an experiment share."""
        return json.dumps([self.job.case, self.label, self.seed], ensure_ascii=False)


class Ended(NamedTuple):
    """A run that is over."""

    id: RunId
    model: nn.Module | None
    """None if the run diverged, if its agents trained alone, or if this site missed its end."""


class PlannedRun(NamedTuple):
    """A run that is ready to start."""

    id: RunId
    method: Method
    """Prepared."""
    automatic: dict[str, Any]
    notes: list[str]
    """What was logged while it was prepared."""
    funding: Funding | None
    """Under privacy, its share of the budget."""


@dataclass
class Job:
    """Call `check_start`, then `train`, and `close` once nothing more is to be written to `out`.

    At a site, `at_site.py` takes the place of `train`, and calls its steps one by one.

    Args:
        described: what the instances are made from, as JSON or settings.
        ranks: the processes that were started together. At a site that is this one alone.
        site: given if this process is one site among others.
        base: the folder at which the paths in `described` start.
        on_end: called with each run as it ends.
        case: its name among the jobs of one experiment.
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
    site: "Site | None" = None
    display: Display = field(default_factory=Display)
    base: Path | None = None
    callback: Callback | None = None
    on_end: Callable[[Run], None] = lambda run: None
    case: str = ""

    def __post_init__(self) -> None:
        self.rows: list[Metrics] = []
        self.summary: Summary = {}
        self.labels = [method.label or method.name for method in self.methods]
        if repeated := [label for label in self.labels if self.labels.count(label) > 1]:
            raise InputError(f"two methods have the label {repeated[0]!r}. Give each its own `label`")
        self.file_numbers = list(range(len(self.methods)))
        """By which each method's files are named. They are the places, unless a resumed sweep has gained a value."""
        if self.site:
            self.described = self.described | {"site": self.site.name}
            self._require_fit_for_site()
        given = self.settings.model_dump(mode="json") | to_jsonable_python(self.described)
        given["method"] = [describe_method(method) for method in self.methods]
        self._given = json.loads(json.dumps(given))  # as it will read when it is compared with a saved copy
        self.shared_settings = _without(self._given, SITES_OWN_KEYS)
        """The settings that all sites must have in common."""
        self.notes = Notes(self.ranks.leads)
        self.events = EventsFile()
        self._stopping = Stopping(self.settings.stop_at, self.callback, self.ranks)
        self._columns: list[str] = []
        self._outputs = self._new_outputs(folder=None)
        self._lock = ExitStack()
        self.budget: Budget | None = None
        """The privacy budget that its runs share, if they do. `share_budget` sets it."""
        self.sharing = Sharing()
        """How its runs share the machine with others."""
        if self.settings.privacy:
            self.ranks.withholds_causes = True

    @property
    def run_ids(self) -> list[RunId]:
        """All runs, in the order in which they are trained: every method with the first seed, then with the next."""
        return [RunId(self, seed, place) for seed in self.settings.seeds for place in range(len(self.methods))]

    @property
    def is_open(self) -> bool:
        """Whether it has taken its folder and begun its summary."""
        return bool(self.summary)

    @property
    def entries(self) -> list[dict[str, Any]]:
        """What the summary says of each run."""
        return [entry for method in self.summary.get("methods", {}).values() for entry in method["runs"]]

    @property
    def has_diverged(self) -> bool:
        return any(entry["status"] == "diverged" for entry in self.entries)

    def entry_of(self, run_id: RunId) -> dict[str, Any]:
        return self._outputs.entry_of(run_id.label, run_id.seed) if self.is_open else {}

    def check_start(self) -> None:
        """Refuse ranks that differ, and a folder that is taken."""
        is_restart = bool(self.out and locks.is_restart(self.out))
        self.resume |= any(self.ranks.gather(is_restart))
        with self.ranks.barrier():
            self._require_ranks_alike(self._given | {"resume": self.resume, "writes results": self.out is not None})
        if self.out and self.resume:
            self._keep_earlier_numbers(self.out)
        with self.ranks.barrier():
            if self.out:
                self._checked_folder(self.out)
            elif self.resume:
                raise InputError("resume=True needs out=, the folder that holds the checkpoints")

    def rehearse(self) -> None:
        """Refuse what `train` would before its first step, and write nothing. This is not for a site."""
        with Notes(shown=False, own_shown=False).listening():
            instance = self.checked_instance(self.settings.seeds[0], Cluster(self.ranks))
            for method in self.methods:
                prepared = instance.prepare(method)
                if instance.privacy:
                    fund_simulated_run(prepared, instance)

    def train(self, hands_over: Callable[[Instance, PlannedRun], bool] = lambda *_: False) -> Iterator[Ended]:
        """Train every run on our ranks, and yield each as it ends.

        `hands_over` is asked before each run. Once it returns True, that run and the rest are left to the caller.
        """
        if not self.budget:
            share_budget([self], self.out)
        with self.notes.listening():
            for seed, run_ids in groupby(self.run_ids, key=lambda run_id: run_id.seed):
                instance = self.checked_instance(seed, Cluster(self.ranks))
                plans = [self.plan(run_id, instance) for run_id in run_ids]
                if not self.is_open:
                    with self.sharing.threads(instance, plans[0].method):  # which the summary records
                        self.open(instance, plans)
                for plan in plans:
                    if hands_over(instance, plan):
                        return
                    yield self._train_in_share(instance, plan)
            self.flush()

    def flush(self) -> None:
        self._outputs.flush()

    def close(self) -> None:
        if self.budget:
            self.budget.close()
        with self._lock, suppress(RunError):  # only an error leaves something unwritten, and that one is to be shown
            self.flush()

    # Runs that workers train

    def open_for_workers(self) -> None:
        """Do all that `train` does before its first run. Handing over at once makes it open the folder, and return."""
        next(self.train(hands_over=lambda *_: True), None)

    def copy_for_worker(self, label: str, tell: Callable[..., None]) -> "Job":
        """Return an open job with which another process can train runs of one method, by calling `train_one`.

        What the copy tells is for `take_output`.
        """
        assert self.out
        worker = copy.copy(self)
        worker.summary = copy.deepcopy(self.summary | {"methods": {label: self.summary["methods"][label]}})
        worker._outputs = ToldOutputs(Folder(self.out), worker.summary, tell)
        worker._lock = ExitStack()
        worker.rows = []
        worker.notes = Notes(shown=True)
        worker.display = Display()
        return worker

    def train_one(self, run_id: RunId, instance: Instance | None) -> Instance:
        """Train one of this job's runs, on the `instance` of its seed if that has been made. Returns the instance."""
        with self.notes.listening():
            instance = instance or self.checked_instance(run_id.seed, Cluster())
            if run_id.place > 0:  # the notes on the data belong to the seed's first run
                self.notes.take_recent()
            self._train_in_share(instance, self.plan(run_id, instance))
        return instance

    def take_output(self, kind: str, *arguments: Any) -> None:
        getattr(self._outputs, kind)(*arguments)
        self._outputs.keep_up()

    def ask_to_stop(self) -> None:
        self._stopping.is_wanted = True

    # Before the first step

    @property
    def _run_names(self) -> list[str]:
        return [run_id.file_name for run_id in self.run_ids]

    def _new_outputs(self, folder: Folder | None) -> Outputs:
        labels_and_seeds = [(run_id.label, run_id.seed) for run_id in self.run_ids]
        return Outputs(folder, self.summary, self._columns, labels_and_seeds)

    def _keep_earlier_numbers(self, out: Path) -> None:
        with self.ranks.barrier():
            in_summary = [method["label"] for method in find_summary(out).get("given", {}).get("method", [])]
        self.file_numbers = self._earlier.numbers_of(self.labels, max(self.ranks.gather(in_summary), key=len))
        self._given["method"] = self._by_number(self._given["method"])

    def _by_number(self, by_place: Sequence[T]) -> list[T]:
        return [by_place[self.file_numbers.index(number)] for number in range(len(by_place))]

    def _require_fit_for_site(self) -> None:
        if self.settings.output != "last":
            raise InputError('a site may miss the step that output = "random" draws. Remove that')
        if self.settings.privacy and self.settings.privacy.repeatable:
            raise InputError(
                "with privacy.repeatable a neighbour could redraw the noise, so sites refuse it. Remove it"
            )
        if self.settings.stop_at:
            raise InputError("a site measures on its own data, so sites would not agree on stop_at. Remove it")

    def _require_ranks_alike(self, settings: dict[str, Any]) -> None:
        Cluster(self.ranks).require_alike(_without(settings, RANKS_OWN_KEYS))

    def _checked_folder(self, out: Path) -> Folder:
        folder = Folder(out)
        locks.require_fit_for_runs(folder, self._run_names, resume=self.resume, overwrite=self.overwrite)
        if self.site:
            folder.require_free([EVENTS])
        return folder

    @cached_property
    def _earlier(self) -> EarlierAttempts:
        if self.out and self.resume:
            return EarlierAttempts(saved_origins(self.out / CHECKPOINTS, self.ranks))
        return EarlierAttempts()

    def checked_instance(self, seed: int, team: Team) -> Instance:
        instance = self.make_instance(seed, team, self._earlier.data_rules)
        self._columns = columns_of(instance.task)
        self._stopping.require_measured(self._columns, instance)
        instance.check_data()
        return instance

    def plan(self, run_id: RunId, instance: Instance) -> PlannedRun:
        """Prepare the method of one of this job's runs, with the automatic settings that it had if it is resumed."""
        given = self.methods[run_id.place]
        method = instance.prepare(self._earlier.continued(run_id.file_name, given, instance))
        funding = self._fund(run_id, method, instance) if instance.privacy else None
        return PlannedRun(run_id, method, automatic_values(given, method), self.notes.take_recent(), funding)

    def _fund(self, run_id: RunId, method: Method, instance: Instance) -> Funding:
        with self.ranks.barrier():
            if self.budget:
                return self.budget.fund(run_id.budget_key, method, instance)
            return fund_simulated_run(method, instance)

    def require_resuming_alike(self, team: Team, plan: PlannedRun) -> None:
        """Refuse sites in lockstep of which only some would go on from a checkpoint."""
        everyones = team.in_step.gather([self.resume, self._has_checkpoint(plan)])
        if any(has_checkpoint for _, has_checkpoint in everyones) and not all(resumes for resumes, _ in everyones):
            raise InputError("this method needs every site at one step, so start all of them with --resume, or none")

    def open(self, instance: Instance, plans: Sequence[PlannedRun]) -> None:
        """Take the folder and begin the summary. No result is written or removed until every setting has passed."""
        prepared = {plan.id.place: plan.method for plan in plans}
        methods = [prepared.get(place, method) for place, method in enumerate(self.methods)]
        self._given["problem"] = fingerprint(instance)
        self._require_ranks_alike(self._given)
        folder, earlier = self._take_folder(self.out, methods) if self.out else (None, {})
        title = self.described.get("title", "thinwire")
        self.summary = describe_job(title, self._given, instance, methods, earlier)
        if self.settings.privacy:
            self.summary["has_ledger"] = self.budget is not None
        if self.out and self.base:
            self.summary["folder"] = os.path.relpath(self.base.resolve(), self.out.resolve() / "models")
        self._outputs = self._new_outputs(folder if self.ranks.leads else None)
        if self.site and folder:
            self.events.open(folder)

    def clear_results(self) -> None:
        """Remove earlier results now, where `open` would do so only when this job's turn comes."""
        if self.out and self.out.exists():
            with locks.locked(self.out, self.ranks):
                Folder(self.out).clear(RESULTS)

    def _take_folder(self, out: Path, prepared: list[Method]) -> tuple[Folder | None, Summary]:
        """Return the folder if this process looks after its disk, and the summary of an earlier attempt."""
        holds_lock = self._lock.enter_context(locks.locked(out, self.ranks))
        with self.ranks.barrier():
            folder = self._checked_folder(out) if holds_lock else None  # again, as another job may have had it since
            earlier = find_summary(out) if self.resume else {}
            if self.resume:
                given = self._by_number(self.methods)
                defaults = defaults_of(self.settings) | defaults_of(self.described | {"method": given})
                methods = list(zip(given, self._by_number(prepared), strict=True))
                self._earlier.require_unchanged(earlier, self._given, defaults, methods)
        with self.ranks.barrier():
            if folder:
                folder.clear(() if self.resume else RESULTS)
                folder.claim_checkpoints(self._run_names)
            locks.mark_launch(out)
        return folder, earlier

    # One run

    def start(self, instance: Instance, plan: PlannedRun) -> Run:
        self.notes.recent = plan.notes
        if instance.seed == self.settings.seeds[0]:
            self.summary["methods"][plan.id.label]["settings"].update(describe_method(plan.method))
        return Run(plan.method, instance, lambda: self._stopping.is_wanted, self._has_checkpoint(plan), plan.funding)

    def train_run(self, run: Run, plan: PlannedRun) -> Ended:
        model = self._train(run, plan)
        self.on_end(run)
        return Ended(plan.id, model)

    def _train_in_share(self, instance: Instance, plan: PlannedRun) -> Ended:
        with self.sharing.threads(instance, plan.method):
            ended = self.train_run(self.start(instance, plan), plan)
        self.notes.take_recent()  # or they would count as the next run's too
        return ended

    def record_outcome(self, run_id: RunId, outcome: "Outcome") -> None:
        """Add to a run's entry how it has ended at the sites together, whatever became of it here."""
        entry: dict[str, Any] = {"seed": run_id.seed, "steps": 0} | self.entry_of(run_id)
        if entry.get("status") not in ("finished", "diverged"):
            entry = _without(entry, ("model", "model_sha256"))
            entry |= MISSED if outcome.is_finished else DIVERGED_ELSEWHERE
        elif outcome.pooled and sorted(entry.get("mean_of", outcome.mean_of)) != outcome.mean_of:
            entry["message"] = ANOTHER_MODEL.format(ours=", ".join(entry["mean_of"]), theirs=", ".join(outcome.mean_of))
        self._outputs.record(run_id.label, entry | ({"pooled": outcome.pooled} if outcome.pooled else {}))

    def _has_checkpoint(self, plan: PlannedRun) -> bool:
        folder = plan.id.checkpoint_folder
        return bool(folder and self.resume and pieces_in(folder))

    def _train(self, run: Run, plan: PlannedRun) -> nn.Module | None:
        checkpoints = self._checkpoints(run, plan)
        if all(run.team.in_step.gather(self.resume)) and checkpoints:
            self._restore(run, plan.id, checkpoints)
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
                if self._stopping.is_wanted:
                    raise self._stopping.error(str(error)) from None
                raise
            finally:
                if run.private_objective:
                    run.private_objective.allowance.settle()
                self.rows += [dict.fromkeys(self._columns) | row for row in run.rows]
        if run.divergence:
            record("diverged", message=run.divergence)
            log.warning("%s: %s", plan.id.title, run.divergence)
            return None
        model = run.model()
        file = self._write_model(run, plan, model)
        if was_stopped:
            record("stopped", **file)
            where = f"at step {run.step} of {plan.id.title}"
            words = f"stopped and saved {where}. Continue with --resume" if self.out else f"stopped {where}"
            raise self._stopping.error(words)
        self._stopping.warn_if_never_measured(run.rows)
        results = run.results()
        pooled = results.pooled if run.instance.reports_all else None  # a site's comes once all have finished
        record("finished", **file, message=run.early_end, assessment=results.assessment, pooled=pooled)
        return model

    def _checkpoints(self, run: Run, plan: PlannedRun) -> Checkpoints | None:
        folder = plan.id.checkpoint_folder
        if not folder:
            return None
        number = self.file_numbers[plan.id.place]
        own_settings = self._given | {"method": {number: self._given["method"][number]}}
        origin = Origin(own_settings, plan.automatic)
        return Checkpoints(folder, run.instance.reported_agents, origin, self.ranks)

    def _restore(self, run: Run, run_id: RunId, checkpoints: Checkpoints) -> None:
        saved = load_checkpoint(run, checkpoints)
        with self.ranks.barrier():
            if saved:
                require_resumable(run, saved, run_id.title)
                run.restore(saved)
            elif self.entry_of(run_id).get("status") == "finished":
                raise InputError(
                    f"{run_id.title} has finished, but no whole checkpoint of it is left, so resuming would start it "
                    "over. Use --overwrite for that, or another folder"
                )

    def _save_after_loss(self, run: Run, plan: PlannedRun, checkpoints: Checkpoints | None, error: LostError) -> None:
        """Save what a site has when it has lost the others, and add that to the error."""
        file = {}
        if checkpoints and (snapshot := run.last_whole_snapshot()):
            checkpoints.save(snapshot, keep_all=True)  # a site that was lost may have only an older one
            file = self._write_model(run, plan, run.model())
            error.args = (f"{error}. Step {snapshot['step']} is saved, and our own model. {AFTER_A_LOSS}",)
        self._record(run, plan, "stopped", message=str(error), **file)

    def _write_model(self, run: Run, plan: PlannedRun, model: nn.Module | None) -> dict[str, Any]:
        """Write a run's model, and return what its entry says of the file."""
        if model is None or not self.out:
            return {}
        name = plan.id.file_name
        checksum = self._outputs.write_model(name, plan.id.seed, model, run.instance.task.schema)
        return {"model": model_name(name), "model_sha256": self.ranks.gather(checksum)[0]}

    def _record(self, run: Run, plan: PlannedRun, status: str, **more: Any) -> None:
        earlier_notes = self.entry_of(plan.id).get("notes", [])  # if it is resumed
        notes = list(dict.fromkeys([*earlier_notes, *self.notes.recent]))
        entry = describe_run(run, plan.automatic) | {"status": status, "notes": notes}
        if run.private_objective:
            entry["privacy"] = describe_privacy(run, is_running=status == "running")
        self._outputs.record(run.label, entry | {key: value for key, value in more.items() if value})


def share_budget(jobs: Sequence[Job], out: Path | None) -> None:
    """Give an experiment's jobs one privacy budget, with its ledger in `out`, unless their messages are simulated."""
    first = jobs[0]
    all_privacy = [job.settings.privacy for job in jobs]
    is_private = any(privacy and not privacy.repeatable for privacy in all_privacy)
    sends = bool(first.site) or first.ranks.size > 1
    has_spent = bool(out and has_ledger(out))
    if sends and has_spent and not is_private:
        raise InputError(
            f"earlier runs in {out} were private, and this one would send exact gradients of the same rows. Put "
            "[privacy] back, or use another folder if that is meant"
        )
    # One process may go on with a run that several began, and must then keep their ledger.
    if not (is_private and (sends or has_spent)):
        return
    privacy = all_privacy[0]
    if len({each and (each.epsilon, each.delta, each.repeatable) for each in all_privacy}) > 1:
        raise InputError(
            "at sites and across processes all cases share one privacy budget, so they need the same privacy.epsilon "
            "and privacy.delta. Compare budgets in the simulator"
        )
    if not out:
        raise InputError("privacy at a site or across processes needs out=, the folder that keeps the budget's ledger")
    assert privacy
    runs = [run_id.budget_key for job in jobs for run_id in job.run_ids]
    budget = Budget(privacy, runs, out, is_site=bool(first.site), resumes=first.resume)
    for job in jobs:
        job.budget = budget


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
