"""Which process holds which agents."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire.errors import InputError


@dataclass(frozen=True)
class Placement:
    """Agents are dealt out in rank order, in blocks that differ in size by at most one."""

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
        return self.block(self.rank)

    def block(self, rank: int) -> range:
        each, spare = divmod(self.agents, self.processes)
        return range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))

    def ranks_of(self, agents: np.ndarray) -> np.ndarray:
        return np.searchsorted([self.block(rank).stop for rank in range(self.processes)], agents, "right")

    def holds(self, agents: np.ndarray) -> np.ndarray:
        return (agents >= self.local.start) & (agents < self.local.stop)
