"""Takes one run to its end, with its evaluations, its checkpoints and what it shows on the way."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from thinwire.training.checkpoints import Checkpoints
from thinwire.training.outputs import Outputs
from thinwire.training.progress import Display
from thinwire.training.run import Run
from thinwire.training.stopping import Stopping

SECONDS_BETWEEN_CHECKPOINTS = 300
"""Unless `checkpoint_every` gives a number of steps."""


@dataclass
class Loop:
    """The work between a run's stretches of training. Every process calls `train`."""

    run: Run
    columns: Sequence[str]
    checkpoints: Checkpoints | None
    outputs: Outputs
    stopping: Stopping
    display: Display
    _saved_at: float = field(default_factory=time.monotonic)

    def train(self, on_begin: Callable[[], None]) -> bool:
        """Train, and return whether the run was stopped before its end. `on_begin` is called before the first step."""
        run = self.run
        self._look_at_start()
        self.outputs.begin(run.label, run.instance.seed, run.rows)
        on_begin()
        self.display.update(run)
        if run.early_end and not run.step:
            self._save()
        every = run.settings.checkpoint_every
        for must_stop, is_time_to_save in run.stretches(self._wishes, pause_every=every):
            if run.evaluation_is_due and not run.divergence:
                row = run.evaluate()
                self._consider_ending()
                self.outputs.add(row)
            self.outputs.keep_up()
            self.display.update(run)
            is_step_to_save = run.is_over or (every and run.step % every == 0)
            if (must_stop or is_time_to_save or is_step_to_save) and not run.divergence:
                self._save()
            if must_stop and not run.is_over:
                return True
        return False

    def _look_at_start(self) -> None:
        """Evaluate a new run. One that resumes at an evaluation is only judged again, as its settings may be new."""
        if self.run.is_evaluated:
            self.run.judge()
            self._consider_ending(asks_callback=False)
        elif self.run.evaluation_is_due:
            self.run.evaluate()
            self._consider_ending()

    def _wishes(self) -> tuple[bool, bool]:
        """Return whether this process wants to stop, and whether it wants to save."""
        saves_by_clock = self.checkpoints is not None and self.run.settings.checkpoint_every is None
        is_time_to_save = saves_by_clock and time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        return self.stopping.is_wanted, is_time_to_save

    def _save(self) -> None:
        if self.checkpoints:
            self.checkpoints.save(self.run.snapshot())
            self._saved_at = time.monotonic()

    def _consider_ending(self, asks_callback: bool = True) -> None:
        """End the run if its newest row meets the target, or if the callback says so."""
        run = self.run
        row = dict.fromkeys(self.columns) | run.rows[-1]
        asked = self.stopping.ask_callback(row) if asks_callback else None
        reason = self.stopping.reached(row) or asked
        if not reason or run.is_over:
            return
        if run.instance.reports_all:
            run.end_early(reason)
        else:  # the other sites go on, so there is no mean model to end with
            self.stopping.is_wanted = True
