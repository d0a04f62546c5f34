"""One stream on a site's links. The rule is that of `exchange.rounds`, but a round is due when it arrives."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors import Context
from thinwire.compressors.packing import pack_floats, unpack_floats
from thinwire.errors import RunError
from thinwire.exchange.changing import PerLink
from thinwire.exchange.channel import Channel
from thinwire.exchange.rounds import repay
from thinwire.exchange.soundness import NOT_FINITE, WILD, is_bounded
from thinwire.exchange.wire import Exchange, Wire
from thinwire.kernels.links import add_flows
from thinwire.kernels.rows import Entries
from thinwire.sites.frames import BadFrameError
from thinwire.sites.member import Member
from thinwire.sites.messages import RoundHeader
from thinwire.sites.neighbour import Link
from thinwire.transport.tensors import Tensors

FIRST = np.array([0])
SECOND = np.array([1])


@dataclass(frozen=True)
class Stream:
    """What a stream is, on all of its links."""

    number: int
    context: Context
    make_channel: Callable[[], Channel]
    is_tracker: bool
    is_whole: bool
    """Whether rows travel whole, and replace the copies."""


@dataclass
class End:
    """This site's end of a link."""

    channel: Channel
    copies: Tensor
    """Our own, then the neighbour's."""
    ledger: Tensor | None
    needs_opening: bool
    history: object
    """The same object at ends whose own copies are equal, so that one message serves them all."""
    rounds: int = 0
    sent: RoundHeader | None = None
    """Set while a round is under way."""
    due: int = 0
    """The step from which we wait for it."""
    lead: int = 0
    """By how many steps the neighbour was ahead in the last round."""
    factor: float | None = None
    """The γ of the first `pull` after it was sent."""

    @property
    def is_at_rest(self) -> bool:
        return not (self.sent or self.needs_opening)


class SiteRounds(PerLink):
    """`start` is the first public copy, on the links whose ends both begin from it."""

    def __init__(self, member: Member, wire: Wire, stream: Stream, start: Tensor | None, forget: float) -> None:
        self._member = member
        self._membership = member.membership
        self._wire = wire
        self._stream = stream
        self._forget = forget
        self.has_sent = False
        self._last_factor = -1.0
        self._count_round: Callable[[], None] = lambda: None
        self._debt: Tensor | None = None
        self._saved: dict[str, Tensors] = {}
        """By neighbour, the ends in a loaded state. The first `send` takes them up, or counts their links as closed."""
        self._ends: dict[Link, End] = {}
        if start is not None:
            self._ends = {link: self._starting_end(start) for link in self._membership.links if link.is_continued}

    @property
    def is_due(self) -> bool:
        return self._debt is not None or not all(end.is_at_rest for end in self._ends.values())

    def send(self, x: Tensor, rate: float) -> None:
        wire, membership = self._wire, self._membership
        purpose = wire.take_purpose()
        membership.come_to_send(wire.step)
        self._follow_links()
        self.has_sent = True
        self._count_round = Exchange(wire, lambda: None)
        header = RoundHeader(
            stream=self._stream.number,
            number=0,
            position=membership.position,
            step=wire.step,
            purpose=purpose,
            degree=self._member.degree,
            rate=rate,
            last_factor=self._last_factor,
            reading=self._member.gauge.reading,
        )
        made: dict[object, tuple[Entries, bytes, object]] = {}
        for link, end in self._ends.items():
            if end.needs_opening:
                self._open(link, end, x, header)
            if not end.is_at_rest:
                continue
            if self._stream.is_whole:
                end.copies.zero_()
                end.history = None
            if end.history not in made or end.channel.state:
                message = end.channel.compress(x, end.copies[:1], purpose=purpose)
                made[end.history] = message.rows.scaled(rate), end.channel.pack(message, 0), object()
            change, body, end.history = made[end.history]
            change.add_to(end.copies[:1])
            end.sent = header._replace(number=end.rounds + 1)
            end.factor = None
            # A site that is ahead gets less lag, or a quick one would leave a slow one ever further behind.
            end.due = wire.step + max(0, self._member.lag + min(0, end.lead))
            self._post(link, end.sent, body)
        self._member.act()

    def pull(self, x: Tensor, step: float) -> None:
        self._count_round()
        self._member.listen()
        for link, end in self._ends.items():
            if end.is_at_rest:
                continue
            if end.factor is None:
                end.factor = step
            if self._wire.step >= end.due:
                self._member.wait_for_round(link, self._stream.number)
            if end.sent and link.inbox[self._stream.number]:
                self._apply(link, end, end.sent, x, step)
        self._member.act()
        self._last_factor = step
        if self._debt is not None:
            repay(x, self._debt, 1 / self._forget)

    def links_at_rest(self) -> set[Link]:
        """The links that a saved state could take up again."""
        return {link for link, end in self._ends.items() if end.is_at_rest}

    def save(self, kept: Collection[Link]) -> tuple[dict[str, Tensors], Tensor | None]:
        """By neighbour the ends of the `kept` links, and the debt that there would be if all others closed now."""
        ends = dict(self._saved)
        debt = self._debt
        for link, end in self._ends.items():
            if link in kept:
                ends[link.name] = self._saved_form(end)
            elif end.ledger is not None:
                debt = end.ledger if debt is None else debt + end.ledger
        return ends, debt

    def load(self, ends: dict[str, Tensors], debt: Tensor | None) -> None:
        self.has_sent = False
        self._ends = {}
        self._saved = ends
        self._debt = debt

    def _saved_form(self, end: End) -> Tensors:
        tensors = {f"compressor.{name}": rows for name, rows in end.channel.state.items()}
        if not self._stream.is_whole:
            tensors |= {"copy": end.copies[:1], "far copy": end.copies[1:]}
        if end.ledger is not None:
            tensors["ledger"] = end.ledger
        return tensors

    def _follow_links(self) -> None:
        """Make an end for each new link. What has flowed over one that has closed becomes a debt."""
        ends = {link: self._ends.get(link) or self._end_for(link) for link in self._membership.links}
        ledgers = [end.ledger for link, end in self._ends.items() if link not in ends]
        ledgers += [saved.get("ledger") for saved in self._saved.values()]
        for ledger in ledgers:
            if ledger is not None:
                self._debt = ledger if self._debt is None else self._debt.add_(ledger)
        self._ends = ends
        self._saved = {}

    def _end_for(self, link: Link) -> End:
        end = self._empty_end()
        if not link.is_continued:
            link.untried.add(self._stream.number)
        elif link.name in self._saved:
            saved = self._saved.pop(link.name)
            for name, tensor in self._saved_form(end).items():
                tensor.copy_(saved[name])
            end.needs_opening = False
        return end

    def _starting_end(self, start: Tensor) -> End:
        end = self._empty_end()
        end.copies += start
        end.needs_opening = False
        end.history = self
        return end

    def _empty_end(self) -> End:
        stream = self._stream
        copies = torch.zeros(2, stream.context.size, dtype=stream.context.dtype, device=self._wire.device)
        ledger = torch.zeros_like(copies[:1]) if stream.is_tracker else None
        needs_opening = not (stream.is_tracker or stream.is_whole)
        return End(stream.make_channel(), copies, ledger, needs_opening, history=object())

    def _open(self, link: Link, end: End, x: Tensor, header: RoundHeader) -> None:
        """Start both copies at the lower-numbered end's row, if we have that."""
        inbox = link.inbox[self._stream.number]
        if link.is_low:
            self._post(link, header, pack_floats(x[0]))
            row = x
        elif inbox:
            theirs, body = inbox.popleft()
            if not self._accepts(link, theirs):
                return
            if theirs.number or len(body) != x.nbytes:
                return self._membership.reject(link, "it sent a damaged first row")
            row = unpack_floats(body, x.dtype, x.shape[1])
            if not is_bounded([row]):
                return self._membership.reject(link, _RUNAWAY_VALUES)
        else:
            return
        end.copies[:] = row
        end.needs_opening = False

    def _apply(self, link: Link, end: End, ours: RoundHeader, x: Tensor, step: float) -> None:
        theirs, body = link.inbox[self._stream.number].popleft()
        if not self._accepts(link, theirs):
            return
        try:
            row = self._decode(link, end, theirs, body)
        except BadFrameError as error:
            return self._membership.reject(link, str(error))
        row.add_to(end.copies[1:])
        # Flows must cancel, though the ends may be at different steps of a schedule.
        factor = min(ours.last_factor, theirs.last_factor)
        if factor < 0 or (ours.step == theirs.step and not self._member.lag):
            factor = step if end.factor is None else end.factor
        weight = 1 / (1 + max(ours.degree, theirs.degree, 1))
        add_flows(x, end.ledger, end.copies, FIRST, FIRST, SECOND, np.array([factor * weight]))
        end.rounds += 1
        end.sent = None
        end.lead = theirs.step - ours.step
        link.step = theirs.step
        link.untried.discard(self._stream.number)

    def _accepts(self, link: Link, theirs: RoundHeader) -> bool:
        """Whether the model behind this round is sound. If not, its site is accused."""
        if not theirs.reading.is_bounded:
            self._membership.accuse(link, NOT_FINITE)
        elif theirs.reading.is_wild_to(self._member.gauge.reading):
            self._membership.accuse(link, WILD)
        else:
            return True
        return False

    def _decode(self, link: Link, end: End, header: RoundHeader, body: bytes) -> Entries:
        has_finite_factors = math.isfinite(header.rate) and math.isfinite(header.last_factor)
        if header.number != end.rounds + 1 or not has_finite_factors or not end.channel.fits(body):
            raise BadFrameError("it sent a damaged round, or one of the wrong length")
        try:
            (row,) = end.channel.unpack(body, [link.agent], header.step, header.purpose)
        except RunError as error:
            raise BadFrameError(f"it sent a damaged round: {error.__cause__}") from None
        row = row.scaled(header.rate)
        if not is_bounded([row.values]):
            raise BadFrameError(_RUNAWAY_VALUES)
        return row

    def _post(self, link: Link, header: RoundHeader, body: bytes) -> None:
        self._membership.post(link, header, body)
        self._wire.bytes_sent += len(body)


_RUNAWAY_VALUES = "it sent values that are not finite, or so large that it has diverged"
