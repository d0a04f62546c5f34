"""What `demo`, `run` and `reproduce` share."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from thinwire.cli.place import Place
from thinwire.errors import InputError
from thinwire.transport.launch import is_launched, launch

if TYPE_CHECKING:
    from thinwire.experiments.experiment import Experiment


def spread(processes: int) -> None:
    """Run this very command in several processes and exit, unless we are one of them."""
    if processes > 1 and not is_launched():
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("--processes starts its own processes. Under torchrun use --nproc-per-node instead")
        raise typer.Exit(launch([sys.executable, "-m", "thinwire", *sys.argv[1:]], processes))


def train(
    experiments: Mapping[str, "Experiment"],
    out: Path,
    resume: bool,
    overwrite: bool,
    finish: Callable[[], None],
    place: Place | None = None,
    make_room: Callable[[], None] | None = None,
) -> bool:
    """Run each case in its own folder, then `finish` at rank 0. Tells every rank whether all runs finished.

    `make_room` is called at rank 0 once every case has proved sound, and before any is trained.
    """
    from thinwire.documents import naming
    from thinwire.experiments.jobs import make_job
    from thinwire.training.job import Job
    from thinwire.training.progress import make_display
    from thinwire.transport.collectives import Collectives
    from thinwire.transport.gloo import connect
    from thinwire.transport.remote import wait_for_lead

    if resume and overwrite:
        raise InputError("--resume continues the results and --overwrite replaces them. Choose one")
    timeout, finished = next(iter(experiments.values())).settings.timeout, True
    team = Collectives(None if place and place.site else connect(timeout))
    options = {"resume": resume, "overwrite": overwrite, "display": make_display(team.leads)}
    jobs: Mapping[str, Job]
    if place and place.site:
        jobs = {name: place.job(experiments, out=out / name, **options) for name in experiments}
    else:
        jobs = {name: make_job(experiment, team, out / name, **options) for name, experiment in experiments.items()}
    for job in jobs.values():
        job.check_start()
    if make_room:
        # With one job and nothing else to remove, that job's own checks come in time.
        is_plain = "" in jobs and not any(team.gather(any(out.glob("*/summary.json"))))
        for name in () if is_plain or (place and place.site) else jobs:
            with naming(experiments[name].path):
                jobs[name].rehearse()
        with team.barrier():
            if team.leads:
                make_room()
    with ExitStack() as running:
        for name, job in jobs.items():
            running.callback(job.close)
            if name and team.leads:
                print(f"Case {name}", file=sys.stderr)
            with naming(experiments[name].path):
                for _, _, model in job.train():
                    finished &= model is not None
        # A launcher ends every rank once one has failed, so none may leave before the report is written.
        wait_for_lead(team, finish)
    return finished
