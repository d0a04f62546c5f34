"""Which agents' messages cross to which process."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from thinwire.compressors.packing import split
from thinwire.errors import RunError
from thinwire.exchange.channel import Channel, Message
from thinwire.transport.collectives import Collectives


@dataclass(frozen=True)
class Routes:
    team: Collectives
    outgoing: dict[int, list[int]]
    """For each peer process, the places in our block of the agents that it hears."""
    incoming: dict[int, list[int]]
    """For each peer process, the numbers of its agents that we hear."""

    @classmethod
    def to_server(cls, team: Collectives, agents: int) -> "Routes":
        if team.leads:
            return cls(team, {}, {rank: list(team.block(agents, rank)) for rank in team.others})
        return cls(team, {0: list(range(len(team.block(agents))))}, {})

    @classmethod
    def along(cls, team: Collectives, matrix: csr_array) -> "Routes":
        local, outgoing, incoming = team.block(matrix.shape[0]), {}, {}
        ours = matrix[local.start : local.stop]
        for rank in team.others:
            theirs = team.block(matrix.shape[0], rank)
            senders, heard = ours[:, theirs.start : theirs.stop].nonzero()
            if len(senders):
                outgoing[rank], incoming[rank] = np.unique(senders).tolist(), (np.unique(heard) + theirs.start).tolist()
        return cls(team, outgoing, incoming)

    @property
    def heard(self) -> list[int]:
        return [agent for agents in self.incoming.values() for agent in agents]

    def carry(self, channel: Channel, message: Message) -> Callable[[], list[tuple[int, bytes]]]:
        """Post one buffer per peer process. The result waits, and returns each sender with its payload."""
        payloads = {rank: [message.payloads[i] for i in places] for rank, places in self.outgoing.items()}
        if channel.compressor.fixed_length:
            lengths = {rank: [channel.max_bytes] * len(agents) for rank, agents in self.incoming.items()}
        else:
            lengths = self._swap_lengths(payloads, channel.max_bytes)
        buffers = {rank: b"".join(parts) for rank, parts in payloads.items()}
        wait = self.team.post(buffers, {rank: sum(parts) for rank, parts in lengths.items()})

        def receive() -> list[tuple[int, bytes]]:
            parts = [part for rank, data in wait().items() for part in split(data, *lengths[rank])]
            return list(zip(self.heard, parts, strict=True))

        return receive

    def _swap_lengths(self, payloads: dict[int, list[bytes]], limit: int) -> dict[int, list[int]]:
        ours = {rank: np.array(list(map(len, parts)), "<u4").tobytes() for rank, parts in payloads.items()}
        theirs = self.team.post(ours, {rank: 4 * len(agents) for rank, agents in self.incoming.items()})()
        lengths = {rank: np.frombuffer(data, "<u4").tolist() for rank, data in theirs.items()}
        for rank, announced in lengths.items():
            if max(announced) > limit:
                raise RunError(f"rank {rank} announced a message of {max(announced)} bytes, above the limit of {limit}")
        return lengths
