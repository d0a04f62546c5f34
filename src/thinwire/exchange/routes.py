"""Which rows of a message cross to which process."""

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
        """Our `rows` go to the agents `receivers`, each once to a process. We hear a row from each of `senders`."""
        to, of = placement.ranks_of(receivers), placement.ranks_of(senders)
        outgoing = {rank: np.unique(rows[to == rank]).tolist() for rank in np.unique(to).tolist()}
        incoming = {rank: senders[of == rank].tolist() for rank in np.unique(of).tolist()}
        outgoing.pop(placement.rank, None)
        incoming.pop(placement.rank, None)
        return cls(outgoing, incoming)

    @property
    def heard(self) -> list[int]:
        return [agent for agents in self.incoming.values() for agent in agents]
