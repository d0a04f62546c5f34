"""Sends and applies one relayed stream's messages at a site."""

import torch
from torch import Tensor

from thinwire.exchange.channel import Channel
from thinwire.exchange.relay_stream import RelayStream
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.kernels.rows import Entries
from thinwire.sites.decoding import decode_round
from thinwire.sites.messages import MessageName, RelayHeader
from thinwire.sites.relay.carrier import Carrier
from thinwire.sites.relay.log import Relayed
from thinwire.sites.runner import MembershipRunner


class SiteRelay(RelayStream):
    """Applies a message `lag` steps after it was sent, or whenever it comes after that.

    Args:
        number: what frames call this stream.
    """

    def __init__(
        self,
        traffic: Traffic,
        channel: Channel,
        start: Tensor,
        hops: int,
        runner: MembershipRunner,
        carrier: Carrier,
        number: int,
    ) -> None:
        super().__init__(traffic, channel, start, hops)
        self._runner = runner
        self._membership = runner.membership
        self._log = runner.membership.relayed
        self._carrier = carrier
        self._number = number
        self._under_way: list[tuple[MessageName, Exchange[None]]] = []
        """Our messages whose rounds are not yet due."""
        self._due_at_once: list[Relayed] = []
        carrier.add_stream(number, self)

    def send(self, change: Tensor, rate: float) -> Entries:
        traffic = self._traffic
        purpose = traffic.take_purpose()
        self._membership.come_to_send(traffic.step)
        if not self._runner.gauge.reading.is_bounded:  # we have broken, and will take a neighbour's point
            return Entries(torch.zeros_like(change))
        compressed = self.channel.compress(change, purpose=purpose)
        header = RelayHeader(
            name=MessageName(self._log.sender, *self._membership.position),
            stream=self._number,
            agent=traffic.placement.local.start,
            method_step=traffic.step,
            purpose=purpose,
            rate=rate,
            reading=self._runner.gauge.reading,
        )
        message = Relayed(header, self.channel.pack(compressed, 0))
        self._carrier.send(message)
        count_round = Exchange(traffic, lambda: None, self._hops)  # the carrier does the waiting
        self._under_way.append((header.name, count_round))
        # With no lag our message takes its turn among the others', in `unapplied`. But that skips sealed steps, and a
        # mean may have sealed steps ahead of ours. The message is then applied directly.
        if self._runner.lag or header.name.step <= self._log.seal.step:
            self._due_at_once.append(message)
        return compressed.rows

    def pull(self, x: Tensor) -> None:
        while self._due_at_once:
            self._apply(self._due_at_once.pop(0), x)
        last_due = max(self._traffic.step, self._membership.step) - self._runner.lag
        while self._under_way and self._under_way[0][0].step <= last_due:
            ours, count_round = self._under_way.pop(0)
            self._carrier.wait_for_round(ours)
            count_round()
        for message in self._log.unapplied(self._number, last_due):
            self._apply(message, x)

    def _apply(self, message: Relayed, x: Tensor) -> None:
        change = self.decode(message)
        change.add_to(self.point)
        change.add_to(x)
        self._log.note_applied(message.header.name)

    # Saving

    def messages_under_way(self) -> list[bytes]:
        """Return our messages that the others may not have applied yet. If all sites stop, only we can give them."""
        held = [self._log.messages.get(name) for name, _ in self._under_way]
        return [message.header.encode() + message.body for message in held if message]

    def hold_again(self, saved: bytes) -> None:
        """Take one of those back, so that it is offered to the neighbours."""
        self._log.add(Relayed(*RelayHeader.decode(saved)))

    # What the carrier calls

    def decode(self, message: Relayed) -> Entries:
        """Return what a message adds to the point, or raise a `BadFrameError`.

        A message is decoded twice, to check it and to apply it, because it takes far less memory while it is packed.
        """
        header = message.header
        return decode_round(self.channel, message.body, header.agent, header.method_step, header.purpose, header.rate)

    def count_sent(self, message: Relayed) -> None:
        self._traffic.bytes_sent += len(message.body)
