"""The interface of whatever carries bytes between processes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

PROTOCOL = 2
"""The version of all that processes and sites say to each other. They refuse a peer with another."""

Arrival = Callable[[], dict[int, bytes]]
"""Waits for the frames of one `post`, and returns their payloads by the rank that sent them."""


class Label(NamedTuple):
    """Names a frame. A receiver gets the frame that it asks for, in whatever order they were sent."""

    stream: str
    round: int


class Transport:
    """Carries frames between the process `rank` and the others of `size`.

    This base class is the transport of a process that is alone, as the simulator is. It has nothing to carry.
    """

    rank = 0
    size = 1
    traffic = 0
    """The payload bytes that this process has sent to others."""

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        """Start sending a frame to some ranks, and receiving one from others. Return a function that waits for both.

        `outgoing` has the payload for each rank that is sent one. `expected` has the length of the payload from each
        rank that sends one, or a bound on it if the lengths are not `exact`.
        """
        return _nothing_arrives

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        """Return the "sum" or the "max" of the processes' tensors, entry by entry."""
        return tensor


def _nothing_arrives() -> dict[int, bytes]:
    return {}
