"""Makes and applies one relayed stream's messages at a site."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from thinwire.exchange.channel import Channel
from thinwire.exchange.relay_stream import RelayStream
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.kernels.rows import Entries
from thinwire.sites.decoding import decode_relayed
from thinwire.sites.messages import MessageName, RelayHeader
from thinwire.sites.relay.log import Relayed
from thinwire.sites.relay.mailbox import Envelope, RelayMailbox


class SiteRelay(RelayStream):
    """Applies a message `lag` steps after it was sent, or whenever it comes after that.

    Args:
        number: what frames call this stream.
    """

    def __init__(
        self, traffic: Traffic, channel: Channel, start: Tensor, hops: int, mailbox: RelayMailbox, number: int
    ) -> None:
        super().__init__(traffic, channel, start, hops)
        self._mailbox = mailbox
        self._number = number
        self._under_way: list[tuple[MessageName, Exchange[None]]] = []
        """Our messages whose rounds are not yet due."""
        self._due_at_once: list[Relayed] = []

    def send(self, change: Tensor, rate: float) -> Entries:
        traffic = self._traffic
        purpose = traffic.take_purpose()
        envelope = self._mailbox.come_to_send(self._number, traffic.step, purpose, rate)
        if envelope is None:
            return Entries(torch.zeros_like(change))
        compressed = self.channel.compress(change, purpose=purpose)
        traffic.outbox.then(partial(self._post, envelope, self.channel.pack(compressed, 0)))
        count_round = Exchange(traffic, lambda: None, self._hops)  # the mailbox does the waiting
        self._under_way.append((envelope.header.name, count_round))
        return compressed.rows

    def _post(self, envelope: Envelope, body: Callable[[], bytes]) -> None:
        message = Relayed(envelope.header, body())
        self._mailbox.send(message)
        if envelope.is_due_at_once:
            self._due_at_once.append(message)

    def pull(self, x: Tensor) -> None:
        while self._due_at_once:
            self._apply(self._due_at_once.pop(0), x)
        due = self._mailbox.wait_for_due(self._number, self._traffic.step, self._names_under_way())
        for _ in range(due.rounds):
            _, count_round = self._under_way.pop(0)
            count_round()
        for message in due.messages:
            self._apply(message, x)

    def _apply(self, message: Relayed, x: Tensor) -> None:
        change = decode_relayed(self.channel, message)
        change.add_to(self.point)
        change.add_to(x)
        self._mailbox.note_applied(message.header.name)

    def _names_under_way(self) -> list[MessageName]:
        return [name for name, _ in self._under_way]

    # Saving

    def messages_under_way(self) -> list[bytes]:
        """Return our messages that the others may not have applied yet. If all sites stop, only we can give them."""
        return [message.header.encode() + message.body for message in self._mailbox.held(self._names_under_way())]

    def hold_again(self, saved: bytes) -> None:
        """Take one of those back, so that it is offered to the neighbours."""
        self._mailbox.hold(Relayed(*RelayHeader.decode(saved)))
