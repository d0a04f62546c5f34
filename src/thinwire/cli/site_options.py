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
    from thinwire.sites.site import Site
    from thinwire.training.job import Job


@dataclass(frozen=True)
class SiteOptions:
    """The options `--sites`, `--site`, `--key`, `--listen` and `--proxy`, checked against each other.

    With a sites file alone, all its sites are simulated here. With a site's name too, this process is that site.
    """

    sites_file: Path | None = None
    site: str | None = None
    key: Path | None = None
    listen: str | None = None
    proxy: str | None = None

    def __post_init__(self) -> None:
        if self.site == "":  # as from a shell variable that is not set, which must not start a simulation
            raise InputError("--site is empty. Give this site's name")
        if self.site and not self.sites_file:
            raise InputError("--site needs the sites file too, as in --sites sites.toml")
        if (self.key or self.listen or self.proxy) and not self.site:
            raise InputError("--key, --listen and --proxy are for one site. Say which, with --site")

    def read_roster(self) -> "Roster | None":
        """Read the sites file, if there is one."""
        if not self.sites_file:
            return None
        from thinwire.sites.roster import Roster

        return Roster(self.sites_file)

    def make_jobs(
        self, experiments: Mapping[str, "Experiment"], out: Path | None = None, **options: Any
    ) -> tuple["Site", dict[str, "Job"]]:
        """Return this site, and its job for each case. `options` are those of `Job`."""
        from thinwire.experiments.site_jobs import make_site_jobs

        assert self.site
        reach = {"key": self.key, "listen": self.listen, "proxy": self.proxy}
        return make_site_jobs(experiments, self.site, out, reach, **options)

    def show_disclosure(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Print what this site would send about its data, and return whether its files could be read."""
        from thinwire.experiments.inspection import inspect_disclosure, inspect_own_noise

        assert self.site
        self.make_jobs(experiments)  # refuses a site that the sites file lacks
        try:
            for title, facts in inspect_disclosure(experiments.values(), self.site):
                print_facts(title, facts)
            for title, facts in inspect_own_noise(experiments.values(), self.site):
                print_facts(title, facts)
        except InputError as error:  # the links are worth trying before the site's table is ready
            print_error(error)
            return False
        return True

    def try_links(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Try the link to each neighbour, print how it went, and return whether all work."""
        from thinwire.sites.probe import try_links
        from thinwire.training.at_site import shared_settings

        site, jobs = self.make_jobs(experiments)
        faults = try_links(site, shared_settings(list(jobs.values())))
        print_facts(f"Links of {self.site}", {neighbour: fault or "works" for neighbour, fault in faults.items()})
        return not any(faults.values())
