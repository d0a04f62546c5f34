"""Numbers the local agents' ends of links, and hands whole rows from one agent to another."""

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.compressors.identity import Identity
from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Traffic
from thinwire.kernels.random import to_device
from thinwire.transport.placement import Placement


class LinkEnds:
    """Gives a number to each end of the local agents' links.

    Local ends come first, by agent and then by neighbour. *Remote* ends follow in the same order: those at other
    processes, of links that reach this one. Each array has an entry for each local end.
    """

    def __init__(self, links: np.ndarray, placement: Placement) -> None:
        self._placement = placement
        # An end is a pair (agent, neighbour). The two ends of a link lie `len(links)` rows apart.
        pairs = np.vstack([links, links[:, ::-1]]).astype(np.int64)
        is_local = placement.holds(pairs[:, 0])
        local = _in_order(pairs, is_local)
        remote = _in_order(pairs, ~is_local & placement.holds(pairs[:, 1]))
        self.count = len(local)
        self.with_remote = len(local) + len(remote)
        number_of_pair = np.zeros(len(pairs), np.int64)
        number_of_pair[np.concatenate([local, remote])] = np.arange(self.with_remote)

        self.agents = pairs[local, 0]
        self.neighbours = pairs[local, 1]
        self.places = self.agents - placement.local.start
        """The agent's place in the local block."""
        self.links = local % max(1, len(links))
        """The link's number in the graph."""
        self.far = number_of_pair[local - len(links)]
        """The number of the link's other end."""

    def routes(self, chosen: np.ndarray) -> tuple[Routes, np.ndarray]:
        """Return the routes of a message with a row for each chosen end, and the remote ends that answer it."""
        crossing = np.flatnonzero(self.far[chosen] >= self.count)
        if not len(crossing):
            return Routes({}, {}), crossing
        neighbours = self.neighbours[chosen[crossing]]
        routes = Routes.of(self._placement, crossing, neighbours, np.sort(neighbours))
        return routes, np.sort(self.far[chosen[crossing]])


def hand_over(traffic: Traffic, name: str, round: int, x: Tensor, pairs: np.ndarray) -> Tensor:
    """For each pair of agents, send the first's row whole to the second. Return the rows that local agents get.

    Every process that holds an agent of a pair must list it, and all in one order.
    """
    placement = traffic.placement
    given = pairs[placement.holds(pairs[:, 0])]
    taken = pairs[placement.holds(pairs[:, 1])]
    givers = given[:, 0] - placement.local.start
    channel = Channel(traffic, name, Identity(), Context(((x.shape[1],),), x.dtype), givers)
    channel.round = round
    message = channel.compress(x[to_device(givers, x.device)], purpose=0)
    traffic.bytes_sent += channel.cost(message)
    routes = Routes.of(placement, np.arange(len(given)), given[:, 1], taken[:, 0])
    heard = channel.carry(message, routes)()

    rows = x.new_empty(len(taken), x.shape[1])
    giving_ranks = placement.ranks_of(taken[:, 0])
    rows[giving_ranks == placement.rank] = message.rows.values[placement.holds(given[:, 1])]
    if heard:  # which come in the order of their ranks
        by_rank = np.argsort(giving_ranks, kind="stable")
        from_others = by_rank[giving_ranks[by_rank] != placement.rank]
        rows[from_others] = torch.cat([row.values for row in heard])
    return rows


def _in_order(pairs: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Return the places of the wanted pairs, sorted by agent and then by neighbour."""
    places = np.flatnonzero(is_wanted)
    return places[np.lexsort((pairs[places, 1], pairs[places, 0]))]
