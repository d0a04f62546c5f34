"""Trains the cases of an experiment file, for `demo`, `run` and `reproduce`.

`experiments` always maps the name of each case's folder to its experiment. A file with no cases has one, named "",
whose folder is `out` itself. Importing this file loads PyTorch.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.cli.site_options import SiteOptions
from thinwire.documents import naming
from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.jobs import make_job
from thinwire.log_lines import print_line
from thinwire.report.file_names import report_files
from thinwire.report.reading import list_cases, subfolders_with
from thinwire.store.folder import Folder
from thinwire.store.layout import METRICS, REPORT, RESULTS, SUMMARY
from thinwire.store.summary import find_summary
from thinwire.training.job import Job, share_budget
from thinwire.training.locks import locked
from thinwire.training.progress import make_display
from thinwire.training.side_by_side import train_jobs
from thinwire.training.stopping import stopping_on_sigterm
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect
from thinwire.transport.remote import wait_for_lead

if TYPE_CHECKING:
    from thinwire.sites.site import Site

log = logging.getLogger("thinwire")

Experiments = Mapping[str, Experiment]


def train_cases(
    experiments: Experiments,
    out: Path,
    site_options: SiteOptions,
    *,
    resume: bool,
    overwrite: bool,
    finish: Callable[[], None],
    make_room: Callable[[], None] | None = None,
    most_at_once: int | None = 1,
) -> bool:
    """Train each case in its own folder, and return at every rank whether all the runs finished.

    Rank 0 calls `make_room` once every case has proved sound and before any is trained. It calls `finish` at the end.
    `most_at_once` is the option `--jobs`.
    """
    if resume and overwrite:
        raise InputError("--resume continues the results and --overwrite replaces them. Choose one")
    first_experiment = next(iter(experiments.values()))
    ranks = Collectives() if site_options.site else Collectives(connect(first_experiment.settings.timeout))

    options: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "display": make_display(ranks.leads)}
    site = None
    if site_options.site:
        site, jobs = site_options.make_jobs(experiments, out, **options)
    else:
        jobs = {name: make_job(each, ranks, out / name, case=name, **options) for name, each in experiments.items()}
    for job in jobs.values():
        job.check_start()
    if not site:
        share_budget(list(jobs.values()), out)

    if make_room:
        if not site:
            _rehearse(jobs, experiments, out, ranks)
        with ranks.barrier():
            if ranks.leads:
                make_room()

    with ExitStack() as open_jobs:
        for job in jobs.values():
            open_jobs.callback(job.close)
        with naming(first_experiment.path):
            if site:
                _train_at_site(site, jobs, out)
            else:
                # Ranks take every run together, and runs that share a privacy budget share its ledger.
                are_independent = ranks.size == 1 and not any(job.budget for job in jobs.values())
                train_jobs(jobs, most_at_once if are_independent else 1, on_job=_announce)
        # A launcher ends every rank once one has failed, so none may leave before the report is written.
        wait_for_lead(ranks, finish)
    return not any(job.has_diverged for job in jobs.values())


def _announce(job: Job) -> None:
    if job.case and job.ranks.leads:
        print_line(f"Case {job.case}")


def _train_at_site(site: "Site", jobs: Mapping[str, Job], out: Path) -> None:
    """Train, and print each model's SHA-256, by which the sites can check that they hold the same."""
    from thinwire.training.at_site import train_at_site  # slow to load, and a simulation does not need it

    with stopping_on_sigterm():
        for run_id, _ in train_at_site(site, list(jobs.values()), out):
            job = run_id.job
            entry = job.entry_of(run_id)
            if job.out and entry.get("status") == "finished":
                print_line(f"SHA-256 {entry['model_sha256']}  {job.out / entry['model']}")


def _rehearse(jobs: Mapping[str, Job], experiments: Experiments, out: Path, ranks: Collectives) -> None:
    """Refuse a case that could not start, while the earlier results in the folder are still there."""
    if "" in jobs:
        holds_cases = any(ranks.gather(bool(subfolders_with(out, SUMMARY))))
        if not holds_cases:  # with one job and nothing else to remove, that job's own checks come in time
            return
    for name, job in jobs.items():
        with naming(experiments[name].path):
            job.rehearse()


def remove_reports(folders: Iterable[Path]) -> None:
    """Remove the reports that an earlier attempt drew, where no new ones take their place."""
    for folder in filter(Path.exists, folders):
        Folder(folder).clear(REPORT)


def is_sweep(experiments: Experiments) -> bool:
    return any(experiment.sweep for experiment in experiments.values())


def clear_other_results(experiments: Experiments, out: Path, *, resume: bool, overwrite: bool, all_cases: bool) -> None:
    """Deal with results in `out` that this run would not replace, as a report would take them for a part of it.

    `overwrite` removes them. Otherwise they are refused, though with `resume` another sweep's cases only get a note.
    `all_cases` is false if only some of the file's cases are run, and then other cases are left alone.
    """
    other_results = _other_sweeps_cases(experiments, out) if all_cases else []
    if is_sweep(experiments):
        # A sweep's report goes into `out` itself, which may hold a run with no cases.
        Folder(out).require_free(report_files(out))
        if overwrite:
            other_results.append(out)
        elif (out / METRICS).exists():
            raise InputError(f"{out} holds a run without these sweeps. Name another folder, or use --overwrite")

    if overwrite:
        for folder in filter(Path.exists, other_results):
            with locked(folder, Collectives()):
                Folder(folder).clear(RESULTS)
    elif other_results:
        names = list_cases(other_results)
        if not resume:
            raise InputError(f"{out} holds another sweep's cases: {names}. Name another folder, or use --overwrite")
        log.warning("%s also holds the cases %s, which `thinwire report` would include", out, names)


def _other_sweeps_cases(experiments: Experiments, out: Path) -> list[Path]:
    cases = filter(_is_written_by_sweep, subfolders_with(out, SUMMARY))
    return [folder for folder in cases if folder.name not in experiments]


def _is_written_by_sweep(folder: Path) -> bool:
    """Return whether a sweep wrote this folder under this name. A case that was copied or renamed is the user's."""
    settings = find_summary(folder).get("settings") or {}
    sweep = settings.get("sweep") or {}
    return sweep.get("folder") == folder.name
