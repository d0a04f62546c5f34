"""All that a relayed stream needs of its site. Like `RoundMailbox`, it can be called from any of the site's ranks."""

from typing import NamedTuple

from thinwire.sites.messages import MessageName, RelayHeader
from thinwire.sites.relay.carrier import Carrier
from thinwire.sites.relay.log import Relayed
from thinwire.sites.runner import MembershipRunner


class Envelope(NamedTuple):
    """What is known of one of our messages before its body is made."""

    header: RelayHeader
    is_due_at_once: bool
    """Whether we apply it directly, rather than in its turn among the others'."""


class Due(NamedTuple):
    rounds: int
    """How many of the rounds that were under way are over now."""
    messages: list[Relayed]
    """Those that our point lacks, in the order in which to apply them."""


class RelayMailbox:
    """Serves all of a site's relayed streams. Each names itself by what frames call it.

    Args:
        agent: the site's number.
    """

    def __init__(self, runner: MembershipRunner, carrier: Carrier, agent: int) -> None:
        self._runner = runner
        self._membership = runner.membership
        self._log = runner.membership.relayed
        self._carrier = carrier
        self._agent = agent

    def come_to_send(self, stream: int, step: int, purpose: int, rate: float) -> Envelope | None:
        """Name our next message. Return None if we have broken, and will take a neighbour's point instead."""
        self._membership.come_to_send(step)
        reading = self._runner.gauge.reading
        if not reading.is_bounded:
            return None
        name = MessageName(self._log.sender, *self._membership.position)
        header = RelayHeader(name, stream, self._agent, step, purpose, rate, reading)
        # With no lag our message takes its turn in `unapplied`. But that skips sealed steps, and a mean may have sealed
        # steps ahead of ours.
        return Envelope(header, is_due_at_once=self._runner.lag > 0 or name.step <= self._log.seal.step)

    def send(self, message: Relayed) -> None:
        self._carrier.send(message)

    def wait_for_due(self, stream: int, step: int, under_way: list[MessageName]) -> Due:
        """Wait for the others' messages of each round that is due. `under_way` names ours of all unfinished rounds."""
        last_due = max(step, self._membership.step) - self._runner.lag
        due = [ours for ours in under_way if ours.step <= last_due]
        for ours in due:
            self._carrier.wait_for_round(ours)
        return Due(len(due), self._log.unapplied(stream, last_due))

    def note_applied(self, name: MessageName) -> None:
        self._log.note_applied(name)

    def held(self, names: list[MessageName]) -> list[Relayed]:
        """Return those of these messages that the site still holds."""
        return [self._log.messages[name] for name in names if name in self._log.messages]

    def hold(self, message: Relayed) -> None:
        """Keep a message, so that it is offered to the neighbours."""
        self._log.add(message)
