"""Sends the frames of all of a site's ranks through its head, for a site in a cluster."""

from collections.abc import Mapping
from functools import partial

from thinwire.transport.base import Arrival, Label, Transport


class FrameMailbox:
    """Offers the head's transport in a form that `HeadCalls` can reach: by labels, and not by functions that wait."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._arrivals: dict[Label, Arrival] = {}

    def post(self, label: Label, outgoing: dict[int, bytes], expected: dict[int, int], exact: bool) -> None:
        self._arrivals[label] = self._transport.post(label, outgoing, expected, exact)

    def wait_for(self, label: Label) -> dict[int, bytes]:
        return self._arrivals.pop(label)()


class MailboxTransport(Transport):
    """The transport of any rank of the site with this number, among so many sites."""

    def __init__(self, mailbox: FrameMailbox, site: int, sites: int) -> None:
        self.rank = site
        self.size = sites
        self._mailbox = mailbox

    def post(
        self, label: Label, outgoing: Mapping[int, bytes], expected: Mapping[int, int], exact: bool = True
    ) -> Arrival:
        self._mailbox.post(label, dict(outgoing), dict(expected), exact)
        return partial(self._mailbox.wait_for, label)
