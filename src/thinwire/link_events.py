"""What a site records of its links, in `events.csv`."""

from typing import NamedTuple

EVENTS = "events.csv"
FINISHED = "it has finished"
"""Part of the cause, if a link closed as it should."""


class LinkEvent(NamedTuple):
    time: str
    step: int
    neighbour: str
    event: str
    """One of opened, closed and failed. The last is an attempt that opened none."""
    cause: str
