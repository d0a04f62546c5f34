"""Ends a run at a site: pools the final model's results, and waits until all connected sites are through."""

import hashlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from thinwire.metrics.pooled import Arrays, LocalTallies, SitesChangedError, read_sums
from thinwire.sites.agenda import Agenda
from thinwire.sites.team import listed_sites
from thinwire.store.summary import Pooled
from thinwire.training.run import Run

DIVERGED = "diverged"


class Outcome(NamedTuple):
    """How a run has ended, as all sites record it."""

    is_finished: bool
    """Whether any site has finished it. If none has, it has diverged."""
    pooled: dict[str, Any] | None
    mean_of: list[str]
    """The sites whose mean is the model that was measured. Sites that were cut off from those hold another."""


def conclude(agenda: Agenda, key: str, site: str, finished: Run | None, has_diverged: bool) -> None:
    """End a run together with the others, and keep its `Outcome` as the record with this key, unless there is one.

    None is kept if all sites that are connected have lost the run for another reason than a divergence.
    """
    if key in agenda.records:
        return
    if finished:
        _publish_results(agenda, key, site, finished)
    ends = agenda.add_up({DIVERGED: torch.tensor(int(has_diverged))}, is_last=True)
    # A site that is cut off cannot tell whether the run has diverged, or only its own model.
    if key not in agenda.records and ends.tensors.get(DIVERGED, 0) > 0 and len(ends.sites) > 1:
        agenda.publish(key, Outcome(is_finished=False, pooled=None, mean_of=[]))


def read_outcome(record: Any) -> Outcome | None:
    """Return the outcome in a record, which a neighbour may have made, unless that is none or is damaged."""
    try:
        is_finished, pooled, mean_of = record
        mean_of = list(map(str, mean_of))
        Pooled.model_validate(pooled or {})
    except (TypeError, ValueError, ValidationError):
        return None
    return Outcome(bool(is_finished), pooled, mean_of)


def _publish_results(agenda: Agenda, key: str, site: str, run: Run) -> None:
    """Pool with the sites that hold the same model. Of several such groups, the largest one's result is kept."""
    tallies = run.tallies() if run.settings.pool else None
    while True:
        group = _Group(agenda, site, run.objective.local.start, run.mean_sites)
        sums = group.add_up(tallies.arrays if tallies else {})
        if site not in group.sites:  # the others had pooled before we came
            return
        try:
            pooled = _read_results(sums, tallies, group, agenda) if tallies else None
        except SitesChangedError:  # one was lost between two sums, so those that are left begin again
            continue
        agenda.publish(key, Outcome(True, pooled, sorted(run.mean_sites)), priority=len(group.sites))
        return


def _read_results(sums: Arrays, ours: LocalTallies, group: "_Group", agenda: Agenda) -> dict[str, Any]:
    results = read_sums(sums, ours, group.names, group.add_up)
    sites = listed_sites("the pooled results are over", group.sites, agenda.dispatcher.endpoint.sites)
    return {"sites": sites} | results


class _Group:
    """Adds up arrays among the sites whose models are the mean of the same sites.

    Each name gets a prefix that only those have, so others in the same pool do no harm. As a pool's own list of
    sites includes those others, each member also signs with a name of its own. After the first sum the prefix takes in
    who has signed, so that a site that comes later adds nothing to the further ones.
    """

    def __init__(self, agenda: Agenda, site: str, agent: int, mean_sites: Collection[str]) -> None:
        self._agenda = agenda
        self._signature = {f"by {site}": torch.tensor(agent)}
        self._prefix = _prefix_for(mean_sites)
        self.names: dict[int, str] = {}
        """The sites in the first sum, by their numbers."""

    @property
    def sites(self) -> list[str]:
        return sorted(self.names.values())

    def add_up(self, arrays: Arrays) -> Arrays:
        ours = {name: torch.from_numpy(array) for name, array in arrays.items()} | self._signature
        total = self._agenda.add_up({self._prefix + name: tensor for name, tensor in ours.items()})
        sums = {
            name.removeprefix(self._prefix): tensor.numpy()
            for name, tensor in total.tensors.items()
            if name.startswith(self._prefix)
        }
        names = {int(sums[name]): name.removeprefix("by ") for name in sums if name.startswith("by ")}
        if not self.names:
            self.names = names
            self._prefix += _prefix_for(self.sites)
        elif names != self.names:
            raise SitesChangedError
        return sums


def _prefix_for(sites: Collection[str]) -> str:
    return hashlib.sha256(" ".join(sorted(sites)).encode()).hexdigest()[:8] + ":"
