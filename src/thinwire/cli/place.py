"""The options that say which site this is."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thinwire.cli import printing
from thinwire.errors import InputError

if TYPE_CHECKING:
    from thinwire.experiments.experiment import Experiment
    from thinwire.sites.roster import Roster
    from thinwire.training.job import Job


@dataclass(frozen=True)
class Place:
    sites: Path | None
    site: str | None
    key: Path | None
    listen: str | None

    def __post_init__(self) -> None:
        if self.site == "":  # as from a shell variable that is not set, which must not start a simulation
            raise InputError("--site is empty. Give this site's name")
        if self.site and not self.sites:
            raise InputError("--site needs the sites file too, as in --sites sites.toml")
        if (self.key or self.listen) and not self.site:
            raise InputError("--key and --listen are for one site. Say which, with --site")

    def roster(self) -> "Roster | None":
        from thinwire.sites.roster import Roster

        return Roster(self.sites) if self.sites else None

    def job(self, experiments: Mapping[str, "Experiment"], **options: Any) -> "Job":
        from thinwire.experiments.jobs import make_site_job

        assert self.site
        return make_site_job(self._only(experiments), self.site, self.key, self.listen, **options)

    @staticmethod
    def _only(experiments: Mapping[str, "Experiment"]) -> "Experiment":
        experiment, *others = experiments.values()
        if others:
            raise InputError(f"a site runs one case, and {experiment.path} has several. Choose it with --case")
        return experiment

    def show_facts(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Print what this site would send about its data. Returns whether its files could be read."""
        from thinwire.experiments.inspection import inspect_disclosure

        assert self.site
        experiment = self._only(experiments)
        self.job(experiments)  # refuses a site that the sites file lacks
        try:
            for title, facts in inspect_disclosure(experiment, self.site):
                printing.print_table(title, ["", ""], facts.items())
        except InputError as error:  # the links are worth trying before the table is ready
            print(f"error: {error}", file=sys.stderr)
            return False
        return True

    def try_links(self, experiments: Mapping[str, "Experiment"]) -> bool:
        """Print what each link does. Returns whether all work."""
        from thinwire.sites.probe import try_links

        job = self.job(experiments)
        assert job.site
        faults = try_links(job.site, job.shared_settings)
        printing.print_table(
            f"Links of {self.site}", ["", ""], [(name, why or "works") for name, why in faults.items()]
        )
        return not any(faults.values())
