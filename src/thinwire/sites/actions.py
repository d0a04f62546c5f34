"""What a site's `Membership` can ask its `MembershipRunner` to do."""

from typing import NamedTuple

from thinwire.sites.frames import Kind


class Send(NamedTuple):
    neighbour: str
    kind: Kind
    payload: bytes


class HangUp(NamedTuple):
    neighbour: str
    cause: str


class Report(NamedTuple):
    """Something for the log and for `events.csv`."""

    site: str
    event: str
    cause: str = ""


Action = Send | HangUp | Report
