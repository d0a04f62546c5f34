"""Works out which rows of a message cross to which process."""

from typing import NamedTuple

import numpy as np

from thinwire.transport.placement import Placement


class Routes(NamedTuple):
    outgoing: dict[int, list[int]]
    """For each peer process, the rows of our message that it needs."""
    incoming: dict[int, list[int]]
    """For each peer process in rank order, the senders of the rows in its frame."""

    @classmethod
    def of(cls, placement: Placement, rows: np.ndarray, receivers: np.ndarray, senders: np.ndarray) -> "Routes":
        """Route our `rows` to the agents `receivers`, once to each process, and a row from each of `senders` to us."""
        receiving_ranks = placement.ranks_of(receivers)
        sending_ranks = placement.ranks_of(senders)
        routes = cls({}, {})
        for rank in np.unique(receiving_ranks).tolist():
            if rank != placement.rank:
                routes.outgoing[rank] = np.unique(rows[receiving_ranks == rank]).tolist()
        for rank in np.unique(sending_ranks).tolist():
            if rank != placement.rank:
                routes.incoming[rank] = senders[sending_ranks == rank].tolist()
        return routes

    @property
    def heard(self) -> list[int]:
        """The agents whose rows come from other processes, in the order in which they are unpacked."""
        return [agent for agents in self.incoming.values() for agent in agents]
