"""The callback for Hugging Face's `Trainer`."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import TrainerCallback, set_seed

from thinwire.errors import InputError
from thinwire.frontends.around_optimizer import LateOptimizer
from thinwire.frontends.trainers.callback import MakeRounds, RoundsCallback
from thinwire.frontends.trainers.schedulers import MovableScheduler, follows_steps
from thinwire.transport.gloo import is_grouped
from thinwire.writing import replacing

log = logging.getLogger("thinwire")

OUR_FILE = "thinwire.pt"
COMMON_MODEL = "common-model"
LAST_FILE = "trainer_state.json"
"""The Trainer writes a checkpoint file by file, and this one last."""
LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class TrainerRounds(RoundsCallback, TrainerCallback):
    """Runs the rounds in a `Trainer`. It also wraps some of its methods, for which there are no events.

    Args:
        has_foreign_ranks: whether the other ranks of `torchrun` are other sites.
    """

    def __init__(self, trainer: Any, make_rounds: MakeRounds, has_foreign_ranks: bool) -> None:
        if not hasattr(trainer, "_run_epoch"):
            raise InputError(f"attach needs transformers 5.3 or later, and this is {transformers.__version__}")
        if trainer.model_init:
            raise InputError("with model_init the Trainer replaces its model when it starts. Give it model= instead")
        super().__init__(trainer, make_rounds)
        self._checkpoint: Path | None = None
        self._scheduler: MovableScheduler | None = None
        if has_foreign_ranks:
            _make_alone(trainer)

        self._plain_train = trainer.train
        self._plain_save = trainer._save_checkpoint
        self._plain_load_best_model = trainer._load_best_model
        self._plain_lengths = trainer.set_initial_training_values
        self._plain_run_epoch = trainer._run_epoch
        trainer.train = self._train
        trainer._save_checkpoint = self._save
        trainer.set_initial_training_values = self._lengths_with_spare_epochs
        trainer._load_best_model = self._load_best_model
        trainer._run_epoch = self._run_epoch
        trainer.callback_handler.callbacks.insert(0, self)  # the others must see the step after a rejoin

    # In place of the Trainer's methods

    def _train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, **options: Any) -> Any:
        trainer = self._trainer
        self._checkpoint = _checkpoint_to_resume(resume_from_checkpoint, Path(trainer.args.output_dir))
        self._start(trainer.model, LateOptimizer(self._own_steps(), self._make_optimizer))
        return self._plain_train(self._checkpoint and str(self._checkpoint), **options)

    def _own_steps(self) -> int:
        args = self._trainer.args
        if args.max_steps > 0:
            return args.max_steps
        batches = len(self._trainer.get_train_dataloader())
        return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))

    def _make_optimizer(self, steps: int) -> torch.optim.Optimizer:
        self._trainer.args.max_steps = steps
        return self._trainer.create_optimizer()

    def _lengths_with_spare_epochs(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        """Return the Trainer's lengths of training, with epochs to spare, as a site that rejoins may repeat steps."""
        epochs, *others = self._plain_lengths(*arguments, **options)
        return 2 * epochs + 1, *others

    def _run_epoch(self, *arguments: Any, **options: Any) -> None:
        """Run an epoch, unless the site is at the end already. The Trainer looks at that only after a step."""
        trainer = self._trainer
        if trainer.state.global_step < trainer.state.max_steps:
            self._plain_run_epoch(*arguments, **options)
        else:
            trainer.control.should_training_stop = True

    def _save(self, model: Any, trial: Any) -> None:
        """Save a checkpoint. Our state goes first, so that one that has the Trainer's last file is whole."""
        assert self.rounds
        trainer = self._trainer
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        saved = self.rounds.state_dict()
        if trainer.args.should_save:  # a site's first rank
            (folder / LAST_FILE).unlink(missing_ok=True)
            with replacing(folder / OUR_FILE) as partial:
                torch.save(saved, partial)
        self._plain_save(model, trial)

    def _load_best_model(self) -> None:
        """Go back to the best checkpoint, as the user has asked. If that is an earlier one, it is this site's own.

        So the sites' common model is saved first, in a folder that the Trainer's limit on checkpoints does not clear.
        """
        trainer = self._trainer
        self._finish()
        common = Path(trainer.args.output_dir, COMMON_MODEL)
        trainer.save_model(str(common), _internal_call=True)  # or `push_to_hub` would upload it
        self._plain_load_best_model()
        if _step_of(Path(trainer.state.best_model_checkpoint)) < trainer.state.max_steps:
            log.warning("this site ends with its own best model. The sites' common one is in %s", common)

    # The Trainer's events

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        assert self.rounds
        if self._checkpoint:
            self.rounds.load_state_dict(torch.load(self._checkpoint / OUR_FILE, "cpu", weights_only=True, mmap=True))
            self.rounds.catch_up()
        self._scheduler = MovableScheduler(lr_scheduler, state.global_step) if follows_steps(lr_scheduler) else None
        self._follow_rounds(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follow_rounds(state)
        if state.global_step >= state.max_steps:
            self._finish()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:  # perhaps early
            self._finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._finish()

    def _follow_rounds(self, state: Any) -> None:
        assert self.rounds
        if self._scheduler:
            self._scheduler.move(state.global_step, self.rounds.step)
        # The Trainer divides its sums of losses by the steps since these two, of which it has not taken the skipped.
        for name in ("_globalstep_last_logged", "_initial_global_step"):
            vars(self._trainer)[name] = vars(self._trainer).get(name, 0) + self.rounds.step - state.global_step
        state.global_step = self.rounds.step


def _checkpoint_to_resume(asked: str | os.PathLike[str] | bool | None, output: Path) -> Path | None:
    """Return the checkpoint that was asked for. For True, or one that a kill has cut short, the newest whole one."""
    if not asked:
        return None
    is_cut_short = asked is not True and _step_of(Path(asked)) and Path(asked).is_dir() and not _is_whole(Path(asked))
    if asked is not True and not is_cut_short:
        checkpoint: Path | None = Path(asked)
    else:
        folder = output if asked is True else Path(asked).parent
        numbered = sorted(filter(_step_of, folder.glob("checkpoint-*")), key=_step_of)
        checkpoint = next(filter(_is_whole, reversed(numbered)), None)
        if numbered and checkpoint != numbered[-1]:
            log.warning("passing over %s, which was not written to its end", numbered[-1])
    if checkpoint and not (checkpoint / OUR_FILE).exists():
        raise InputError(
            f"{checkpoint} has no {OUR_FILE}, so it is no checkpoint of training with other sites. To start from its "
            "weights, load those into the model, and do not resume"
        )
    return checkpoint


def _step_of(checkpoint: Path) -> int:
    """Return the step in a checkpoint's name, or 0 if the name is none of the Trainer's."""
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    return int(match[1]) if match else 0


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / LAST_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _make_alone(trainer: Any) -> None:
    """Set the Trainer up again as the only process on its device, with an output folder of its own."""
    args = trainer.args
    device = args.device
    rank = os.environ["RANK"]
    if is_grouped():  # Accelerate has made it, and with it only rank 0 would save its model
        torch.distributed.destroy_process_group()
    with _without_launcher(device):
        del vars(args)["_setup_devices"]  # a cached property, whose next use sets Accelerate's state anew
        args.local_rank = -1
        _ = args.device
        vars(args)["_setup_devices"] = device
        args._n_gpu = min(args._n_gpu, 1)
        trainer.create_accelerator_and_postprocess()
    args.output_dir = str(Path(args.output_dir, f"site-{rank}"))
    # Without this, sites that read one data set would all take the same batches.
    args.seed += int(rank)
    args.data_seed = None if args.data_seed is None else args.data_seed + int(rank)
    set_seed(args.seed)


@contextmanager
def _without_launcher(device: torch.device) -> Iterator[None]:
    before = dict(os.environ)
    for name in LAUNCHERS_VARIABLES:
        os.environ.pop(name, None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
