"""The callback for Lightning's `Trainer`."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy

from thinwire.errors import InputError
from thinwire.frontends.around_optimizer import LateOptimizer
from thinwire.frontends.trainers.callback import MakeRounds, RoundsCallback
from thinwire.frontends.trainers.schedulers import MovableScheduler, follows_steps


class LightningRounds(RoundsCallback, Callback):
    """Runs the rounds in a `Trainer`. Its state is part of each checkpoint, which Lightning writes in one piece.

    Args:
        has_foreign_ranks: whether the other ranks of `torchrun` are other sites.
    """

    def __init__(self, trainer: Any, make_rounds: MakeRounds, has_foreign_ranks: bool) -> None:
        super().__init__(trainer, make_rounds)
        self._saved: dict[str, Any] | None = None
        self._stepped_by_lightning: list[MovableScheduler] = []
        self._stepped_by_us: list[MovableScheduler] = []
        self._own_limits = (trainer.fit_loop.max_epochs, trainer.fit_loop.max_steps)
        """The user's `max_epochs` and `max_steps`, which are put back when training ends."""
        self._steps_in_an_epoch = 1
        """At the site with the most rows."""
        self._has_short_epochs = False
        self._last_step = 0
        if has_foreign_ranks:
            _make_alone(trainer)

        # No event comes between loading the data and making the schedulers, which may ask for the number of steps.
        self._plain_setup_optimizers = trainer.strategy.setup_optimizers
        trainer.strategy.setup_optimizers = self._setup_optimizers
        trainer.callbacks.insert(0, self)  # the others must see the step after a rejoin

    def _setup_optimizers(self, trainer: Any) -> None:
        own_steps = trainer.estimated_stepping_batches
        if not 0 < own_steps < math.inf:
            raise InputError("the sites must agree on a number of steps, so give the Trainer max_steps")
        self._start(trainer.lightning_module, LateOptimizer(own_steps, self._make_optimizer))

    def _make_optimizer(self, steps: int) -> torch.optim.Optimizer:
        """Have the module make its optimizer and schedulers, as if its epochs were as long as the largest site's."""
        trainer = self._trainer
        loop = trainer.fit_loop
        loop.setup_data()
        self._own_limits = (loop.max_epochs, loop.max_steps)
        own_batches = loop.max_batches
        if loop.max_epochs > 0 and trainer.estimated_stepping_batches < steps:
            loop.max_batches = math.ceil(steps / loop.max_epochs) * trainer.accumulate_grad_batches
        self._steps_in_an_epoch = math.ceil(min(loop.max_batches / trainer.accumulate_grad_batches, steps))
        self._has_short_epochs = loop.max_batches != own_batches
        loop.epoch_loop.max_steps = steps
        self._plain_setup_optimizers(trainer)
        loop.max_batches = own_batches
        loop.max_epochs = -1  # the steps alone end training, as a site that rejoins may have to take some again
        if len(trainer.optimizers) != 1:
            raise InputError("attach takes one optimizer. For several, give each a Gossip or a Relay of its own")
        return trainer.optimizers[0]

    # Lightning's events

    def state_dict(self) -> dict[str, Any]:
        return self.rounds.state_dict() if self.rounds else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert self.rounds
        if self._saved:
            self.rounds.load_state_dict(self._saved)
            self.rounds.catch_up()
            self._saved = None
        elif trainer.ckpt_path:
            raise InputError(
                f"{trainer.ckpt_path} is no checkpoint of training with other sites. To start from its weights, load "
                "those into the model, and do not resume"
            )
        self._stepped_by_lightning = []
        self._stepped_by_us = []
        for config in filter(lambda each: follows_steps(each.scheduler), trainer.lr_scheduler_configs):
            is_by_epoch = config.interval == "epoch"
            period = config.frequency * (self._steps_in_an_epoch if is_by_epoch else 1)
            scheduler = MovableScheduler(config.scheduler, trainer.global_step, period)
            if is_by_epoch and self._has_short_epochs and module.automatic_optimization:
                config.frequency = sys.maxsize  # our own epochs would run it ahead of the other sites'
                self._stepped_by_us.append(scheduler)
            else:
                self._stepped_by_lightning.append(scheduler)
        self._last_step = trainer.global_step
        self._follow_rounds()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._follow_rounds()
        if trainer.global_step >= trainer.max_steps:
            self._finish()
            trainer.should_stop = True  # which has it validate once more, even within an epoch

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._finish()
        trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = self._own_limits

    def _follow_rounds(self) -> None:
        assert self.rounds
        trainer = self._trainer
        step = self.rounds.step
        for scheduler in self._stepped_by_lightning:
            scheduler.move(trainer.global_step, step)
        for scheduler in self._stepped_by_us:
            scheduler.move(self._last_step, step)
        self._last_step = step
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.manual_optimization.optim_step_progress.total.completed = step


def _make_alone(trainer: Any) -> None:
    """Set the Trainer up again as the only process on its device, with checkpoints of its own."""
    strategy = trainer.strategy
    if isinstance(strategy, ParallelStrategy):
        assert strategy.parallel_devices
        trainer._accelerator_connector.strategy = SingleDeviceStrategy(
            strategy.parallel_devices[strategy.local_rank],
            strategy.accelerator,
            strategy.checkpoint_io,
            strategy.precision_plugin,
        )
    # Without this, sites that shuffle one data set would all take the same batches.
    torch.manual_seed((torch.initial_seed() + int(os.environ["RANK"])) % 2**64)
    for saver in trainer.checkpoint_callbacks:
        folder = saver.dirpath or Path(trainer.default_root_dir, "checkpoints")
        saver.dirpath = os.path.realpath(Path(folder, f"site-{os.environ['RANK']}"))
