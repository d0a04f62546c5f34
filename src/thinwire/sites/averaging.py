"""The mean over the connected sites, along a tree. This is the inside of `Membership`'s phase AVERAGING.

Each site that has come to the mean tells all others, in a `Waiting` note, who its neighbours are and what its share is
like. From those all get the same `View`, which is a `Tree` with a verdict on each share. Sums go up the tree, and the
root's result goes to everyone. A neighbour that comes or goes makes a new view, and the sums begin again.

Training may go on after a mean, so means are numbered. A site that was away learns the count from its neighbours.
"""

from collections.abc import Collection
from typing import NamedTuple

from thinwire.sites.actions import Action, Send
from thinwire.sites.frames import Kind
from thinwire.sites.messages import Claim, Mean, PointFacts, Sum, Waiting, with_tensors
from thinwire.sites.model import SiteModel
from thinwire.sites.neighbour import Neighbour
from thinwire.sites.shares import View, merge
from thinwire.sites.tree import is_closed, reached_from
from thinwire.transport.tensors import Tensors, for_travel


class Result(NamedTuple):
    mean: Mean
    tensors: Tensors


class Averaging:
    """One site's part in the means of a run. `fellows` are always the neighbours that it averages with."""

    def __init__(self, site: str, process: str, model: SiteModel, actions: list[Action]) -> None:
        self._site = site
        self._process = process
        self._model = model
        self._actions = actions
        self.number = 0
        """Of the mean that is under way, or comes next."""
        self.last_step: int | None = None
        """The step of the last one that is over."""
        self.result: Result | None = None
        """The last one's, until we train on or come to another."""
        self.claim: Claim | None = None
        """Our share in the one that is under way. Without one, we only pass the others' on."""
        self._closed_until = -1
        """Our user's loop may yet call for a mean up to this step, but the others have taken that one already."""
        self._notes: dict[tuple[int, str], Waiting] = {}
        """The newest of each process, by the mean's number."""
        self._summed_for: int | None = None

    def begin(self, claim: Claim | None) -> None:
        self.claim = claim
        self.result = None
        self._summed_for = None

    def hear(self, note: Waiting) -> None:
        known = self._notes.get((note.mean, note.process))
        if note.mean >= self.number and (not known or known.version < note.version):
            self._notes[note.mean, note.process] = note

    def view(self, fellows: Collection[Neighbour]) -> View | None:
        """Tell the fellows who waits. Returns the view if all do, and both ends agree on every connection."""
        if self.claim and self.claim.point.step <= self._closed_until:
            self.claim = None
        self._renew_own_note(sorted(each.status.process for each in fellows))
        notes = self._reached_from([self._process])
        for neighbour in fellows:
            for note in notes:
                if note.key not in neighbour.knows:
                    neighbour.knows.add(note.key)
                    self._actions.append(Send(neighbour.name, Kind.WAITING, note.encode()))
        return View(notes) if is_closed(notes) else None

    def add_up(self, view: View, fellows: Collection[Neighbour]) -> Result | None:
        """Once our children's sums have come, pass ours on to our parent. At the root, return the result."""
        by_process = {each.status.process: each for each in fellows}
        children = [by_process[child] for child in view.children_of(self._process)]
        branches = [child.branch[1] for child in children if child.branch and child.branch[0] == view.number]
        if view.number == self._summed_for or len(branches) < len(children):
            return None
        total = view.share_of(self._site, self._model)
        for branch in branches:
            total = merge(total, branch)
        parent = view.parents.get(self._process)
        if parent is None:
            mean = Mean(
                number=self.number,
                sites=sorted(view.claims),
                bad_statistics=sorted(site for site, layers in view.left_out.items() if layers),
                point=view.mean_point(),
                holders=view.holders,
            )
            return Result(mean, total.tensors | for_travel(self._model.weights() if view.holders else {}))
        self._summed_for = view.number
        payload = with_tensors(Sum(view=view.number, weights=total.weights), total.tensors)
        self._actions.append(Send(by_process[parent].name, Kind.SUM, payload))
        return None

    def end(self, result: Result, fellows: Collection[Neighbour]) -> None:
        self.go_on_to(result.mean.number + 1, fellows)
        self.last_step = result.mean.point.step
        self.result = result
        self._closed_until = -1

    def hand_on_result(self, fellows: Collection[Neighbour]) -> None:
        """Send the mean to each neighbour that lacks it.

        Every connection carries it, and not only the tree's, as a site may be lost before it has passed it on.
        """
        if not self.result:
            return
        number = self.result.mean.number
        for neighbour in fellows:
            if neighbour.status.is_averaging and neighbour.status.means == number and neighbour.has_mean < number:
                neighbour.has_mean = number
                self._actions.append(Send(neighbour.name, Kind.MEAN, self._result_for(neighbour)))

    def _result_for(self, neighbour: Neighbour) -> bytes:
        assert self.result
        mean, tensors = self.result
        has_already = self._model.weights() if neighbour.status.process in mean.holders else {}
        return with_tensors(mean, {name: tensor for name, tensor in tensors.items() if name not in has_already})

    def learn_of_missed_means(self, fellows: Collection[Neighbour]) -> None:
        for neighbour in fellows:
            status = neighbour.status
            next_for_us = status.means - 1 if status.holds_mean else status.means
            if next_for_us > self.number:
                self.go_on_to(next_for_us, fellows)
                self.last_step = status.mean_step
                self.close_past_means()

    def close_past_means(self) -> None:
        """Note that our step has come from elsewhere, so that our user's loop may come to a mean that is over."""
        if self.last_step is not None:
            self._closed_until = self.last_step

    def forget_last(self) -> None:
        """Forget the last mean. A state has been loaded, so the steps of past means may come again."""
        self.result = None
        self.last_step = None
        self._closed_until = -1

    def go_on_to(self, number: int, fellows: Collection[Neighbour]) -> None:
        self.number = number
        self.result = None
        self._notes = {key: note for key, note in self._notes.items() if note.mean >= number}
        for neighbour in fellows:
            neighbour.knows = {key for key in neighbour.knows if key.mean >= number}
            neighbour.branch = None

    def earliest_claim(self, fellows: Collection[Neighbour]) -> PointFacts | None:
        """Return the point at the lowest step, among the sites that wait for the next mean with a share."""
        notes = self._reached_from([each.status.process for each in fellows if each.status.is_averaging])
        return min((note.claim.point for note in notes if note.claim), key=lambda point: point.step, default=None)

    def _renew_own_note(self, neighbours: list[str]) -> None:
        known = self._notes.get((self.number, self._process))
        if not known or (known.neighbours, known.claim) != (neighbours, self.claim):
            version = known.version + 1 if known else 0
            note = Waiting(
                mean=self.number, process=self._process, version=version, neighbours=neighbours, claim=self.claim
            )
            self._notes[self.number, self._process] = note

    def _reached_from(self, processes: Collection[str]) -> list[Waiting]:
        of_this_mean = {process: note for (mean, process), note in self._notes.items() if mean == self.number}
        return reached_from(processes, of_this_mean)
