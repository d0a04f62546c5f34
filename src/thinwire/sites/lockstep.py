"""A `Transport` over a site's links, for methods that wait for every agent. It outlives no lost link."""

from collections.abc import Mapping
from itertools import count
from zlib import crc32

import networkx as nx
import torch
from torch import Tensor

from thinwire.errors import LostError, RunError
from thinwire.graphs.graph import Graph
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.messages import POST, split, tensors_like
from thinwire.sites.runner import MembershipRunner
from thinwire.transport.base import Arrival, Label, Transport
from thinwire.transport.collectives import deliver
from thinwire.transport.tensors import pack

MOST_WAITING = 256
"""Frames from one neighbour, which is never more than a step ahead."""


class Lockstep(Transport):
    def __init__(self, dispatcher: Dispatcher, runner: MembershipRunner, agent: int, agents: int) -> None:
        self.rank = agent
        self.size = agents
        self._dispatcher = dispatcher
        self._runner = runner
        self._by_rank: dict[int, Peer] = {}
        self._inbox: dict[Peer, dict[tuple[int, ...], bytes]] = {}
        self._parent: list[int] = []
        self._children: list[int] = []
        self._reductions = count()
        dispatcher.handlers[Kind.POST] = self._hear

    def use_open_links(self, graph: Graph) -> None:
        self._by_rank = {link.agent: self._dispatcher.connected[link.name] for link in self._runner.membership.links}
        parents = dict(nx.bfs_predecessors(nx.from_edgelist(graph.links.tolist()), 0, sort_neighbors=sorted))
        self._parent = [parents[self.rank]] if self.rank else []
        self._children = [child for child, parent in parents.items() if parent == self.rank]

    def require_links(self) -> None:
        for peer in self._by_rank.values():
            _require_open(peer)

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        if not self._by_rank.keys() >= {*outgoing, *expected}:
            raise RunError("this site was asked to reach one that is not its neighbour")
        key = crc32(label.stream.encode()), label.round
        for rank, data in outgoing.items():
            self._dispatcher.send(self._by_rank[rank], Kind.POST, POST.pack(*key) + data)
            self.traffic += len(data)
        return lambda: {rank: self._take(self._by_rank[rank], key, length, exact) for rank, length in expected.items()}

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """Reduce a tensor up a tree of links, and hand the result down again."""
        number = next(self._reductions)
        total = tensor.cpu()
        for theirs in self._hear_from(self._children, Label("reduce", number), total):
            total = torch.maximum(total, theirs) if operation == "max" else total + theirs
        deliver(self, Label("reduce", number), dict.fromkeys(self._parent, pack({"": total})), [])
        (total,) = self._hear_from(self._parent, Label("reduced", number), total) or [total]
        deliver(self, Label("reduced", number), dict.fromkeys(self._children, pack({"": total})), [])
        return total.to(tensor.device)

    def _hear_from(self, ranks: list[int], label: Label, like: Tensor) -> list[Tensor]:
        tensors = []
        for rank, data in deliver(self, label, {}, ranks).items():
            try:
                tensors.append(tensors_like({"": like}, data)[""])
            except BadFrameError as error:
                self._dispatcher.drop(self._by_rank[rank], str(error))
                _require_open(self._by_rank[rank])
        return tensors

    def _take(self, peer: Peer, key: tuple[int, int], length: int, exact: bool) -> bytes:
        inbox = self._inbox.setdefault(peer, {})

        def has_come() -> bool:
            if key in inbox:
                return True
            self._runner.require_no_mean_at(peer.name)
            _require_open(peer)
            return False

        self._dispatcher.wait(has_come)
        data = inbox.pop(key)
        if len(data) > length or (exact and len(data) < length):
            self._dispatcher.drop(peer, "it sent a frame of the wrong length")
            _require_open(peer)
        return data

    def _hear(self, peer: Peer, payload: bytes) -> None:
        key, data = split(POST, payload)
        inbox = self._inbox.setdefault(peer, {})
        if len(inbox) > MOST_WAITING:
            raise BadFrameError("it sent rounds without waiting for ours")
        inbox[key] = data


def _require_open(peer: Peer) -> None:
    if peer.cause:
        raise LostError(f"this method needs every site, and the link to {peer.name} closed: {peer.cause}")
