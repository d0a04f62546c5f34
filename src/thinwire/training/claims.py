"""Taking a folder for one job: it must be free, and stay so while the job writes."""

import os
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import Timeout

from thinwire.errors import InputError
from thinwire.folders import Folder, make_lock, require_folder
from thinwire.folders.layout import PRIVATE, RESULTS, checkpoint_files, model_name
from thinwire.folders.writing import writing
from thinwire.report.files import report_files
from thinwire.transport.collectives import Collectives

RESTARTS = "TORCHELASTIC_RESTART_COUNT"


def require_unused(folder: Folder, tops: Collection[str]) -> None:
    if found := folder.own_files(tops):
        resuming = "continue them with --resume, " * ("checkpoints" in tops)
        raise InputError(
            f"{folder.path} already holds results ({found[0]}). Name another folder, {resuming}or replace them with "
            "--overwrite (in Python these are arguments of run)"
        )


def require_fit_for_runs(folder: Folder, runs: Sequence[str], *, resume: bool, overwrite: bool) -> None:
    """Refuse results unless asked to go on with them or to replace them, and others' files that are in the way."""
    if not (resume or overwrite):
        require_unused(folder, RESULTS)
    folder.require_free(["metrics.csv", "summary.json", *map(model_name, runs), *report_files(folder.path)])
    for run in runs:
        require_folder(folder.path / "checkpoints" / run)
        if not resume:  # which takes checkpoints that were brought in from other hosts
            folder.require_free(checkpoint_files(folder.path, run))


@contextmanager
def locked(folder: Path, team: Collectives, job: str = "run") -> Iterator[bool]:
    """Keep other jobs out. Yields whether we hold the lock, as rank 0 and one process on each other disk do."""
    token, mark = team.gather(secrets.token_hex(8))[0], folder / PRIVATE / f"{job}.holder"
    with ExitStack() as held:
        holds = False
        for our_turn in (team.leads, not team.leads):
            with team.barrier(), writing(folder), suppress(Timeout):
                if our_turn:
                    held.enter_context(make_lock(folder, job).acquire(blocking=False))
                    mark.write_text(token)
                    holds = True
        with team.barrier():
            if not (holds or (mark.exists() and mark.read_text() == token)):
                raise InputError(f"another thinwire is writing to {folder}. Wait for it to end, or name another folder")
        yield holds


def mark_launch(folder: Path) -> None:
    """Under `torchrun`, note that the folder is this launch's, so that a restart may resume it unasked."""
    if RESTARTS in os.environ:
        with writing(folder):
            _launch_mark(folder).touch()


def is_restart(folder: Path) -> bool:
    return os.environ.get(RESTARTS, "0") != "0" and _launch_mark(folder).exists()


def _launch_mark(folder: Path) -> Path:
    launcher = psutil.Process(os.getppid())
    return folder / PRIVATE / f"launch-{launcher.pid}-{launcher.create_time():.0f}"
