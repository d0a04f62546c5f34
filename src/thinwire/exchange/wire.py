"""What all of a run's streams share: the transport, the step, and the counts of what was sent."""

from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from thinwire.kernels import random
from thinwire.transport.base import Transport
from thinwire.transport.placement import Placement

NO_FAULT = 2**62
T = TypeVar("T")


class Wire:
    def __init__(self, transport: Transport, placement: Placement, seed: int, device: torch.device) -> None:
        self.transport, self.placement, self.seed, self.device = transport, placement, seed, device
        self.faults = torch.full((len(placement.local),), NO_FAULT, device=device)
        """The first step at which each local agent had a value that was not finite to send."""
        self.bytes_sent = self.bytes_down = self.rounds = self.rounds_done = 0
        self.under_way: list[Exchange] = []
        self._streams = Counter[str]()
        self.begin(0)

    def begin(self, step: int) -> None:
        self.step, self.next_purpose = step, random.MESSAGE

    def count_on_from(self, other: "Wire") -> None:
        self.bytes_sent, self.rounds, self.rounds_done = other.bytes_sent, other.rounds, other.rounds

    def name_stream(self, kind: str) -> str:
        self._streams[kind] += 1
        return f"{kind}-{self._streams[kind]}"

    def take_purpose(self) -> int:
        """Each message of a step has its own draws, in the order of asking."""
        self.next_purpose += 1
        return self.next_purpose - 1

    def note_faults(self, agents: np.ndarray, finite: Tensor) -> None:
        """`agents` are places in the local block."""
        steps = torch.where(finite, NO_FAULT, self.step)
        self.faults.scatter_reduce_(0, random.to_device(agents, self.device), steps, "amin")

    def settle(self) -> None:
        """Wait for every message that is under way."""
        for exchange in self.under_way[:]:
            exchange.receive()


class Exchange(Generic[T]):
    """Messages under way; call it for the result. Those that are under way together count as one round."""

    def __init__(self, wire: Wire, finish: Callable[[], T]) -> None:
        self._wire, self._round = wire, wire.rounds_done + 1
        self._finish: Callable[[], T] | None = finish
        wire.rounds = max(wire.rounds, self._round)
        wire.under_way.append(self)

    def receive(self) -> None:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
            self._wire.under_way.remove(self)

    def __call__(self) -> T:
        self.receive()
        self._wire.rounds_done = max(self._wire.rounds_done, self._round)
        return self._result
