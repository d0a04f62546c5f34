"""Takes a folder for one job: it must be free, and stay so while the job writes."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import Timeout

from thinwire.errors import InputError
from thinwire.report.file_names import report_files
from thinwire.store.folder import Folder, make_lock, require_folder
from thinwire.store.layout import CHECKPOINTS, METRICS, PRIVATE, RESULTS, SUMMARY, checkpoint_files, model_name
from thinwire.transport.collectives import Collectives
from thinwire.writing import writing

RESTARTS = "TORCHELASTIC_RESTART_COUNT"


def require_fit_for_runs(folder: Folder, runs: Sequence[str], *, resume: bool, overwrite: bool) -> None:
    """Refuse results unless asked to go on with them or to replace them, and others' files that are in the way."""
    if not (resume or overwrite):
        folder.require_unused(RESULTS)
    folder.require_free([METRICS, SUMMARY, *map(model_name, runs), *report_files(folder.path)])
    for run in runs:
        require_folder(folder.path / CHECKPOINTS / run)
        if not resume:  # which takes checkpoints that were brought in from other hosts
            folder.require_free(checkpoint_files(folder.path, run))


@contextmanager
def locked(folder: Path, ranks: Collectives, job: str = "run") -> Iterator[bool]:
    """Keep other jobs out of a folder. Yield whether we hold its lock, as rank 0 and one rank on each other disk do.

    A holder writes the job's token beside the lock. So a rank that finds the lock taken can tell by whom.
    """
    token = ranks.gather(secrets.token_hex(8))[0]
    token_file = folder / PRIVATE / f"{job}.holder"
    with ExitStack() as held:
        holds = False
        for is_our_turn in (ranks.leads, not ranks.leads):  # rank 0 tries first
            with ranks.barrier(), writing(folder), suppress(Timeout):
                if is_our_turn:
                    held.enter_context(make_lock(folder, job).acquire(blocking=False))
                    token_file.write_text(token)
                    holds = True
        with ranks.barrier():
            is_our_jobs = holds or (token_file.exists() and token_file.read_text() == token)
            if not is_our_jobs:
                raise InputError(f"another thinwire is writing to {folder}. Wait for it to end, or name another folder")
        yield holds


def mark_launch(folder: Path) -> None:
    """Under `torchrun`, note that the folder is this launch's, so that a restart may resume it unasked."""
    if RESTARTS in os.environ:
        with writing(folder):
            _launch_mark(folder).touch()


def is_restart(folder: Path) -> bool:
    """Whether `torchrun` has started this rank again, on a folder that the same launch began."""
    return os.environ.get(RESTARTS, "0") != "0" and _launch_mark(folder).exists()


def _launch_mark(folder: Path) -> Path:
    launcher = psutil.Process(os.getppid())
    return folder / PRIVATE / f"launch-{launcher.pid}-{launcher.create_time():.0f}"
