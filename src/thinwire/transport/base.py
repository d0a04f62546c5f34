"""What carries bytes between processes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

PROTOCOL = 2
"""The version of all that processes say to each other."""

Arrival = Callable[[], dict[int, bytes]]
"""Waits for the frames, and returns their payloads by rank."""


class Label(NamedTuple):
    """What a frame is. A receiver gets the frame that it asks for, in whatever order they were sent."""

    stream: str
    round: int


class Transport:
    """This one has no peers, and serves the simulator."""

    rank = 0
    size = 1
    traffic = 0
    """The payload bytes that this process has sent to others."""

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        """Start sending a frame to some ranks, and receiving one from others.

        `expected` has the lengths of those that come in, or bounds on them if they are not `exact`.
        """
        return dict

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """The "sum" or "max" over the processes."""
        return tensor
