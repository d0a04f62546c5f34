"""One site's job: one method with one seed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from thinwire.errors import InputError
from thinwire.exchange.gauged import UnsoundError
from thinwire.folders import Folder
from thinwire.graphs.conditions import Conditions
from thinwire.link_events import EVENTS
from thinwire.methods.base import Method
from thinwire.sites.membership import LostError
from thinwire.sites.site import Site, connect, require_one_roster
from thinwire.training.at_site.events import EventsFile
from thinwire.training.at_site.resuming import load_in_lockstep
from thinwire.training.at_site.run import SiteRun
from thinwire.training.at_site.stage import SiteStage
from thinwire.training.checkpoints import Checkpoints, newest_value
from thinwire.training.job import Job
from thinwire.training.run import Run
from thinwire.training.stage import Stage
from thinwire.training.state import Flat
from thinwire.transport.collectives import Collectives

OWN_KEYS = ("site", "device", "timeout", "title", "report", "problem")
"""Sites may differ in these."""
WHAT_NEXT = "Continue with --resume, or if the others have finished, copy the model of one of them"


@dataclass
class SiteJob(Job):
    """Its `team` is this process alone. `conditions` has the lag as its `delay`."""

    site: Site = field(kw_only=True)
    conditions: Conditions = field(kw_only=True)

    def __post_init__(self) -> None:
        self.described = self.described | {"site": self.site.name}
        super().__post_init__()
        if len(self._runs) > 1:
            raise InputError(f"a site trains one method with one seed, and this asks for {len(self._runs)} runs")
        if self.settings.output != "last":
            raise InputError('a site may miss the step that output = "random" draws. Remove that')
        if self.settings.stop_at:
            raise InputError("a site measures on its own data, so sites would not agree on stop_at. Remove it")
        self._events = EventsFile()

    @property
    def shared_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._given.items() if key not in OWN_KEYS}

    def check_start(self) -> None:
        super().check_start()
        if self.out:
            Folder(self.out).require_free([EVENTS])

    def train(self) -> Iterator[tuple[str, int, nn.Module | None]]:
        facts = self.out and self.resume and newest_value(self.out / "checkpoints" / self._runs[0], "facts")
        with self.site:
            self._sites = connect(self.site, self.shared_settings, self.settings.timeout, self.conditions, facts or ())
            self._sites.member.on_event = self._events.add
            require_one_roster(self.site)
            yield from super().train()

    def _setting_up(self) -> Collectives:
        return self._sites

    def _open(self, stage: Stage, prepared: list[Method]) -> None:
        if self._sites.is_in_lockstep and len(set(self._sites.gather(self.resume))) > 1:
            raise InputError("this method needs every site at one step, so start all of them with --resume, or none")
        super()._open(stage, prepared)
        if self._outputs:
            self._events.open(self._outputs.folder)

    def _start_run(self, method: Method, stage: Stage) -> Run:
        assert isinstance(stage, SiteStage)
        return SiteRun(method, stage, lambda: self._stopping.is_wanted)

    def _end_early(self, run: Run, reason: str) -> None:
        """The others go on, so there is no mean model to end with."""
        self._stopping.is_wanted = True

    def _load(self, run: Run, checkpoints: Checkpoints) -> Flat | None:
        assert isinstance(run, SiteRun)
        return load_in_lockstep(run, checkpoints) if self._sites.is_in_lockstep else checkpoints.load()

    def _loop(self, run: Run, checkpoints: Checkpoints | None) -> bool:
        assert isinstance(run, SiteRun)
        try:
            return super()._loop(run, checkpoints)
        except UnsoundError as error:
            self._record(run, "diverged", message=str(error))
            raise
        except LostError as error:
            if checkpoints and self._outputs and (snapshot := run.last_whole_snapshot()):
                checkpoints.save(snapshot, keep_all=True)  # a site that was lost may have only an older one
                name = self._write_model(self._runs[0], run.model(), run.stage)
                error.args = (f"{error}. Step {snapshot['step']} is saved, and our own model. {WHAT_NEXT}",)
                self._record(run, "stopped", message=str(error), model=name)
            else:
                self._record(run, "stopped", message=str(error))
            raise
