"""Every method with every seed: the start-up checks, the loop, checkpoints and results."""

import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from thinwire.errors import InputError, RunError
from thinwire.methods.base import Method
from thinwire.network.team import Team
from thinwire.training import outputs
from thinwire.training.checkpoints import Checkpoints, saved_settings
from thinwire.training.evaluation import Metrics
from thinwire.training.progress import Display, Notes
from thinwire.training.run import Run
from thinwire.training.settings import RunSettings, require_agreement, require_unchanged
from thinwire.training.stage import Stage
from thinwire.training.summary import describe_method, describe_stage, fingerprint

log = logging.getLogger("thinwire")

SECONDS_BETWEEN_CHECKPOINTS = 300


class StoppedError(RunError):
    """A signal asked the job to stop, and it has saved."""


@dataclass
class Job:
    """`stage` makes one seed's data, model and graph. `described` says, in JSON, what they are made from."""

    stage: Callable[[int], Stage]
    methods: Sequence[Method]
    settings: RunSettings
    described: dict[str, Any]
    team: Team
    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    display: Display = field(default_factory=Display)

    def __post_init__(self) -> None:
        self.rows: list[Metrics] = []
        self.summary: dict[str, Any] = {}
        self._notes, self._stop_wanted = Notes(self.team.leads), False
        labels = [method.label or method.name for method in self.methods]
        for label in labels:
            if labels.count(label) > 1:
                raise InputError(f"two methods have the label {label!r}. Give each its own `label`")
        given = self.settings.model_dump(mode="json") | self.described
        self._given = json.loads(json.dumps(given | {"method": list(map(describe_method, self.methods))}))

    def train(self) -> Iterator[tuple[str, int, nn.Module | None]]:
        """Yields each run's label, seed and model as it ends. A run that diverged has no model."""
        log.addFilter(self._notes)
        try:
            for seed in self.settings.seeds:
                stage = self.stage(seed)
                self.columns = _columns(stage)
                stage.check_data()
                prepared = [(stage.prepare(method), self._take_notes()) for method in self.methods]
                if seed == self.settings.seeds[0]:
                    self._open(stage, [method for method, _ in prepared])
                for index, (method, notes) in enumerate(prepared):
                    self._notes.recent = notes
                    run = Run(method, stage)
                    yield run.label, seed, self._train(run, f"{index + 1}-{outputs.safe_name(run.label)}-seed-{seed}")
                    del run  # before the next one allocates its state
        finally:
            log.removeFilter(self._notes)

    def check_start(self) -> None:
        """Refuse ranks that differ, and a folder that is taken. Call this before `train`."""
        self.resume |= any(self.team.gather(bool(self.out and outputs.is_restart(self.out))))
        with self.team.sharing_errors():
            require_agreement(self._given | {"resume": self.resume, "writes results": self.out is not None}, self.team)
            if self.out:
                outputs.claim_folder(self.out, resume=self.resume, overwrite=self.overwrite)
            elif self.resume:
                raise InputError("resume=True needs out=, the folder that holds the checkpoints")

    def _open(self, stage: Stage, prepared: list[Method]) -> None:
        """Nothing is written or removed until every setting has passed."""
        self._given["problem"] = fingerprint(stage)
        require_agreement(self._given, self.team)
        earlier = None
        with self.team.sharing_errors():
            if self.out and self.resume:
                earlier = outputs.read_summary(self.out)
                if saved := (earlier or {}).get("given") or saved_settings(self.out / "checkpoints"):
                    require_unchanged(saved, self._given)
        with self.team.sharing_errors():
            if self.out and not self.resume:
                outputs.clear_folder(self.out)
        if self.out:
            outputs.mark_launch(self.out)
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

    def _train(self, run: Run, name: str) -> nn.Module | None:
        agents = run.stage.task.agents
        checkpoints = Checkpoints(self.out / "checkpoints" / name, agents, self._given, self.team) if self.out else None
        if checkpoints and self.resume:
            self._restore(run, checkpoints)
        with self._stopping_on_signals(), self.display.showing(run):
            stopped = self._loop(run, checkpoints)
        self.rows += [dict.fromkeys(self.columns) | row for row in run.rows]
        model = None if stopped or run.divergence else run.model()
        if stopped:
            self._record(run, "stopped")
            raise StoppedError(f"stopped and saved at step {run.step} of {run.label!r}. Continue with --resume")
        if model is None:
            self._record(run, "diverged", message=run.divergence)
            log.warning("%s: %s", run.label, run.divergence)
        elif self.out:
            schema = run.stage.task.schema
            if self.team.leads:
                outputs.write_model(
                    self.out / "models" / f"{name}.safetensors", model, schema.to_json() if schema else None
                )
            self._record(run, "finished", model=f"models/{name}.safetensors")
        else:
            self._record(run, "finished")
        return model

    def _restore(self, run: Run, checkpoints: Checkpoints) -> None:
        saved = checkpoints.load()
        with self.team.sharing_errors():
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
            return self._stop_wanted, timed and time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS

        if run.evaluation_is_due and not (run.rows and run.rows[-1]["step"] == run.step):
            run.evaluate()
        table = outputs.MetricsFile(self.out / "metrics.csv", self.columns) if self.out and self.team.leads else None
        if table:
            table.begin(run.label, run.stage.seed, run.rows)
        self._record(run, "running")
        self.display.update(run)
        while not run.is_over:
            stop, save = run.advance(wishes, every)
            if run.evaluation_is_due and not run.divergence:
                row = run.evaluate()
                if table:
                    table.add(row)
            self.display.update(run)
            due = run.step == run.steps or (every and run.step % every == 0)
            if checkpoints and not run.divergence and (stop or save or due):
                checkpoints.save(run.snapshot())
                saved_at = time.monotonic()
            if stop and not run.is_over:
                return True
        return False

    def _record(self, run: Run, status: str, **more: Any) -> None:
        record = {"seed": run.stage.seed, "status": status, "steps": run.step, "notes": self._notes.recent, **more}
        record["evaluation_bytes_per_agent"] = run.counts()["evaluation_bytes"] / run.stage.task.agents
        if run.step_size:
            record |= {"step_det_root": float(run.step_size.det_root), "step_rule": run.step_size.facts}
        if run.output_step is not None:
            record["output_step"] = run.output_step
        entry = self.summary["methods"][run.label]
        by_seed = {other["seed"]: other for other in entry["runs"]} | {run.stage.seed: record}
        entry["runs"] = list(by_seed.values())
        if self.out and self.team.leads:
            outputs.write_summary(self.out, self.summary)

    def _take_notes(self) -> list[str]:
        notes, self._notes.recent = self._notes.recent, []
        return notes

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM ask for a checkpoint and a stop. A second Ctrl-C stops at once."""

        def ask_to_stop(number: int, frame: object) -> None:
            self._stop_wanted = True
            if number == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.default_int_handler)

        can_save = self.out and threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM) if can_save}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _columns(stage: Stage) -> list[str]:
    columns = [*outputs.COLUMNS, *(prefix + name for name in stage.task.metrics for prefix in ("", "test_"))]
    for name in columns:
        if columns.count(name) > 1 or name != name.strip():
            raise InputError(f"a metric cannot be called {name!r}, as that column is taken or has spaces around it")
    return columns
