"""Makes the `Site` and the jobs with which one site runs an experiment, and refuses what sites cannot run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.jobs import make_job
from thinwire.experiments.sections import NetworkSettings
from thinwire.report.best_settings import ALL, parse_best
from thinwire.sites.options import PATIENCE
from thinwire.sites.site import Site, conditions_at_site
from thinwire.training.job import Job
from thinwire.transport.collectives import Collectives


def make_site_jobs(
    experiments: Mapping[str, Experiment], name: str, out: Path | None, reach: Mapping[str, Any], **options: Any
) -> tuple[Site, dict[str, Job]]:
    """Return the site of this name, and its job for each case. `reach` has its `key`, `listen` and `proxy`."""
    first = next(iter(experiments.values()))
    assert first.roster
    assert first.network
    lag = first.network.lag or 0
    patience = first.network.patience or PATIENCE
    refuse_wild = first.network.refuse_wild is not False
    site = Site(first.roster.path, name, patience=patience, lag=lag, refuse_wild=refuse_wild, **reach)
    jobs = {}
    for case, experiment in experiments.items():
        network = experiment.network
        assert network
        _require_fit_for_sites(experiment, first.network)
        # What a site may change by itself, or the sites file may, is no part of the run.
        described = experiment.described | {
            "data": experiment.data.model_copy(update={"agents": None}),
            "network": network.model_copy(update={"patience": None, "refuse_wild": None, "lag": lag}),
        }
        folder = out and out / case
        jobs[case] = make_job(experiment, Collectives(), folder, described, site=site, case=case, **options)
    return site, jobs


def _require_fit_for_sites(experiment: Experiment, first_network: NetworkSettings) -> None:
    assert experiment.network
    conditions_at_site(experiment.network, lag=0)  # which refuses simulated ones
    for key in ("lag", "patience", "refuse_wild"):
        if getattr(experiment.network, key) != getattr(first_network, key):
            raise InputError(f"a site keeps its links from case to case, so all cases need the same network.{key}")
    best = experiment.report.best
    if not best or best == ALL:
        return
    if not experiment.settings.pool:
        raise InputError("with pool = false each site would choose its own report.best. Remove one of the two")
    column, _ = parse_best(best)
    if column.removeprefix("test_") not in ("loss", "accuracy", *experiment.model.metrics):
        raise InputError(
            f"sites choose report.best by a pooled result, and {column} is none. Take loss, accuracy or one of "
            "model.metrics, perhaps with test_ before it"
        )
