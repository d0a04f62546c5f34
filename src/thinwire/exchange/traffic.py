"""Keeps track of a process's messages: which step they belong to, which are under way, and how much was sent."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.outbox import Outbox
from thinwire.kernels import random
from thinwire.transport.base import Transport
from thinwire.transport.placement import Placement

NO_FAULT = 2**62
NOTHING_SENT = {"rounds": 0, "bytes": 0, "bytes_down": 0}
T = TypeVar("T")


class Traffic:
    """What all of a network's streams share: the transport, the step, and the counts."""

    def __init__(self, transport: Transport, placement: Placement, seed: int, device: torch.device) -> None:
        self.transport = transport
        self.placement = placement
        self.seed = seed
        self.device = device
        self.faults = torch.full((len(placement.local),), NO_FAULT, device=device)
        """The first step at which each local agent had a value that was not finite to send."""
        self.bytes_sent = 0
        self.bytes_down = 0
        """What the server has sent back."""
        self.rounds = 0
        """How many exchanges have had to follow one after another. Those under way together count once."""
        self.rounds_done = 0
        """How many of those the method has waited for. The next exchange counts as one more than this."""
        self.under_way: list[Exchange] = []
        self.outbox = Outbox()
        self.stream_names: list[str] = []
        """In the order in which they were given out."""
        self._streams = Counter[str]()
        self.begin(0)

    def begin(self, step: int) -> None:
        self.step = step
        self.next_purpose = random.MESSAGE

    def counts(self) -> dict[str, int]:
        return {"rounds": self.rounds, "bytes": self.bytes_sent, "bytes_down": self.bytes_down}

    def count_on_from(self, counts: Mapping[str, int]) -> None:
        """Go on from the `counts()` of an earlier network."""
        self.rounds = counts["rounds"]
        self.rounds_done = counts["rounds"]
        self.bytes_sent = counts["bytes"]
        self.bytes_down = counts["bytes_down"]

    def name_stream(self, kind: str) -> str:
        """Return the next name of this kind. All processes make their streams in one order, so the names agree."""
        self._streams[kind] += 1
        self.stream_names.append(f"{kind}-{self._streams[kind]}")
        return self.stream_names[-1]

    def take_purpose(self) -> int:
        """Return the number that keys the next message's random draws. Each message of a step has its own."""
        self.next_purpose += 1
        return self.next_purpose - 1

    def skip_to_message(self, place: int) -> None:
        """Give the next message this place among the step's. Other ranks of the site send those between."""
        self.next_purpose = random.MESSAGE + place

    def note_faults(self, places: np.ndarray, finite: Tensor) -> None:
        """Record this step for each agent whose row is not finite. `places` are theirs in the local block."""
        steps = torch.where(finite, NO_FAULT, self.step)
        self.faults.scatter_reduce_(0, random.to_device(places, self.device), steps, "amin")

    def settle(self) -> None:
        """Wait for every message that is under way."""
        for exchange in self.under_way[:]:
            exchange.receive()


class Exchange(Generic[T]):
    """Stands for messages that are under way. Calling it waits for them, and returns what `finish` makes of them.

    Args:
        hops: how many links they cross one after another. Each counts as a round.
    """

    def __init__(self, traffic: Traffic, finish: Callable[[], T], hops: int = 1) -> None:
        self._traffic = traffic
        self._round = traffic.rounds_done + hops
        self._finish: Callable[[], T] | None = finish
        self._failure: RunError | None = None
        traffic.rounds = max(traffic.rounds, self._round)
        traffic.under_way.append(self)

    def receive(self) -> None:
        """Wait for the messages, without counting that as the method's own wait."""
        if self._failure:  # its frames have been taken, so a second wait would last until the timeout
            raise self._failure
        if self._finish is not None:
            try:
                self._result = self._finish()
            except RunError as error:
                self._failure = copy.copy(error)  # without the traceback, which would keep the model alive
                raise
            self._finish = None
            self._traffic.under_way.remove(self)

    def peek(self) -> T:
        """Return the result, without counting that as the method's own wait."""
        self.receive()
        return self._result

    def __call__(self) -> T:
        self.receive()
        self._traffic.rounds_done = max(self._traffic.rounds_done, self._round)
        return self._result
