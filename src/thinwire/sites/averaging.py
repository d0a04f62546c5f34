"""The mean over the sites that are connected, along a tree.

Each site that has come to the mean tells all others who its neighbours are. Once those lists close up, all have the
same *view*, and so the same tree. Sums go up it, and the root's result goes to everyone. A link that opens or closes
makes a new view, and the sums begin again.
"""

import zlib
from collections.abc import Callable

import networkx as nx
import torch

from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.member import Link, Member
from thinwire.sites.messages import TAG, Paused, split, tensors_like
from thinwire.sites.peers import Peer
from thinwire.transport.tensors import Tensors, pack

LARGEST, COUNT = "largest", "count"
"""The tensor with the first name becomes its maximum, not its mean. The second is added: the number of sites."""


class Averaging:
    def __init__(self, member: Member) -> None:
        self._member, self._peers, self._version = member, member.peers, 0
        self._lists: dict[tuple[int, str], Paused] = {}
        self._sums: dict[Peer, tuple[int, bytes]] = {}
        self._means: dict[Peer, tuple[int, bytes]] = {}
        self._peers.handlers |= {Kind.PAUSED: self._hear_paused, Kind.SUM: self._hear_sum, Kind.MEAN: self._hear_mean}

    @property
    def has_missed_mean(self) -> bool:
        """Whether the others took a mean before our link to them was open."""
        return any(number >= self._member.means for number, _ in self._means.values())

    def pass_over_missed(self) -> None:
        self._member.means = max([self._member.means, *(number + 1 for number, _ in self._means.values())])
        self._means.clear()

    def mean(self, ours: Tensors, is_stopped: Callable[[], bool] = bool) -> Tensors | None:
        """Waits for every site that is linked, for as long as it trains. All get the same bits, unless stopped."""
        member, began = self._member, self._peers.now()
        ours = {name: tensor.cpu() for name, tensor in ours.items()} | {COUNT: torch.ones(1, dtype=torch.float64)}
        relayed, summed_for = dict[Link, set[tuple[int, str, int]]](), None
        while not is_stopped():
            member.tend(may_join=False)
            if result := self._heard_mean(ours):
                return result
            links = list(member.links.values())
            member.means = max([member.means, *(max(link.paused_for, link.theirs.means) for link in links)])
            self._relay(links, relayed)
            if (view := self._view()) and view[0] != summed_for:
                number, parents = view
                children = [link for link in links if parents.get(link.theirs.member) == member.name]
                if total := self._total(ours, children, number):
                    if member.name not in parents:
                        scale = {name: 1 if name in (LARGEST, COUNT) else total[COUNT].item() for name in total}
                        return self._finish({name: _divided(total[name], by) for name, by in scale.items()}, None)
                    parent = next(link for link in links if link.theirs.member == parents[member.name])
                    self._peers.send(parent.peer, Kind.SUM, TAG.pack(summed_for := number) + pack(total))
            for link in links:
                if not member.is_paused(link):
                    member.drop_if_late(link.peer, began, "its part of the mean")
            self._peers.listen()
        return None

    def _relay(self, links: list[Link], relayed: dict[Link, set[tuple[int, str, int]]]) -> None:
        member, neighbours = self._member, sorted(link.theirs.member for link in links)
        own = self._lists.get((member.means, member.name))
        if not own or own.neighbours != neighbours:
            self._version += 1
            own = Paused(mean=member.means, member=member.name, version=self._version, neighbours=neighbours)
            self._lists[own.mean, own.member] = own
        for link in links:
            known = relayed.setdefault(link, set())
            for each in self._lists.values():
                if each.mean == member.means and (key := (each.mean, each.member, each.version)) not in known:
                    known.add(key)
                    self._peers.send(link.peer, Kind.PAUSED, each.encode())

    def _view(self) -> tuple[int, dict[str, str]] | None:
        """Its number, and each site's parent. None while a site is not ready, or two disagree on their link."""
        member = self._member
        lists = {name: each for (mean, name), each in self._lists.items() if mean == member.means}
        named = nx.from_dict_of_lists({name: each.neighbours for name, each in lists.items()}, nx.DiGraph)
        sites = sorted({member.name, *nx.descendants(named, member.name)})
        if not all(named.has_edge(other, site) for site in sites for other in named[site]):
            return None
        number = zlib.crc32(b"".join(lists[site].encode() for site in sites))
        return number, dict(nx.bfs_predecessors(named, sites[0], sort_neighbors=sorted))

    def _total(self, ours: Tensors, children: list[Link], view: int) -> Tensors | None:
        if any(self._sums.get(link.peer, (None,))[0] != view for link in children):
            return None
        total = dict(ours)
        for link in children:
            if not (theirs := self._checked(link.peer, ours, self._sums[link.peer][1])):
                return None
            total = {
                name: (torch.maximum if name == LARGEST else torch.add)(t, theirs[name]) for name, t in total.items()
            }
        return total

    def _heard_mean(self, ours: Tensors) -> Tensors | None:
        while self._means:
            peer, (number, data) = self._means.popitem()
            if number >= self._member.means and (result := self._checked(peer, ours, data)):
                self._member.means = number
                return self._finish(result, peer)
        return None

    def _finish(self, result: Tensors, source: Peer | None) -> Tensors:
        """Every link carries the result, and not only the tree's, as a site may be lost before it passes it on."""
        member, payload = self._member, TAG.pack(self._member.means) + pack(result)
        for peer in member.links.keys() - {source}:
            self._peers.send(peer, Kind.MEAN, payload)
        member.means += 1
        self._lists = {key: each for key, each in self._lists.items() if each.mean >= member.means}
        self._sums.clear()
        return result

    def _checked(self, peer: Peer, template: Tensors, data: bytes) -> Tensors | None:
        try:
            return tensors_like(template, data)
        except BadFrameError as error:
            self._peers.drop(peer, str(error))
            return None

    def _hear_paused(self, peer: Peer, payload: bytes) -> None:
        link, heard = self._member.link_of(peer), Paused.decode(payload)
        link.paused_for = max(link.paused_for, heard.mean)
        known = self._lists.get((heard.mean, heard.member))
        if heard.member != self._member.name and (not known or known.version < heard.version):
            self._lists[heard.mean, heard.member] = heard

    def _hear_sum(self, peer: Peer, payload: bytes) -> None:
        (view,), data = split(TAG, payload)
        self._sums[self._member.link_of(peer).peer] = view, data

    def _hear_mean(self, peer: Peer, payload: bytes) -> None:
        link, ((number,), data) = self._member.link_of(peer), split(TAG, payload)
        if number >= 2**30:
            raise BadFrameError("it sent a damaged mean")
        if number >= self._member.means:
            self._means[link.peer] = number, data


def _divided(tensor: torch.Tensor, by: float) -> torch.Tensor:
    return tensor if by == 1 else tensor / by
