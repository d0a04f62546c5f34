"""What a site records of its links, in `events.csv`."""

from typing import NamedTuple

FINISHED = "it has finished"
"""Part of the cause, if a link closed as it should."""


class LinkEvent(NamedTuple):
    time: str
    step: int
    neighbour: str
    event: str
    """A link has opened or closed, or an attempt at one has failed. Or the site in `neighbour` broke or stopped."""
    cause: str
