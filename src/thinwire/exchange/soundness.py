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
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

RUNAWAY = 1e12
"""A length that means divergence, though float64 would stay finite for much longer."""
WILD_FACTOR = 10
SHORTEST_WILD_MOVE = 1.0
"""A model that starts at zero has no length yet to compare a move with."""
LARGEST_TRACKER_FACTOR = 1000
"""Steps say little about the gradient before the first one, or under an optimizer such as Adam."""
SHORTEST_WILD_TRACKER = 10.0
"""An agent whose rows are already fitted has almost no gradient to compare a tracker with."""

SKETCH_WIDTH = 1021
"""A prime, so that a column of a weight matrix does not fold into one place."""
SKETCH_PIECE = 2**18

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

    def note_move(self, length: float) -> None:
        """Note a move that was measured elsewhere."""
        self.extremes = self.extremes._replace(move=max(self.extremes.move, length))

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


def length_of(tensor: Tensor) -> float:
    """Return the 2-norm, which is infinite if a value is NaN."""
    wide_enough = torch.promote_types(tensor.dtype, torch.float32)
    length = float(torch.linalg.vector_norm(tensor.detach(), dtype=wide_enough))
    return math.inf if math.isnan(length) else length


def sketch_of(tensors: Iterable[Tensor]) -> Tensor:
    """Fold a point into a short vector, with random signs (a count sketch).

    The distance between two points' sketches is theirs, to a few percent. So a move can be measured without a second
    copy of the model.
    """
    folded: list[Tensor] = []
    for tensor in tensors:
        for piece in tensor.detach().reshape(-1).split(SKETCH_PIECE):
            # Tensors that move alike must get other places, and other signs in each place.
            shift = len(folded) % SKETCH_WIDTH
            signed = piece * _signs(piece.device)[2 * shift : 2 * shift + len(piece)]
            padded = torch.nn.functional.pad(signed, (shift, -(shift + len(piece)) % SKETCH_WIDTH))
            folded.append(padded.view(-1, SKETCH_WIDTH).sum(0))
    device = folded[0].device  # a model may lie on several
    return torch.stack([each.to(device) for each in folded]).sum(0).cpu()


@cache
def _signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (2 * SKETCH_PIECE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float32)
