"""The `Part` of `Relay`, which gives and ends at the shared point, and its rounds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thinwire.exchange.network import Network
from thinwire.exchange.relay import next_channel
from thinwire.frontends.model_rounds import ModelRounds, Workbench
from thinwire.frontends.optimizer_part import OptimizerPart
from thinwire.methods.base import State
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.store.states import GossipState
from thinwire.transport import spool
from thinwire.transport.tensors import Tensors, for_travel, travel_type

DECAY_TIMES_IN_A_LONG_RUN = 10
"""Unsent moves fade in about `1 / (1 - error_decay)` rounds. After so many times that, little of a run is in them."""


class RelayPart(OptimizerPart[LocalRelay]):
    """Runs relayed rounds on the weights. The shared point and the unsent moves live in its rounds."""

    ends_at_shared_point = True
    _rounds: "RelayRounds | None"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share: float | None = None
        """How much our messages count, if the sites have weights."""
        self._taken: Tensors | None = None
        """A neighbour's shared point, until the method starts there. The weights may have fewer digits."""
        self._has_moved = False
        """Whether the optimizer has stepped since the last round."""
        self._end_rounds_at_all_ranks = self._ranks.shared(self._end_rounds)
        self._copy_shared_point_at_all_ranks = self._ranks.shared(self._copy_shared_point)

    def weigh(self, weight: float, of_all_sites: list[float]) -> None:
        self.weight = weight
        self._share = weight / sum(of_all_sites)

    def point_to_give(self) -> Tensors:
        if not self._rounds:
            return for_travel(self._taken or self.weights())
        point = {name: spool.empty_like(x, travel_type(x)) for name, x in self.weights().items()}
        self._copy_shared_point_at_all_ranks(into=list(point.values()))
        return point

    def _copy_shared_point(self, into: Sequence[Tensor] = ()) -> None:
        assert self._rounds
        self._rounds.copy_shared_point(into)

    def load(self, tensors: Tensors, had_broken: bool) -> None:
        super().load(tensors, had_broken)
        self._taken = {name: tensors[name] for name in self._parameters} if tensors else None
        self._has_moved = False

    def load_model(self, saved: GossipState) -> None:
        super().load_model(saved)
        self._taken = None
        self._has_moved = saved["step"] % self.method.local_steps > 0

    def advance(self, t: int) -> None:
        super().advance(t)
        self._has_moved = t % self.method.local_steps > 0

    def _is_round_due(self, t: int) -> bool:
        """Whether any message is due in this step. Our own is, as soon as it is sent."""
        return t % self.method.local_steps == 0 or super()._is_round_due(t)

    def end_rounds(self) -> None:
        self._end_rounds_at_all_ranks()

    def _end_rounds(self) -> None:
        """Wait for all that is under way. After a long run, also put the weights at the shared point.

        All sites hold that already, so their mean needs no weights to travel. After a short run much of the progress is
        in the unsent moves, and the sites' own weights are averaged.
        """
        decay_times = (self.step // self.method.local_steps) * (1 - self.method.error_decay)
        is_long = round(decay_times, 6) >= DECAY_TIMES_IN_A_LONG_RUN
        if rounds := self._rounds:
            with self._copies.carrying():
                if is_long and self._has_moved:
                    rounds.send(self.step)
                rounds.pull(self.step + self._lag)
                if is_long:
                    rounds.move_to_shared_point()
        self._has_moved = False

    def _make_rounds(self, network: Network, bench: Workbench) -> "RelayRounds":
        has_taken = self._ranks.lead(lambda: self._taken is not None)  # only the head is given a neighbour's point
        start = list((self._taken or {}).values()) if has_taken else None
        self._taken = None
        rounds = RelayRounds(self.method, network, bench, start)
        rounds.share = self._share or 1 / network.agents
        return rounds


class RelayRounds(ModelRounds[LocalRelay]):
    """Runs `LocalRelay`'s rounds on each bucket."""

    share: float
    """How much this site's messages count among all."""

    def copy_shared_point(self, whole: Sequence[Tensor]) -> None:
        """Write the shared point into the head's whole tensors, which have the shapes of the weights."""
        for wave in self._owners.waves:
            s = self._own_state(wave)
            self._model.write_whole(whole, wave, s.shared.point if s else None)

    def move_to_shared_point(self) -> None:
        """Put the weights there, and drop the moves that were never sent."""
        for wave in self._owners.waves:
            s = self._own_state(wave)
            self._model.write("x", wave, s.shared.point if s else None)
            if s:
                s.e.zero_()
        self._start_next_move()

    def _skip_bucket(self, like: Tensor) -> None:
        channel = next_channel(self._network, self._method.compressor, like)
        self._network.add_relay_channel(channel)  # the head checks and passes on the messages of all buckets

    def _send_bucket(self, s: State) -> None:
        self._method.send(s, self.share)

    def _pull_bucket(self, s: State, t: int) -> None:
        self._method.pull(s)

    def _move_bucket(self, s: State, x: Tensor) -> None:
        s.x = x
        s.shared.point.copy_(x)
        s.e.zero_()
