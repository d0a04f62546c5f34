"""Which process holds which agents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire.errors import InputError


@dataclass(frozen=True)
class Placement:
    """Deals the agents out to the processes in rank order, in blocks that differ in size by at most one."""

    agents: int
    rank: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        if self.agents < self.processes:
            raise InputError(
                f"{self.processes} processes cannot share {self.agents} agents. Use at most one process per agent"
            )

    @cached_property
    def local(self) -> range:
        """The agents that this process holds."""
        return self.block(self.rank)

    def block(self, rank: int) -> range:
        """Return the agents that a rank holds. If they do not divide evenly, the first ranks hold one more."""
        each, spare = divmod(self.agents, self.processes)
        start = rank * each + min(rank, spare)
        size = each + 1 if rank < spare else each
        return range(start, start + size)

    def ranks_of(self, agents: np.ndarray) -> np.ndarray:
        """Return the rank that holds each of these agents."""
        stops = [self.block(rank).stop for rank in range(self.processes)]
        return np.searchsorted(stops, agents, "right")

    def holds(self, agents: np.ndarray) -> np.ndarray:
        """Return a mask of those among these agents that this process holds."""
        return (agents >= self.local.start) & (agents < self.local.stop)
