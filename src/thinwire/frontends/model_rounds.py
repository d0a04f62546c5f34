"""The rounds of `LocalGossip` on a model's own tensors, a bucket at a time."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.network import Network
from thinwire.exchange.soundness import Gauge
from thinwire.exchange.wire import NO_FAULT, Wire
from thinwire.frontends.buckets import make_buckets
from thinwire.methods.base import State
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.training import state


class ModelRounds:
    """Each bucket has a state of the method. Of that, what `tensors` holds by name is copied in only for a call."""

    def __init__(
        self, method: LocalGossip, network: Network, tensors: dict[str, list[Tensor]], gauge: Gauge, part: int
    ) -> None:
        self._method = method
        self.network = network
        self._tensors = tensors
        self._gauge = gauge
        self._part = part
        self._buckets = make_buckets([tensor.numel() for tensor in tensors["x"]])
        self._states: list[State] = []
        self._start_next_move()
        for bucket in self._buckets:
            s = method.start(bucket.read(tensors["x"], network.context.dtype, network.wire.device), network)
            self._states.append(State(**{name: part for name, part in vars(s).items() if name not in tensors}))
        weakref.finalize(self, _hand_in, network.wire)

    @property
    def bytes_sent(self) -> int:
        return self.network.wire.bytes_sent

    def send(self, t: int) -> None:
        self._send(t)
        self._start_next_move()

    def pull(self, t: int) -> None:
        self.network.begin(t)
        with self._gauge.gossiping(self._tensors["x"], self._part):
            self._pull(t)

    def send_and_pull(self, t: int) -> None:
        """In one step. This reads the model less often than the two calls would."""
        self._send(t)
        self._pull(t)
        self._start_next_move()

    def move_to(self, weights: list[Tensor]) -> None:
        for bucket, s in zip(self._buckets, self._each("x"), strict=True):
            self._move(s, bucket.read(weights, s.x.dtype, s.x.device))
        self._start_next_move()

    def move_to_mean(self, keeping: list[bool]) -> None:
        """Take the mean over the team, a bucket at a time. `keeping` says of each tensor whether to leave it alone."""
        team = self.network.team
        flags = [torch.tensor(flag).expand(x.numel()) for flag, x in zip(keeping, self._tensors["x"], strict=True)]
        for bucket, s in zip(self._buckets, self._each("x"), strict=True):
            is_kept = bucket.read(flags, torch.bool, s.x.device)
            self._move(s, torch.where(is_kept, s.x, team.reduce(s.x / team.size)))
        self._start_next_move()

    def state_dict(self) -> dict[str, Any]:
        return {"links": self.network.state_dict(), "buckets": state.flatten(self._states)}

    def load_state_dict(self, saved: dict[str, Any], t: int) -> None:
        self.network.load_state_dict(saved["links"] | {"step": t})
        for name, rows in state.flatten(self._states).items():
            rows.copy_(saved["buckets"][name])

    def settle(self) -> None:
        self.network.wire.settle()

    def _send(self, t: int) -> None:
        self.network.begin(t)
        # The whole round is measured first, so that no bucket of a wild one is applied.
        self._gauge.note_point(self._tensors["x"], self._part)
        self._gauge.note_tracker(self._tensors.get("a", ()))
        for s in self._each("x", "a"):
            self._method.send(s)
        if int(self.network.wire.faults) < NO_FAULT:
            raise RunError(f"this site's weights or gradients are not finite at step {t}. Lower the learning rate")

    def _pull(self, t: int) -> None:
        for s in self._each("x", "c"):
            self._method.pull(s, t)

    def _start_next_move(self) -> None:
        """Only the optimizer's steps are this site's own move, and not what a round or a mean has done since."""
        self._gauge.start_at(self._tensors["x"], self._part)

    def _move(self, s: State, x: Tensor) -> None:
        if self._method.outer_momentum:  # which must not take this for a move to repeat
            s.s += x - s.x
        s.x = x

    def _each(self, *names: str) -> Iterator[State]:
        held = {name: tensors for name, tensors in self._tensors.items() if name in names}
        dtype, device = self.network.context.dtype, self.network.wire.device
        for bucket, s in zip(self._buckets, self._states, strict=True):
            vars(s).update({name: bucket.read(tensors, dtype, device) for name, tensors in held.items()})
            yield s
            for name, tensors in held.items():
                bucket.write(tensors, vars(s).pop(name))


def _hand_in(wire: Wire) -> None:
    """A script may end while its last round travels, and a slower neighbour still needs that."""
    if not hasattr(sys, "last_value"):  # which an uncaught error leaves
        with suppress(RunError):
            wire.settle()
