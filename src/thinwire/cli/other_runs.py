"""What an earlier sweep left in a folder, which a report would take for a part of this run."""

import logging
from collections.abc import Mapping
from pathlib import Path

from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment
from thinwire.report.files import report_files
from thinwire.store.folder import Folder
from thinwire.store.layout import RESULTS
from thinwire.store.summary import find_summary
from thinwire.training.locks import locked
from thinwire.transport.collectives import Collectives

log = logging.getLogger("thinwire")


def make_room(out: Path, experiments: Mapping[str, Experiment], resume: bool, overwrite: bool, is_whole: bool) -> None:
    """`is_whole` is false if only some of the file's cases are run."""
    others = [path.parent for path in sorted(out.glob("*/summary.json")) if is_whole and _is_swept(path.parent)]
    others = [folder for folder in others if folder.name not in experiments]
    names = ", ".join(folder.name for folder in others[:20])
    if any(experiment.sweep for experiment in experiments.values()):
        Folder(out).require_free(report_files(out))
        if (out / "metrics.csv").exists() and not overwrite:
            raise InputError(f"{out} holds a run without these sweeps. Name another folder, or use --overwrite")
        others += [out] * overwrite
    if overwrite:
        for folder in filter(Path.exists, others):
            with locked(folder, Collectives()):
                Folder(folder).clear(RESULTS)
    elif others and resume:
        log.warning("%s also holds the cases %s, which `thinwire report` would include", out, names)
    elif others:
        raise InputError(f"{out} holds another sweep's cases: {names}. Name another folder, or use --overwrite")


def _is_swept(folder: Path) -> bool:
    """A case that was copied or renamed is the user's."""
    sweep = (find_summary(folder).get("settings") or {}).get("sweep") or {}
    return sweep.get("folder") == folder.name
