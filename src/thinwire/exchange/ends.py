"""The local agents' ends of links, and what crosses between them."""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.compressors.identity import Identity
from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.wire import Wire
from thinwire.kernels.random import to_device
from thinwire.transport.placement import Placement


class Ends:
    """They are counted by agent, then by neighbour. Far ends at other processes follow, in the same order."""

    def __init__(self, links: np.ndarray, placement: Placement) -> None:
        self._placement = placement
        both = np.vstack([links, links[:, ::-1]]).astype(np.int64)
        is_ours = placement.holds(both[:, 0])
        ours, remote = (np.flatnonzero(which) for which in (is_ours, ~is_ours & placement.holds(both[:, 1])))
        ours, remote = (ends[np.lexsort(both[ends].T[::-1])] for ends in (ours, remote))
        number = np.zeros(len(both), np.int64)
        number[np.concatenate([ours, remote])] = np.arange(len(ours) + len(remote))
        self.count, self.with_remote = len(ours), len(ours) + len(remote)
        self.agents, self.neighbours = both[ours].T.copy()
        self.places = self.agents - placement.local.start
        self.links, self.far = ours % max(1, len(links)), number[ours - len(links)]

    def routes(self, ends: np.ndarray) -> tuple[Routes, np.ndarray]:
        """For a message with a row for each of `ends`: its routes, and the far ends whose rows we hear in return."""
        crossing = np.flatnonzero(self.far[ends] >= self.count)
        if not len(crossing):
            return Routes({}, {}), crossing
        neighbours = self.neighbours[ends[crossing]]
        return Routes.of(self._placement, crossing, neighbours, np.sort(neighbours)), np.sort(self.far[ends[crossing]])


def hand_over(wire: Wire, name: str, round: int, x: Tensor, pairs: np.ndarray) -> Tensor:
    """For each pair of agents, send the first's row whole to the second. Returns the rows that local agents get.

    Every process that holds an agent of a pair must list it, and all in one order.
    """
    placement = wire.placement
    given, taken = pairs[placement.holds(pairs[:, 0])], pairs[placement.holds(pairs[:, 1])]
    channel = Channel(wire, name, Identity(), Context(((x.shape[1],),), x.dtype), given[:, 0] - placement.local.start)
    channel.round = round
    message = channel.compress(x[to_device(given[:, 0] - placement.local.start, x.device)], purpose=0)
    wire.bytes_sent += channel.cost(message)
    heard = channel.carry(message, Routes.of(placement, np.arange(len(given)), given[:, 1], taken[:, 0]))()
    rows, ranks = x.new_empty(len(taken), x.shape[1]), placement.ranks_of(taken[:, 0])
    rows[ranks == placement.rank] = message.rows.values[placement.holds(given[:, 1])]
    by_rank = np.argsort(ranks, kind="stable")
    if heard:
        rows[by_rank[ranks[by_rank] != placement.rank]] = torch.cat([row.values for row in heard])
    return rows
