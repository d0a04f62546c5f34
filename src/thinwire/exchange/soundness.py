"""The one test of whether a model may travel: it must be finite, below the bound for divergence, and not wild.

An agent's *move* is how far its own steps took its point between two of its messages. It is *wild* to another agent if
it is over ten times that one's largest so far, and longer than that one's point has ever been, and longer than 1. A
tracker's row counts as the move that it would cause.

What gossip adds to a point is no part of a move. Else one large round would raise the neighbours' own limits, and after
it no round could be ten times as large as theirs.

Each agent measures itself with a `Gauge`, and sends the `Reading` along with its messages. So both ends of a link
come to the same verdict, whatever the compressor has left of the move.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from thinwire.kernels.measure import length_of, sketch_of

RUNAWAY = 1e12
"""A length that means divergence, though float64 would stay finite for much longer."""
WILD_FACTOR = 10
SHORTEST_WILD_MOVE = 1.0
"""A model that starts at zero has no length yet to compare a move with."""
LARGEST_TRACKER_FACTOR = 1000
"""Steps say little about the gradient before the first one, or under an optimizer such as Adam."""
SHORTEST_WILD_TRACKER = 10.0
"""An agent whose rows are already fitted has almost no gradient to compare a tracker with."""

NOT_FINITE = "weights or gradients are not finite, or so large that they have diverged"
WILD = "weights or gradients moved wildly, over ten times as far as a neighbour's ever have"
RUNAWAY_VALUES = "it sent values that are not finite, or so large that it has diverged"
LIKELY_CAUSES = "The likely causes are a learning rate that is too large, and rows with huge values or in other units"
HOW_TO_ALLOW = "If such moves are meant, set refuse_wild to false at every site"


class Reading(NamedTuple):
    """An agent's largest move and tracker so far, and the largest that it accepts from others."""

    move: float = 0.0
    tracker: float = 0.0
    move_limit: float = math.inf
    tracker_limit: float = math.inf

    @property
    def is_bounded(self) -> bool:
        return self.move < RUNAWAY and self.tracker < RUNAWAY

    @property
    def refuses_wild(self) -> bool:
        return math.isfinite(self.move_limit)

    def is_wild_to(self, other: "Reading") -> bool:
        """Whether the `other` agent must refuse ours.

        If our tracker is too large for it, but its own move is too large for us, then only it is wild.
        """
        if self.move > other.move_limit:
            return True
        return self.tracker > other.tracker_limit and other.move <= self.move_limit


READING = struct.Struct("<4d")


class Extremes(NamedTuple):
    """What a gauge has seen so far. It belongs to the point, and is saved and handed on with it."""

    move: float = 0.0
    tracker: float = 0.0
    length: float = 0.0


class Gauge:
    """Measures one agent's moves. A model may come in several parts, each with its own optimizer.

    Args:
        refuses_wild: if False, any finite move is accepted.
    """

    def __init__(self, refuses_wild: bool = True) -> None:
        self.refuses_wild = refuses_wild
        self.weight = 1.0
        """How much our loss counts, beside the other agents'."""
        self.heaviest = 0.0
        """The largest weight of any agent. Its moves are longer by right, and so are those of all that follow it."""
        self.extremes = Extremes()
        self._sketches: dict[int, Tensor] = {}

    @property
    def reading(self) -> Reading:
        move, tracker, length = self.extremes
        if not self.refuses_wild:
            return Reading(move, tracker)
        allowance = max(self.heaviest / self.weight, 1)
        move_limit = max(WILD_FACTOR * allowance * move, length, SHORTEST_WILD_MOVE)
        if not tracker:
            return Reading(move, tracker, move_limit)
        # Our largest tracker has caused our largest move. One k times as large would cause k times that move.
        factor_for_a_wild_move = move_limit / move if move else math.inf
        factor = min(factor_for_a_wild_move, LARGEST_TRACKER_FACTOR * allowance)
        return Reading(move, tracker, move_limit, max(factor * tracker, SHORTEST_WILD_TRACKER))

    def restart(self, extremes: Extremes) -> None:
        """Go on with another point's history."""
        self.extremes = extremes
        self._sketches.clear()

    def start_at(self, point: Iterable[Tensor], part: int = 0) -> None:
        """Measure the next move from here."""
        self._sketches.pop(part, None)
        self.note_point(point, part)

    def note_point(self, point: Iterable[Tensor], part: int = 0) -> None:
        sketch = sketch_of(point)
        move = length_of(sketch - self._sketches.get(part, sketch))
        length = length_of(sketch)
        self._sketches[part] = sketch
        if length >= RUNAWAY:
            move = math.inf
        seen = self.extremes
        self.extremes = Extremes(max(seen.move, move), seen.tracker, max(seen.length, length))

    def note_move(self, move: Tensor) -> None:
        """Note a move that the method has worked out itself."""
        self.extremes = self.extremes._replace(move=max(self.extremes.move, length_of(move)))

    def note_flow(self, flow: Iterable[Tensor], part: int = 0) -> None:
        """Gossip is about to add this to the point."""
        self._shift_start(sketch_of(flow), part)

    @contextmanager
    def gossiping(self, point: Iterable[Tensor], part: int = 0) -> Iterator[None]:
        """Count as no move whatever the block does to these tensors. They are read twice."""
        before = sketch_of(point)
        yield
        self._shift_start(sketch_of(point) - before, part)

    def note_tracker(self, tracker: Iterable[Tensor]) -> None:
        length = math.hypot(*map(length_of, tracker))
        self.extremes = self.extremes._replace(tracker=max(self.extremes.tracker, length))

    def note_other(self, values: Tensor) -> None:
        """Note values that have no known scale, and need only be bounded."""
        if not is_bounded([values]):
            self.extremes = self.extremes._replace(tracker=math.inf)

    def _shift_start(self, change: Tensor, part: int) -> None:
        if part in self._sketches:
            self._sketches[part] = self._sketches[part] + change


def is_bounded(tensors: Iterable[Tensor]) -> bool:
    """Whether these are finite, and below the bound for divergence."""
    return all(length_of(tensor) < RUNAWAY for tensor in tensors)
