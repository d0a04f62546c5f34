"""One stream on a site's links. The rule is that of `exchange.rounds`, but a round is due when it arrives."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Compressor, Context
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.errors import RunError
from thinwire.exchange.changing import PerLink
from thinwire.exchange.channel import Channel
from thinwire.exchange.rounds import repay
from thinwire.exchange.wire import RUNAWAY, Exchange, Wire
from thinwire.kernels.links import add_flows
from thinwire.kernels.rows import Entries
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.member import Link, Member
from thinwire.sites.messages import ROUND, RoundHeader

FIRST, SECOND, BOTH = np.array([0]), np.array([1]), slice(None)


@dataclass
class End:
    """This site's end of a link."""

    channel: Channel
    copies: Tensor
    """Our own, then the neighbour's."""
    ledger: Tensor | None
    needs_opening: bool
    made_at: float
    history: object
    """The same object at ends whose own copies are equal, so that one message serves them all."""
    rounds: int = 0
    sent: RoundHeader | None = None
    """Set while a round is under way."""
    sent_at: float = 0.0
    due: int = 0
    """The step from which we wait for it."""
    lead: int = 0
    factor: float | None = None
    """The γ of the first `pull` after it was sent."""


class SiteRounds(PerLink):
    """With no `start`, rows travel whole and replace the copies."""

    def __init__(
        self,
        member: Member,
        wire: Wire,
        name: str,
        compressor: Compressor,
        context: Context,
        start: Tensor | None,
        *,
        tracker: bool,
        lag: int,
        forget: float,
    ) -> None:
        self._member, self._wire, self._name, self._compressor, self._context = member, wire, name, compressor, context
        self._is_whole, self._is_tracker, self._lag, self._forget = start is None, tracker, lag, forget
        self._stream, self._last_factor = zlib.crc32(name.encode()), -1.0
        self._count_round: Callable[[], None] = lambda: None
        self.debt: Tensor | None = None
        self._ends = {link: self._make_end(link, start) for link in member.links.values() if link.is_founding}

    @property
    def is_due(self) -> bool:
        return self.debt is not None or any(end.sent or end.needs_opening for end in self._ends.values())

    def send(self, x: Tensor, rate: float) -> None:
        member, wire = self._member, self._wire
        purpose = wire.take_purpose()
        member.position = max(member.position, (wire.step, purpose))
        member.has_missed_round |= not member.links
        self._close_ends()
        self._ends = {link: self._ends.get(link) or self._make_end(link, None) for link in member.links.values()}
        self._count_round = Exchange(wire, lambda: None)
        made: dict[object, tuple[Entries, bytes, object]] = {}
        for link, end in self._ends.items():
            if end.sent:
                continue
            degree = len(member.peers.lines.neighbours)
            header = RoundHeader(self._stream, end.rounds + 1, wire.step, purpose, degree, rate, self._last_factor)
            if end.needs_opening and not self._open(link, end, x, header):
                continue
            if self._is_whole:
                end.copies.zero_()
                end.history = None
            if end.history not in made or end.channel.state:
                message = end.channel.compress(x, end.copies[:1], purpose=purpose)
                made[end.history] = message.rows.scaled(rate), end.channel.pack(message, 0), object()
            change, body, end.history = made[end.history]
            self._post(link, header, body)
            change.add_to(end.copies[:1])
            end.sent, end.sent_at, end.factor = header, member.peers.now(), None
            # A site that is ahead gets less lag, or a quick one would leave a slow one ever further behind.
            end.due = wire.step + max(0, self._lag + min(0, end.lead))

    def pull(self, x: Tensor, step: float) -> None:
        member = self._member
        self._count_round()
        member.peers.listen(0)
        for link, end in self._ends.items():
            if not (end.sent or end.needs_opening):
                continue
            inbox, since = link.inbox[self._stream], end.sent_at or end.made_at
            end.factor = step if end.factor is None else end.factor
            while not inbox and not member.is_paused(link):
                member.drop_if_late(link.peer, since, "its round")
                if self._wire.step < end.due or not member.may_wait_for(link):
                    break
                member.wait()
            if inbox and end.sent:
                self._apply(link, end, end.sent, x, step)
        self._last_factor = step
        self._close_ends()
        if self.debt is not None:
            repay(x, self.debt, 1 / self._forget)

    def owed(self) -> Tensor | None:
        """The debt, were all links to close now."""
        parts = [part for part in (self.debt, *(end.ledger for end in self._ends.values())) if part is not None]
        return sum(parts[1:], parts[0].clone()) if parts else None

    def _make_end(self, link: Link, start: Tensor | None) -> End:
        copies = torch.zeros(2, self._context.size, dtype=self._context.dtype, device=self._wire.device)
        if start is not None:
            copies += start
        if not link.is_founding:
            link.untried.add(self._stream)
        ledger = torch.zeros_like(copies[:1]) if self._is_tracker else None
        needs_opening = start is None and not (self._is_tracker or self._is_whole)
        channel = Channel(self._wire, self._name, self._compressor, self._context)
        history = object() if start is None else self
        return End(channel, copies, ledger, needs_opening, self._member.peers.now(), history)

    def _open(self, link: Link, end: End, x: Tensor, header: RoundHeader) -> bool:
        """Both copies start at the lower-numbered end's row. Returns whether we have that."""
        inbox = link.inbox[self._stream]
        if link.is_low:
            self._post(link, header._replace(number=0), pack_floats(x[0]))
            end.copies[BOTH] = x
        elif inbox:
            theirs, body = inbox.popleft()
            try:
                if theirs.number or len(body) != x.nbytes:
                    raise BadFrameError("it sent a damaged first row")
                end.copies[BOTH] = _sane(Entries(unpack_floats(body, x.dtype, x.shape[1]))).values
            except BadFrameError as error:
                self._drop(link, error)
                return False
        else:
            return False
        end.needs_opening = False
        return True

    def _apply(self, link: Link, end: End, ours: RoundHeader, x: Tensor, step: float) -> None:
        theirs, body = link.inbox[self._stream].popleft()
        try:
            row = self._decode(link, end, theirs, body)
        except BadFrameError as error:
            return self._drop(link, error)
        row.add_to(end.copies[1:])
        # Flows must cancel, though the ends may be at different steps of a schedule.
        factor = min(ours.last_factor, theirs.last_factor)
        if factor < 0 or (ours.step == theirs.step and not self._lag):
            factor = step if end.factor is None else end.factor
        weight = 1 / (1 + max(ours.degree, theirs.degree, 1))
        add_flows(x, end.ledger, end.copies, FIRST, FIRST, SECOND, np.array([factor * weight]))
        end.rounds, end.sent = end.rounds + 1, None
        end.lead = link.lead = theirs.step - ours.step
        link.untried.discard(self._stream)

    def _decode(self, link: Link, end: End, header: RoundHeader, body: bytes) -> Entries:
        is_sound = math.isfinite(header.rate) and math.isfinite(header.last_factor)
        if header.number != end.rounds + 1 or not is_sound or not end.channel.fits(body):
            raise BadFrameError("it sent a damaged round, or one of the wrong length")
        try:
            (row,) = end.channel.unpack(body, [link.theirs.agent], header.step, header.purpose)
        except RunError as error:
            raise BadFrameError(f"it sent a damaged round: {error.__cause__}") from None
        return _sane(row.scaled(header.rate))

    def _post(self, link: Link, header: RoundHeader, body: bytes) -> None:
        self._member.peers.send(link.peer, Kind.ROUND, ROUND.pack(*header) + body)
        link.told = max(link.told, (header.step, header.purpose))
        self._wire.bytes_sent += len(body)

    def _drop(self, link: Link, error: BadFrameError) -> None:
        link.inbox.clear()
        self._member.peers.drop(link.peer, str(error))

    def _close_ends(self) -> None:
        for link in [link for link in self._ends if link.peer.cause]:
            if (ledger := self._ends.pop(link).ledger) is not None:
                self.debt = ledger if self.debt is None else self.debt.add_(ledger)


def _sane(row: Entries) -> Entries:
    if not float(row.values.abs().max()) < RUNAWAY:
        raise BadFrameError("it sent values that are not finite, or so large that it has diverged")
    return row
