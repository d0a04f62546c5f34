"""What a site knows of one neighbour, and the link on which their rounds travel."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from thinwire.sites.messages import NoteKey, Offer, Position, RoundHeader, Status
from thinwire.sites.shares import Share


@dataclass(eq=False)
class Link:
    """Carries rounds from when both ends have offered it until either closes it. A connection may see several."""

    name: str
    agent: int
    is_low: bool
    """Whether ours is the lower-numbered end."""
    is_continued: bool
    """Whether both ends hold the same public copies already, from the start or from a saved state."""
    serial: int = field(default_factory=count().__next__)
    """Tells it from all other links of this process."""
    is_closed: bool = False
    inbox: dict[int, deque[tuple[RoundHeader, bytes]]] = field(default_factory=lambda: defaultdict(deque))
    """By stream, the neighbour's rounds that are not yet applied."""
    untried: set[int] = field(default_factory=set)
    """The streams whose first round is not done."""
    step: int = 0
    """The step at which the neighbour sent the last round that we applied."""
    has_better_point: bool = False
    """Whether its relayed point has parted from ours for good, and is the one to keep."""


@dataclass(eq=False)
class Neighbour:
    """Lasts as long as one connection. Only `Membership` and its `Averaging` change it."""

    name: str
    status: Status
    """The last that it told us."""
    position: Position
    link: Link | None = None

    # Our side of the link, as `Status` describes it.
    generation: int = 0
    closed_because: str = ""
    offer: Offer | None = None
    stays_apart: bool = False

    settled_in: int | None = None
    """Its generation when we took a point as good as its own. Until that changes, we need none from it."""
    wants_parts: int | None = None
    """Set while it waits for our point."""

    # For the mean that is under way.
    knows: set[NoteKey] = field(default_factory=set)
    """The `Waiting` notes that we have sent it."""
    branch: tuple[int, Share] | None = None
    """Its sum, and the view that it is for."""
    has_mean: int = -1
    """The number of the last mean whose result has crossed this connection."""

    @property
    def is_apart(self) -> bool:
        return self.stays_apart or self.status.stays_apart

    @property
    def step(self) -> int:
        """How far it has come. On a link that is as far as its rounds have, as it may be up to a round ahead."""
        if self.link and not self.status.is_averaging:
            return self.link.step
        return self.status.step


@dataclass
class Told:
    """What we last told a neighbour of ourselves."""

    standing: dict[str, Any]
    """Our status, without the step and the position."""
    step: int
    position: Position
    at: float
