"""What a relayed stream is on any kind of links, and its form on a graph that never changes.

In a simulation or a cluster, every process gets each message straight from the process that made it. That takes no more
bytes than passing it on would, and is counted as such: one crossing for each other agent.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from thinwire.exchange.channel import Channel
from thinwire.exchange.routes import Routes
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.kernels.rows import Entries, stacked

KEPT_ROUNDS = 4
"""A message is passed on for at least this many rounds. After a longer split, one side takes the other's point.

Adding up all that both sides did meanwhile would overshoot, as each has made the whole way by itself.
"""


class RelayStream(ABC):
    """Holds the local agents' rows of a shared point, and applies everyone's messages. `RelayedPoint` says how.

    Args:
        hops: how many links a message crosses on its longest way.
    """

    def __init__(self, traffic: Traffic, channel: Channel, start: Tensor, hops: int) -> None:
        self.channel = channel
        self.point = start.clone(memory_format=torch.contiguous_format)
        self._traffic = traffic
        self._hops = hops

    @abstractmethod
    def send(self, change: Tensor, rate: float) -> Entries:
        """Start a round without waiting for the others, and return `Q(change)`."""

    @abstractmethod
    def pull(self, x: Tensor) -> None:
        """Add the messages that are due to `point` and to `x`."""

    def _send_to_all(self, change: Tensor, rate: float, crossings: np.ndarray) -> tuple[Entries, Exchange[Entries]]:
        """Send the local rows to every process, and count each as crossing so many links.

        Returns `Q(change)`, and the exchange that gives `rate` times that for all agents, in their order.
        """
        traffic = self._traffic
        placement = traffic.placement
        message = self.channel.compress(change)
        traffic.bytes_sent += self.channel.cost(message, crossings.tolist())
        others = [rank for rank in range(placement.processes) if rank != placement.rank]
        outgoing = {rank: list(range(len(change))) for rank in others}
        incoming = {rank: list(placement.block(rank)) for rank in others}
        arrive = self.channel.carry(message, Routes(outgoing, incoming))
        ours = Entries(message.rows.values.clone(), message.rows.positions)  # it may be `change` itself

        def everyones() -> Entries:
            heard = arrive()
            before_us = placement.local.start
            return stacked([*heard[:before_us], ours, *heard[before_us:]]).scaled(rate)

        return ours, Exchange(traffic, everyones, self._hops)


class FixedRelay(RelayStream):
    """Every message reaches every agent in the step in which it is sent."""

    def __init__(self, traffic: Traffic, channel: Channel, start: Tensor, hops: int) -> None:
        super().__init__(traffic, channel, start, hops)
        self._under_way: list[Exchange[Entries]] = []

    def send(self, change: Tensor, rate: float) -> Entries:
        crossings = np.full(len(change), self._traffic.placement.agents - 1)
        ours, exchange = self._send_to_all(change, rate, crossings)
        self._under_way.append(exchange)
        return ours

    def pull(self, x: Tensor) -> None:
        while self._under_way:
            total = self._under_way.pop(0)().sum(x.shape[1])
            self.point += total
            x += total
