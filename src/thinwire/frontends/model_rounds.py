"""Runs a method's rounds on a model's own tensors, a bucket at a time."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.buckets import make_buckets
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.traffic import NO_FAULT, Traffic
from thinwire.methods.base import State
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.training import state

M = TypeVar("M", LocalGossip, LocalRelay)


class ModelRounds(ABC, Generic[M]):
    """Holds a state of the method for each bucket of the model. A subclass says what a round does to one.

    The method's "x", and under tracking "c" and "a", are as large as the model, and exist already in `tensors`,
    with one tensor for each parameter. So a bucket's stretch of them is copied into its state only for a call.

    Args:
        part: the number by which the gauge knows this part of the model.
        start: where the method starts, if that is not at the weights.
    """

    def __init__(
        self,
        method: M,
        network: Network,
        tensors: dict[str, list[Tensor]],
        gauge: Gauge,
        part: int,
        start: list[Tensor] | None = None,
    ) -> None:
        self._method: M = method
        self._network = network
        self._tensors = tensors
        self._gauge = gauge
        self._part = part
        self._buckets = make_buckets([tensor.numel() for tensor in tensors["x"]])
        self._states: list[State] = []
        self._start_next_move()
        for bucket in self._buckets:
            s = method.start(bucket.read(start or tensors["x"], network.context.dtype, network.traffic.device), network)
            self._states.append(State(**{name: value for name, value in vars(s).items() if name not in tensors}))
        weakref.finalize(self, _hand_in, network.traffic)

    def send(self, t: int) -> None:
        self._send(t)
        self._start_next_move()

    def pull(self, t: int) -> None:
        self._network.begin(t)
        with self._gauge.gossiping(self._tensors["x"], self._part):
            self._pull(t)

    def send_and_pull(self, t: int) -> None:
        """Do both in one step. This reads the model less often than the two calls would."""
        self._send(t)
        self._pull(t)
        self._start_next_move()

    def move_to(self, weights: list[Tensor]) -> None:
        """Replace the weights by the sites' mean."""
        for bucket, s in zip(self._buckets, self._states_with("x"), strict=True):
            self._move_bucket(s, bucket.read(weights, s.x.dtype, s.x.device))
        self._start_next_move()

    def state_dict(self) -> dict[str, Any]:
        return {"links": self._network.state_dict(), "buckets": state.flatten(self._states)}

    def load_state_dict(self, saved: dict[str, Any], t: int) -> None:
        self._network.load_state_dict(saved["links"] | {"step": t})
        for name, rows in state.flatten(self._states).items():
            rows.copy_(saved["buckets"][name])

    @abstractmethod
    def _send_bucket(self, s: State) -> None: ...

    @abstractmethod
    def _pull_bucket(self, s: State, t: int) -> None: ...

    @abstractmethod
    def _move_bucket(self, s: State, x: Tensor) -> None: ...

    def _send(self, t: int) -> None:
        self._network.begin(t)
        # The whole round is measured first, so that no bucket of a wild one is applied.
        self._gauge.note_point(self._tensors["x"], self._part)
        self._gauge.note_tracker(self._tensors.get("a", ()))
        for s in self._states_with("x", "a"):
            self._send_bucket(s)
        if int(self._network.traffic.faults) < NO_FAULT:
            raise RunError(f"this site's weights or gradients are not finite at step {t}. Lower the learning rate")

    def _pull(self, t: int) -> None:
        for s in self._states_with("x", "c"):
            self._pull_bucket(s, t)

    def _start_next_move(self) -> None:
        """Measure the next move from here. Only the optimizer's steps count, and not what a round or a mean does."""
        self._gauge.start_at(self._tensors["x"], self._part)

    def _states_with(self, *names: str) -> Iterator[State]:
        """Yield each bucket's state with its stretch of these tensors, and write that back afterwards."""
        lent = {name: tensors for name, tensors in self._tensors.items() if name in names}
        for bucket, s in zip(self._buckets, self._states, strict=True):
            for name, tensors in lent.items():
                vars(s)[name] = bucket.read(tensors, self._network.context.dtype, self._network.traffic.device)
            yield s
            for name, tensors in lent.items():
                bucket.write(tensors, vars(s).pop(name))


def _hand_in(traffic: Traffic) -> None:
    """Wait for a round that still travels as a script ends, since a slower neighbour needs it."""
    if not hasattr(sys, "last_value"):  # which an uncaught error leaves
        with suppress(RunError):
            traffic.settle()
