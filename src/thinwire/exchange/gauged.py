"""Judges soundness where nobody can leave, so that an unsound model stops all.

That is at sites in lockstep, and under `torchrun` for `Optimizer` and `Gossip`, whose ranks each run a user's own code.
"""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from thinwire.errors import RunError
from thinwire.exchange.soundness import HOW_TO_ALLOW, LIKELY_CAUSES, NOT_FINITE, READING, WILD, Gauge, Reading
from thinwire.transport.base import Arrival, Label, Transport
from thinwire.transport.collectives import Collectives


class UnsoundError(RunError):
    """An agent's model has broken, and the run cannot mend it."""


class GaugedTransport(Transport):
    """Sends the gauge's reading with each frame, and stops the run before a frame from an unsound model is used.

    Args:
        name_of: what to call the process of a given rank in an error.
    """

    def __init__(self, inner: Transport, gauge: Gauge, name_of: Callable[[int], str]) -> None:
        self.rank = inner.rank
        self.size = inner.size
        self._inner = inner
        self._gauge = gauge
        self._name_of = name_of

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        ours = self._gauge.reading
        frames = {rank: READING.pack(*ours) + payload for rank, payload in outgoing.items()}
        lengths = {rank: READING.size + length for rank, length in expected.items()}
        arrive = self._inner.post(label, frames, lengths, exact)

        def arrive_and_judge() -> dict[int, bytes]:
            heard = arrive()
            readings = {rank: Reading(*READING.unpack_from(frame)) for rank, frame in heard.items()}
            _require_sound({self.rank: ours} | readings, self._name_of, judge=self.rank)
            return {rank: frame[READING.size :] for rank, frame in heard.items()}

        return arrive_and_judge

    def all_reduce(self, tensor: Tensor, operation: str) -> Tensor:
        return self._inner.all_reduce(tensor, operation)


def require_all_sound(point: Iterable[Tensor], gauge: Gauge, team: Collectives) -> None:
    """Before a mean, stop every rank if any one's point is unsound. It may have moved since its last round."""
    gauge.note_point(point)
    readings = team.gather(list(gauge.reading))
    _require_sound({rank: Reading(*reading) for rank, reading in enumerate(readings)}, "rank {}".format)


def _require_sound(readings: Mapping[int, Reading], name_of: Callable[[int], str], judge: int | None = None) -> None:
    """Name the first rank whose model is unsound. Given a `judge`, only that rank is compared with the others."""
    for rank, reading in readings.items():
        if not reading.is_bounded:
            raise UnsoundError(f"{name_of(rank)}'s {NOT_FINITE}. {LIKELY_CAUSES}")
    for rank, reading in readings.items():
        others = readings.values() if judge in (None, rank) else [readings[judge]]
        if any(reading.is_wild_to(other) for other in others):
            raise UnsoundError(f"{name_of(rank)}'s {WILD}. {LIKELY_CAUSES}. {HOW_TO_ALLOW}")
