"""The options that make this process a site, and what `thinwire inspect` shows of a site."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.cli.printing import print_error, print_facts
from thinwire.errors import InputError

if TYPE_CHECKING:
    from thinwire.experiments.experiment import Experiment
    from thinwire.sites.roster import Roster
    from thinwire.training.job import Job


@dataclass(frozen=True)
class SiteOptions:
    """The options `--sites`, `--site`, `--key` and `--listen`, checked against each other.

    With a sites file alone, all its sites are simulated here. With a site's name too, this process is that site.
    """

    sites_file: Path | None = None
    site: str | None = None
    key: Path | None = None
    listen: str | None = None

    def __post_init__(self) -> None:
        if self.site == "":  # as from a shell variable that is not set, which must not start a simulation
            raise InputError("--site is empty. Give this site's name")
        if self.site and not self.sites_file:
            raise InputError("--site needs the sites file too, as in --sites sites.toml")
        if (self.key or self.listen) and not self.site:
            raise InputError("--key and --listen are for one site. Say which, with --site")

    def read_roster(self) -> "Roster | None":
        """Read the sites file, if there is one."""
        from thinwire.sites.roster import Roster

        return Roster(self.sites_file) if self.sites_file else None

    def make_job(self, experiments: Mapping[str, "Experiment"], **options: Any) -> "Job":
        """Return the job that trains as this site. `options` are those of `Job`."""
        from thinwire.experiments.jobs import make_site_job

        assert self.site
        return make_site_job(_only_case(experiments), self.site, self.key, self.listen, **options)

    def show_disclosure(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Print what this site would send about its data, and return whether its files could be read."""
        from thinwire.experiments.inspection import inspect_disclosure

        assert self.site
        self.make_job(experiments)  # refuses a site that the sites file lacks
        experiment = _only_case(experiments)
        try:
            for title, facts in inspect_disclosure(experiment, self.site):
                print_facts(title, facts)
        except InputError as error:  # the links are worth trying before the site's table is ready
            print_error(error)
            return False
        return True

    def try_links(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Try the link to each neighbour, print how it went, and return whether all work."""
        from thinwire.sites.probe import try_links

        job = self.make_job(experiments)
        assert job.site
        faults = try_links(job.site, job.shared_settings)
        print_facts(f"Links of {self.site}", {neighbour: fault or "works" for neighbour, fault in faults.items()})
        return not any(faults.values())


def _only_case(experiments: Mapping[str, "Experiment"]) -> "Experiment":
    experiment, *others = experiments.values()
    if others:
        raise InputError(f"a site runs one case, and {experiment.path} has several. Choose it with --case")
    return experiment
