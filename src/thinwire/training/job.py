"""Every method with every seed: the start-up checks, the loop, checkpoints and results."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from torch import nn

from thinwire.errors import InputError, RunError
from thinwire.folders import Folder
from thinwire.folders.layout import RESULTS, model_name, run_name
from thinwire.methods.base import Method
from thinwire.training import claims, outputs
from thinwire.training.attempts import Attempts
from thinwire.training.automatic import automatic_values
from thinwire.training.checkpoints import Checkpoints, Origin, saved_origins
from thinwire.training.evaluation import Metrics
from thinwire.training.progress import Display, Notes
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings, defaults_of, require_agreement
from thinwire.training.stage import Stage
from thinwire.training.state import Flat
from thinwire.training.stopping import Callback, StoppedError, Stopping
from thinwire.training.summary import describe_method, describe_run, describe_stage, fingerprint
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")

SECONDS_BETWEEN_CHECKPOINTS = 300


@dataclass
class Job:
    """`stage` makes one seed's data, model and graph. `described` says what they are made from, in JSON or settings.

    Call `check_start`, then `train`, and `close` once nothing more is to be written to `out`.
    """

    stage: Callable[[int, Collectives], Stage]
    methods: Sequence[Method]
    settings: RunSettings
    described: dict[str, Any]
    team: Collectives
    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    display: Display = field(default_factory=Display)
    base: Path | None = None
    """The folder at which the paths in `described` start."""
    callback: Callback | None = None
    on_end: Callable[[Run], None] = lambda run: None

    def __post_init__(self) -> None:
        self.rows: list[Metrics] = []
        self.summary: dict[str, Any] = {}
        self._notes, self._stopping = Notes(self.team.leads), Stopping(self.settings.stop_at, self.callback, self.team)
        labels = [method.label or method.name for method in self.methods]
        for label in labels:
            if labels.count(label) > 1:
                raise InputError(f"two methods have the label {label!r}. Give each its own `label`")
        given = self.settings.model_dump(mode="json") | to_jsonable_python(self.described)
        self._given = json.loads(json.dumps(given | {"method": list(map(describe_method, self.methods))}))
        self._names = {seed: [run_name(*each, seed) for each in enumerate(labels)] for seed in self.settings.seeds}
        self._runs = [name for names in self._names.values() for name in names]
        self._attempts = Attempts()
        self._outputs: outputs.Outputs | None = None
        self._lock = ExitStack()

    def check_start(self) -> None:
        """Refuse ranks that differ, and a folder that is taken."""
        self.resume |= any(self.team.gather(bool(self.out and claims.is_restart(self.out))))
        with self.team.barrier():
            require_agreement(self._given | {"resume": self.resume, "writes results": self.out is not None}, self.team)
            if self.out:
                claims.require_fit_for_runs(Folder(self.out), self._runs, resume=self.resume, overwrite=self.overwrite)
            elif self.resume:
                raise InputError("resume=True needs out=, the folder that holds the checkpoints")

    def rehearse(self) -> None:
        """Refuse what `train` would before its first step, and write nothing."""
        log.addFilter(silence := Notes(shown=False, own_shown=False))
        try:
            stage = self._checked_stage(self.settings.seeds[0])
            for method in self.methods:
                stage.prepare(method)
        finally:
            log.removeFilter(silence)

    def train(self) -> Iterator[tuple[str, int, nn.Module | None]]:
        """Yields each run's label, seed and model as it ends. A run that diverged has no model."""
        if self.out and self.resume:
            self._attempts = Attempts(saved_origins(self.out / "checkpoints", self.team))
        log.addFilter(self._notes)
        try:
            for seed in self.settings.seeds:
                stage = self._checked_stage(seed)
                prepared = self._prepare(stage)
                if seed == self.settings.seeds[0]:
                    self._open(stage, [method for method, _ in prepared])
                for index, (method, notes) in enumerate(prepared):
                    self._notes.recent = notes
                    run = self._start_run(method, stage)
                    model = self._train(run, index)
                    self.on_end(run)
                    yield run.label, seed, model
                    del run  # before the next one allocates its state
            if self._outputs:
                self._outputs.flush()
        finally:
            log.removeFilter(self._notes)

    def close(self) -> None:
        with self._lock, suppress(RunError):  # only an error leaves something unwritten, and that one is to be shown
            if self._outputs:
                self._outputs.flush()

    def _checked_stage(self, seed: int) -> Stage:
        stage = self.stage(seed, self._setting_up())
        self.columns = outputs.columns_of(stage.task)
        self._stopping.require_measured(self.columns, stage)
        stage.check_data()
        return stage

    def _setting_up(self) -> Collectives:
        return self.team

    def _start_run(self, method: Method, stage: Stage) -> Run:
        return Run(method, stage)

    def _load(self, run: Run, checkpoints: Checkpoints) -> Flat | None:
        return checkpoints.load()

    def _prepare(self, stage: Stage) -> list[tuple[Method, list[str]]]:
        """Each method, with the notes that it gave."""
        runs = zip(self._names[stage.seed], self.methods, strict=True)
        return [(stage.prepare(self._attempts.continued(*run, stage)), self._take_notes()) for run in runs]

    def _open(self, stage: Stage, prepared: list[Method]) -> None:
        """No result is written or removed until every setting has passed."""
        self._given["problem"] = fingerprint(stage)
        require_agreement(self._given, self.team)
        keeps_disk = self.out and self._lock.enter_context(claims.locked(self.out, self.team))
        folder, earlier = None, None
        with self.team.barrier():
            if self.out and keeps_disk:  # again, as another job may have had the folder since the start
                folder = Folder(self.out)
                claims.require_fit_for_runs(folder, self._runs, resume=self.resume, overwrite=self.overwrite)
            if self.out and self.resume:
                earlier = outputs.read_summary(self.out)
                defaults = defaults_of(self.settings) | defaults_of(self.described | {"method": list(self.methods)})
                methods = list(zip(self.methods, prepared, strict=True))
                self._attempts.require_unchanged(earlier, self._given, defaults, methods)
        with self.team.barrier():
            if folder and not self.resume:
                folder.clear(RESULTS)
            if folder:
                folder.claim_checkpoints(self._runs)
            if self.out:
                claims.mark_launch(self.out)
        self._describe(stage, prepared, earlier)
        if folder and self.team.leads:
            self._outputs = outputs.Outputs(folder, self.summary, self.columns, len(self._runs))

    def _describe(self, stage: Stage, prepared: list[Method], earlier: dict[str, Any] | None) -> None:
        filled = {"eval_every": self.settings.interval(self.settings.steps), "dtype": str(stage.task.dtype)[6:]}
        settings: dict[str, Any] = {
            key: value for key, value in self._given.items() if key not in ("problem", "title")
        } | filled
        settings["method"] = list(map(describe_method, prepared))
        self.summary = {"format": outputs.FORMAT, "title": self.described.get("title", "thinwire"), "methods": {}}
        for method, described in zip(prepared, settings["method"], strict=True):
            runs = (earlier or {}).get("methods", {}).get(described["label"], {}).get("runs", [])
            entry = {"name": method.name, "family": method.family, "settings": described, "runs": runs}
            self.summary["methods"][described["label"]] = entry
        self.summary |= {"settings": settings, "given": self._given, **describe_stage(stage)}

    def _train(self, run: Run, index: int) -> nn.Module | None:
        name, checkpoints = self._names[run.stage.seed][index], None
        self._automatic = automatic_values(self.methods[index], run.method)
        if self.out:
            origin = Origin(self._given | {"method": {index: self._given["method"][index]}}, self._automatic)
            checkpoints = Checkpoints(self.out / "checkpoints" / name, run.stage.reported_agents, origin, self.team)
        if checkpoints and self.resume:
            self._restore(run, checkpoints)
        with self._stopping.on_signals(can_save=bool(self.out)), self.display.showing(run):
            stopped = self._loop(run, checkpoints)
        self.rows += [dict.fromkeys(self.columns) | row for row in run.rows]
        if run.divergence:
            self._record(run, "diverged", message=run.divergence)
            log.warning("%s: %s", run.label, run.divergence)
            return None
        model = run.model()
        file = self._write_model(name, model, run.stage)
        if stopped:
            self._record(run, "stopped", model=file)
            saved = "and saved at step {} of {!r}. Continue with --resume" if self.out else "at step {} of {!r}"
            raise StoppedError("stopped " + saved.format(run.step, run.label))
        self._stopping.warn_if_never_measured(run.rows)
        self._record(run, "finished", model=file, message=run.early_end, assessment=run.assessment())
        return model

    def _write_model(self, run: str, model: nn.Module, stage: Stage) -> str | None:
        """Returns its place in the folder."""
        if self._outputs:
            recipe = {key: self._given[key] for key in ("model", "data")} | {"seed": stage.seed}
            if self.base:
                recipe["folder"] = os.path.relpath(self.base.resolve(), self._outputs.folder.path.resolve() / "models")
            self._outputs.write_model(model_name(run), model, stage.task.schema, recipe)
        return model_name(run) if self.out else None

    def _restore(self, run: Run, checkpoints: Checkpoints) -> None:
        saved = self._load(run, checkpoints)
        with self.team.barrier():
            earlier = [other for other in self.summary["methods"][run.label]["runs"] if other["seed"] == run.stage.seed]
            if saved:
                run.restore(saved)
            elif earlier and earlier[0]["status"] == "finished":
                raise InputError(
                    f"{run.label!r} has finished, but no whole checkpoint of it is left, so resuming would start it "
                    "over. Use --overwrite for that, or another folder"
                )

    def _loop(self, run: Run, checkpoints: Checkpoints | None) -> bool:
        """Returns whether a signal stopped the run."""
        every, saved_at = self.settings.checkpoint_every, time.monotonic()
        timed = checkpoints is not None and every is None

        def wishes() -> tuple[bool, bool]:
            return self._stopping.is_wanted, timed and time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS

        if run.rows and run.rows[-1]["step"] == run.step:
            run.judge()
            self._consider_ending(run, is_new=False)
        elif run.evaluation_is_due:
            run.evaluate()
            self._consider_ending(run)
        if self._outputs:
            self._outputs.begin(run.label, run.stage.seed, run.rows)
        self._record(run, "running")
        self.display.update(run)
        if checkpoints and run.early_end and not run.step:
            checkpoints.save(run.snapshot())
        while not run.is_over:
            stop, save = run.advance(wishes, every)
            if run.evaluation_is_due and not run.divergence:
                row = run.evaluate()
                self._consider_ending(run)
                if self._outputs:
                    self._outputs.add(row)
            if self._outputs:
                self._outputs.keep_up()
            self.display.update(run)
            due = run.is_over or (every and run.step % every == 0)
            if checkpoints and not run.divergence and (stop or save or due):
                checkpoints.save(run.snapshot())
                saved_at = time.monotonic()
            if stop and not run.is_over:
                return True
        return False

    def _consider_ending(self, run: Run, is_new: bool = True) -> None:
        row = dict.fromkeys(self.columns) | run.rows[-1]
        asked = self._stopping.ask_callback(row) if is_new else None
        if (reason := self._stopping.reached(row) or asked) and not run.is_over:
            self._end_early(run, reason)

    def _end_early(self, run: Run, reason: str) -> None:
        run.end_early(reason)

    def _record(self, run: Run, status: str, **more: Any) -> None:
        record = describe_run(run, self._automatic) | {"status": status, "notes": self._notes.recent}
        record |= {key: value for key, value in more.items() if value}
        entry = self.summary["methods"][run.label]
        by_seed = {other["seed"]: other for other in entry["runs"]} | {run.stage.seed: record}
        entry["runs"] = list(by_seed.values())
        if self._outputs:
            self._outputs.summary_changed()

    def _take_notes(self) -> list[str]:
        notes, self._notes.recent = self._notes.recent, []
        return notes
