"""What a site records of its links, in `events.csv`."""

from typing import NamedTuple

FINISHED = "it has finished"
"""Part of the cause, if a link closed as it should."""


class LinkEvent(NamedTuple):
    time: str
    step: int
    neighbour: str
    event: str
    """A neighbour has connected, a link has opened or closed, or an attempt at one has failed.

    Or the site in `neighbour` broke or stopped, or the sites file has changed what it says of that site.
    """
    cause: str
    fingerprint: str = ""
    """The SHA-256 of that site's certificate."""
    address: str = ""
    """The one that we dialled, or the one from which it called."""
    method: str = ""
    """The label of the run, which is empty before the first."""
    seed: str = ""
