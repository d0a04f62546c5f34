"""Runs a method's rounds on a model's own tensors, a bucket at a time. Only a site's head does so."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from thinwire.errors import RunError
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.traffic import NO_FAULT, Traffic
from thinwire.frontends.model_buckets import ModelBuckets
from thinwire.frontends.shelf import Shelf
from thinwire.methods.base import State
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.training import state

M = TypeVar("M", LocalGossip, LocalRelay)


class Workbench(NamedTuple):
    """What the rounds work on."""

    model: ModelBuckets
    shelf: Shelf
    gauge: Gauge
    part: int
    """The number by which the gauge knows this part of the model."""


class ModelRounds(ABC, Generic[M]):
    """Holds a state of the method for each bucket of the model. A subclass says what a round does to one.

    The method's "x" is the weights. A `Gossip` with tracking also has "c", the correction to the gradients, and "a",
    their sum since the last round. These are as large as the model, and exist already. So a bucket's stretch of them is
    copied into its state only for the length of a call.

    Args:
        start: whole tensors at which the method starts, if that is not at the weights.
    """

    def __init__(self, method: M, network: Network, bench: Workbench, start: list[Tensor] | None = None) -> None:
        self._method: M = method
        self._network = network
        self._device = network.traffic.device
        self._model, self._shelf, self._gauge, self._part = bench
        self._states: list[State] = []
        self._start_next_move()
        for number, bucket in enumerate(self._model.buckets):
            x = (
                bucket.read(start, self._model.dtype, self._device)
                if start
                else self._model.read("x", number, self._device)
            )
            first = vars(method.start(x, network))
            self._states.append(State(**{name: first[name] for name in first if name not in self._model.tensors}))
            self._shelf.put_away(number, self._kept_tensors(number))
        if not self._shelf.is_used:
            weakref.finalize(self, _hand_in, network.traffic)

    def send(self, t: int) -> None:
        self._send(t)
        self._start_next_move()

    def pull(self, t: int) -> None:
        self._network.begin(t)
        with self._gauge.gossiping(self._model.gauged("x"), self._part):
            self._pull(t)

    def send_and_pull(self, t: int) -> None:
        """Do both in one step. This reads the model less often than the two calls would."""
        self._send(t)
        self._pull(t)
        self._start_next_move()

    def move_to(self, weights: list[Tensor]) -> None:
        """Replace the weights by the sites' mean."""
        for bucket, s in zip(self._model.buckets, self._states_with("x"), strict=True):
            self._move_bucket(s, bucket.read(weights, s.x.dtype, s.x.device))
        self._start_next_move()

    def settle(self) -> None:
        """Wait for the rounds that are under way."""
        with self._all_at_hand():
            self._network.traffic.settle()

    def state_dict(self) -> dict[str, Any]:
        with self._all_at_hand():
            saved = {"links": self._network.state_dict(), "buckets": state.flatten(self._states)}
            return tree_map_only(Tensor, Tensor.detach, saved)  # which keep their values when the shelf takes ours

    def load_state_dict(self, saved: dict[str, Any], t: int) -> None:
        with self._all_at_hand():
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
        self._gauge.note_point(self._model.gauged("x"), self._part)
        self._gauge.note_tracker(self._model.gauged("a"))
        for s in self._states_with("x", "a"):
            self._send_bucket(s)
        if int(self._network.traffic.faults) < NO_FAULT:
            raise RunError(f"this site's weights or gradients are not finite at step {t}. Lower the learning rate")

    def _pull(self, t: int) -> None:
        for s in self._states_with("x", "c"):
            self._pull_bucket(s, t)

    def _start_next_move(self) -> None:
        """Measure the next move from here. Only the optimizer's steps count, and not what a round or a mean does."""
        self._gauge.start_at(self._model.gauged("x"), self._part)

    def _states_with(self, *names: str) -> Iterator[State]:
        """Yield each bucket's state with its stretch of these tensors, and write that back afterwards.

        The last bucket is written back only when the iterator ends, so a `zip` over it must be strict.
        """
        lent = [name for name in names if name in self._model.tensors]
        for number, s in enumerate(self._states):
            with self._shelf.lending(number, partial(self._kept_tensors, number)):
                for name in lent:
                    vars(s)[name] = self._model.read(name, number, self._device)
                yield s
                for name in lent:
                    self._model.write(name, number, vars(s).pop(name))

    @contextmanager
    def _all_at_hand(self) -> Iterator[None]:
        with ExitStack() as lent:
            for number in range(len(self._states)):
                lent.enter_context(self._shelf.lending(number, partial(self._kept_tensors, number), spooled=True))
            yield

    def _kept_tensors(self, number: int) -> list[Tensor]:
        """Return all that a bucket's state holds between rounds, with what lives on its links."""
        tensors: list[Tensor] = []
        for value in vars(self._states[number]).values():
            tensors += [value] if isinstance(value, Tensor) else value.large_tensors()
        return tensors


def _hand_in(traffic: Traffic) -> None:
    """Wait for a round that still travels as a script ends, since a slower neighbour needs it."""
    if not hasattr(sys, "last_value"):  # which an uncaught error leaves
        with suppress(RunError):
            traffic.settle()
