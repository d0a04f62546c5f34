"""Runs a method's rounds on a model's own tensors, a bucket at a time. Every rank of a site makes each call."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.traffic import NO_FAULT, Traffic
from thinwire.frontends.model_buckets import ModelBuckets
from thinwire.frontends.spread_state import SpreadState
from thinwire.methods.base import State
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.teams.groups import Ranks
from thinwire.training import state

M = TypeVar("M", LocalGossip, LocalRelay)


class Workbench(NamedTuple):
    """What the rounds work on."""

    model: ModelBuckets
    ranks: Ranks
    gauge: Gauge
    part: int
    """The number by which the gauge knows this part of the model."""


class ModelRounds(ABC, Generic[M]):
    """Holds a state of the method for each bucket that this rank owns. A subclass says what a round does to one.

    The method's "x" is the weights. A `Gossip` with tracking also has "c", the correction to the gradients, and "a",
    their sum since the last round. These are as large as the model, and exist already. So a bucket's stretch of them is
    copied into its state only for the length of a call.

    A bucket's streams have the names and the random draws that they would have if one rank owned all. So other sites
    cannot tell how this one is sharded.

    Args:
        start: the head's whole tensors at which the method starts, if that is not at the weights.
    """

    def __init__(self, method: M, network: Network, bench: Workbench, start: Sequence[Tensor] | None = None) -> None:
        self._method: M = method
        self._network = network
        self._traffic = network.traffic
        self._device = network.traffic.device
        self._model, self._ranks, self._gauge, self._part = bench
        self._owners = self._model.owners
        self._states: dict[int, State] = {}
        """By the number of the bucket."""
        self._start_next_move()
        read = partial(self._model.read, "x") if start is None else partial(self._model.read_whole, start)
        for wave in self._owners.waves:
            self._owners.run(partial(self._start_wave, wave, read(wave, self._device)))
        if not self._owners.are_several:  # whose ranks could not meet again while the script ends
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

    def move_to(self, mean: Sequence[Tensor]) -> None:
        """Replace the weights by the sites' mean, which only the head has."""
        for wave in self._owners.waves:
            x: Any = self._model.read_whole(mean, wave, self._device)  # None only where there is no work
            self._work_on(wave, ["x"], partial(self._move_bucket, x=x))
        self._start_next_move()

    def settle(self) -> None:
        """Wait for the rounds that are under way."""
        self._owners.run(self._traffic.settle)

    def state_dict(self) -> dict[str, Any] | None:
        """Return the whole site's state at the head, and None elsewhere. A head that owns all may call it alone."""
        ours: dict[str, Any] = {}

        def save() -> None:
            ours["links"] = self._network.state_dict()
            ours["buckets"] = state.flatten(self._states)

        if self._owners.are_several:
            self._owners.run(save)
            return self._spread_state().collect(ours)
        if self._ranks.is_head:
            save()
        return ours or None

    def load_state_dict(self, saved: dict[str, Any] | None, t: int) -> None:
        """Go on from the whole site's state. Only the head's is read."""
        ours = self._spread_state().deal_out(saved) if self._owners.are_several else saved

        def load() -> None:
            assert ours
            self._network.load_state_dict(ours["links"] | {"step": t})
            for name, rows in state.flatten(self._states).items():
                rows.copy_(ours["buckets"][name])

        self._owners.run(load)

    @abstractmethod
    def _skip_bucket(self, like: Tensor) -> None:
        """Pass over the streams of a bucket that another rank owns. Its row has this shape and type."""

    @abstractmethod
    def _send_bucket(self, s: State) -> None: ...

    @abstractmethod
    def _pull_bucket(self, s: State, t: int) -> None: ...

    @abstractmethod
    def _move_bucket(self, s: State, x: Tensor) -> None: ...

    # Starting, sending and pulling

    def _start_wave(self, wave: range, x: Tensor | None) -> None:
        for number in wave:
            if x is not None and number == self._owners.ours_in(wave):
                first = vars(self._method.start(x, self._network))
                self._states[number] = State(**{name: first[name] for name in first if name not in self._model.tensors})
            else:
                width = self._model.buckets[number].width
                self._skip_bucket(torch.empty(1, width, dtype=self._model.dtype, device="meta"))

    def _send(self, t: int) -> None:
        self._network.begin(t)
        # The whole round is measured first, so that no bucket of a wild one is applied.
        self._gauge.note_point(self._model.gauged("x"), self._part)
        self._gauge.note_tracker(self._model.gauged("a"))
        outbox = self._traffic.outbox
        # Messages must leave in the order of their `send`s, or a neighbour would stop waiting for one that seems to
        # have been passed over. Several owners keep that order only if none holds a message back.
        with nullcontext() if self._owners.are_several else outbox.holding():
            for wave in self._owners.waves:
                if (number := self._owners.ours_in(wave)) is not None:
                    self._traffic.skip_to_message(number * self._method.streams)  # each stream sends one
                self._work_on(wave, ["x", "a"], self._send_bucket)
            self._owners.run(outbox.flush)
        self._count_bytes_at_head()
        if any(self._ranks.together.gather(int(self._traffic.faults) < NO_FAULT)):
            raise RunError(f"this site's weights or gradients are not finite at step {t}. Lower the learning rate")

    def _pull(self, t: int) -> None:
        for wave in self._owners.waves:
            self._work_on(wave, ["x", "c"], partial(self._pull_bucket, t=t))

    def _start_next_move(self) -> None:
        """Measure the next move from here. Only the optimizer's steps count, and not what a round or a mean does."""
        self._gauge.start_at(self._model.gauged("x"), self._part)

    def _work_on(self, wave: range, names: list[str], work: Callable[[State], None]) -> None:
        """Let each owner work on its bucket's state, to which it lends that stretch of the named tensors."""
        lent = [name for name in names if name in self._model.tensors]
        rows = {name: self._model.read(name, wave, self._device) for name in lent}
        s = self._own_state(wave)
        if s:
            vars(s).update(rows)
        self._owners.run(lambda: work(s) if s else None)
        for name in lent:
            self._model.write(name, wave, vars(s).pop(name) if s else None)

    def _own_state(self, wave: range) -> State | None:
        number = self._owners.ours_in(wave)
        return None if number is None else self._states[number]

    def _count_bytes_at_head(self) -> None:
        """Move all ranks' counts to the head, whose links have carried the bytes."""
        counts = self._ranks.together.gather(self._traffic.bytes_sent)
        self._traffic.bytes_sent = sum(counts) if self._ranks.is_head else 0

    def _spread_state(self) -> SpreadState:
        names = self._traffic.stream_names
        bucket_of_stream = {name: place // self._method.streams for place, name in enumerate(names)}
        return SpreadState(self._ranks.together, self._owners.of, bucket_of_stream)


def _hand_in(traffic: Traffic) -> None:
    """Wait for a round that still travels as a script ends, since a slower neighbour needs it."""
    if not hasattr(sys, "last_value"):  # which an uncaught error leaves
        with suppress(RunError):
            traffic.settle()
