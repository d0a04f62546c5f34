"""All that a gossip stream needs of a site's links: which are open, and the rounds that go out and come in.

It touches no tensor, and takes and returns only plain values. So a stream may live at another of the site's ranks, and
call it through `HeadCalls`. There, a call that returns nothing is carried out only at the ranks' next meeting.
"""

from typing import NamedTuple

from thinwire.exchange.soundness import Reading
from thinwire.sites.messages import Position, RoundHeader
from thinwire.sites.neighbour import Link
from thinwire.sites.runner import MembershipRunner


class OpenLink(NamedTuple):
    """Describes a `Link` to a stream. One that closes and opens again has another serial number."""

    serial: int
    name: str
    agent: int
    is_low: bool
    is_continued: bool


class Standing(NamedTuple):
    """Where the site stands as it comes to a `send`."""

    position: Position
    reading: Reading
    degree: int
    links: list[OpenLink]


class RoundMailbox:
    """Serves all of a site's gossip streams. Each names itself by what frames call it, and a link by its serial."""

    def __init__(self, runner: MembershipRunner) -> None:
        self._runner = runner
        self._membership = runner.membership
        self._links: dict[int, dict[int, Link]] = {}
        """By stream, the links that it was last told of. One that has closed since may still hold a round for it."""

    def degree(self) -> int:
        """Return how many neighbours the sites file gives us now. It may be edited during a run."""
        return self._runner.degree

    def open_links(self, stream: int) -> list[OpenLink]:
        """Return the links that are open now. From here on the stream may name only these."""
        links = self._membership.links
        self._links[stream] = {link.serial: link for link in links}
        return [OpenLink(link.serial, link.name, link.agent, link.is_low, link.is_continued) for link in links]

    def come_to_send(self, stream: int, step: int) -> Standing:
        self._membership.come_to_send(step)
        return Standing(self._membership.position, self._runner.gauge.reading, self.degree(), self.open_links(stream))

    def post(self, serial: int, header: RoundHeader, body: bytes) -> None:
        link = self._links[header.stream][serial]
        if not link.is_closed:
            self._membership.post(link, header, body)

    def wait_for_round(self, stream: int, serial: int) -> None:
        """Wait until the neighbour's round has come, or there is no reason to wait for it."""
        self._runner.wait_for_round(self._links[stream][serial], stream)

    def take(self, stream: int, serial: int) -> tuple[RoundHeader, bytes] | None:
        """Return the neighbour's next round, if it has come and its sender is sound."""
        link = self._links[stream][serial]
        if not link.inbox[stream]:
            return None
        header, body = link.inbox[stream].popleft()
        return None if self._membership.accuse_if_unsound(link, header.reading) else (header, body)

    def reject(self, stream: int, serial: int, cause: str) -> None:
        self._membership.reject(self._links[stream][serial], cause)

    def note_untried(self, stream: int, serial: int) -> None:
        self._links[stream][serial].untried.add(stream)

    def note_applied(self, stream: int, serial: int, their_step: int) -> None:
        link = self._links[stream][serial]
        link.step = their_step
        link.untried.discard(stream)

    def listen(self) -> None:
        """Take in what has come, without waiting."""
        self._runner.listen()

    def flush(self) -> None:
        """Send all that was posted, and hang up where a round was rejected."""
        self._runner.act()
