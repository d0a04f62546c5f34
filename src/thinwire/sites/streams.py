"""Schedules rounds on a site's real links, by when the neighbours' messages arrive.

A link sends a round whenever it has none under way. The site trains on for up to its lag, and then waits for the
neighbour's. A round is checked before it is applied. `exchange/link_state.py` has what a round does.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from thinwire.compressors.packing import float_piece, unpack_floats
from thinwire.exchange.changing import BY_AGENT, ChangingLinks, LinkStream
from thinwire.exchange.channel import Channel
from thinwire.exchange.ends import LinkEnds
from thinwire.exchange.link_state import Debt, LinkState
from thinwire.exchange.network import Network, NetworkPlan
from thinwire.exchange.soundness import RUNAWAY_VALUES, is_bounded
from thinwire.exchange.streams import NeedsFixedLinksError, StreamSpec
from thinwire.exchange.traffic import Exchange, Traffic
from thinwire.kernels.rows import Entries
from thinwire.sites.decoding import DAMAGED_ROUND, decode_round
from thinwire.sites.frames import BadFrameError
from thinwire.sites.mailbox import OpenLink, RoundMailbox
from thinwire.sites.messages import RoundHeader
from thinwire.sites.model import wire_name
from thinwire.sites.relay.carrier import CarriedStream, Carrier
from thinwire.sites.relay.mailbox import RelayMailbox
from thinwire.sites.relay.stream import SiteRelay
from thinwire.transport import spool
from thinwire.transport.collectives import OneAgent
from thinwire.transport.placement import Placement
from thinwire.transport.tensors import Tensors, checksum, raw_bytes

# Links come and go, so each has a `LinkState` of its own, with these two ends.
ONE_LINK = LinkEnds(np.array([[0, 1]]), Placement(agents=2, rank=0, processes=2))
OURS = np.array([0])
THEIRS = np.array([1])

KEPT_LINKS = BY_AGENT + "links"
"""In a saved state, the neighbours whose links it holds."""
COPIES = ("copy", "far copy")


class SiteAccess(NamedTuple):
    """How streams reach their site. At a site of several ranks, the mailboxes are stand-ins for the head's."""

    rounds: RoundMailbox
    relayed: RelayMailbox
    carrier: Carrier | None
    """Only the head has it."""
    agent: int
    lag: int


def site_network(plan: NetworkPlan, site: SiteAccess, part: int) -> Network:
    """Return a new network on a site's real links, for the part of its model with that number."""
    return Network(plan, OneAgent(site.agent), partial(SiteLinks, site=site, forget=plan.forget, part=part))


class SiteLinks(ChangingLinks["SiteStream"]):
    """The links of one site, for one part of its model.

    A saved state has each stream's debt, and our end of each link that has no round under way. If the neighbour has
    saved the other end at the same step, the link goes on as if nothing had happened. Else it counts as closed.

    Args:
        forget: a tracker pays back `1 / forget` of its debt at each `pull`.
        part: the number of the part.
    """

    def __init__(self, traffic: Traffic, site: SiteAccess, forget: float, part: int) -> None:
        super().__init__(traffic, can_close=True)
        self._site = site
        self._forget = forget
        self._part = part
        self._loaded_links: list[str] = []
        self._relays: dict[str, SiteRelay] = {}

    def relay(self, channel: Channel, start: Tensor, hops: int) -> SiteRelay:
        self.add_relay_channel(channel)
        relay = SiteRelay(self._traffic, channel, start, hops, self._site.relayed, self._number_of(channel.name))
        self._relays[channel.name] = relay
        return relay

    def add_relay_channel(self, channel: Channel) -> None:
        if self._site.carrier:
            self._site.carrier.add_stream(self._number_of(channel.name), CarriedStream(channel, self._traffic))

    def begin(self, step: int) -> None:
        """Do nothing: a stream finds out which links are open when it sends."""

    def refuse_method(self, reason: str) -> NoReturn:
        raise NeedsFixedLinksError(reason)

    def extra_rows(self, is_sparse: bool) -> int:
        """Allow, on each link, for two streams' pairs of copies and a ledger, and for dense messages both ways."""
        return (5 if is_sparse else 9) * self._site.rounds.degree()

    def state_dict(self) -> dict[str, Any]:
        at_rest = [stream.links_at_rest() for stream in self._streams.values()]
        kept = set.intersection(*at_rest) if at_rest else set()
        names = {link.name for link in kept}
        if not any(stream.has_sent for stream in self._streams.values()):
            names.update(self._loaded_links)
        saved: dict[str, Any] = {KEPT_LINKS: sorted(names), **self._saved}
        for name, stream in self._streams.items():
            ends, debt = stream.save(kept)
            if debt is not None:
                saved[f"{BY_AGENT}{name}.debt"] = debt
            for neighbour, tensors in ends.items():
                saved |= {f"{BY_AGENT}{name}.link.{neighbour}.{key}": tensor for key, tensor in tensors.items()}
        for name, relay in self._relays.items():
            for number, message in enumerate(relay.messages_under_way()):
                saved[f"{BY_AGENT}{name}.sent.{number}"] = torch.frombuffer(bytearray(message), dtype=torch.uint8)[None]
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loaded_links = list(saved.get(KEPT_LINKS, ()))
        self._saved = {
            key: spool.copy_of(value).to(self._traffic.device)
            for key, value in saved.items()
            if key.startswith(BY_AGENT) and isinstance(value, Tensor)
        }
        for name in self._streams:
            self._load(name)
        for name, relay in self._relays.items():
            for message in self._take_saved(f"{BY_AGENT}{name}.sent.").values():
                relay.hold_again(bytes(raw_bytes(message)))

    def _make(self, spec: StreamSpec, start: Tensor | None) -> "SiteStream":
        return SiteStream(self._traffic, self._site, spec, self._number_of(spec.name), start, self._forget)

    def _number_of(self, stream: str) -> int:
        """Return what frames call a stream."""
        return zlib.crc32(wire_name(self._part, stream).encode())

    def _load(self, name: str) -> None:
        ends: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in self._take_saved(f"{BY_AGENT}{name}.link.").items():
            neighbour, _, role = key.partition(".")
            ends[neighbour][role] = tensor
        debt = self._saved.pop(f"{BY_AGENT}{name}.debt", None)
        self._streams[name].load(dict(ends), debt)


def link_checksums(saved: dict[str, Any], site: str) -> dict[str, str]:
    """For each link in a site's saved state, return a checksum that the other end has too if the two belong together.

    Both ends take the view of the site whose name comes first.
    """
    checksums = {}
    for neighbour in saved[KEPT_LINKS]:
        is_first = site < neighbour
        found = []
        for key, tensor in saved.items():
            stream, _, role = key.partition(f".link.{neighbour}.")
            # Adding 0.0 turns -0.0 into 0.0.
            if role in COPIES:
                is_firsts_copy = (role == "copy") == is_first
                found.append((stream, f"copy {is_firsts_copy}", checksum(tensor + 0.0)))
            elif role == "ledger":
                firsts_ledger = tensor if is_first else -tensor
                found.append((stream, role, checksum(firsts_ledger + 0.0)))
        checksums[neighbour] = str(sorted(found))
    return checksums


@dataclass
class End:
    """Our end of one link: its state, and where its round stands."""

    state: LinkState
    lineage: object = field(default_factory=object)
    """The same object at ends whose own copies are equal, so that one message serves them all."""
    rounds: int = 0
    """How many it has applied."""
    sent: RoundHeader | None = None
    """Set while a round is under way."""
    wait_from: int = 0
    """The step from which we wait for that round."""
    first_step_size: float | None = None
    """The γ of the first `pull` after that round was sent."""
    lead: int = 0
    """By how many steps the neighbour was ahead in the last round."""

    @property
    def needs_opening(self) -> bool:
        return bool(self.state.needs_opening[0])

    @property
    def is_at_rest(self) -> bool:
        return not (self.sent or self.needs_opening)


class Outgoing(NamedTuple):
    """A round's message, ready for every end of one lineage."""

    change: Entries
    body: Callable[[], bytes]
    next_lineage: object


class SiteStream(LinkStream):
    """One stream on a site's links.

    Args:
        number: what frames call this stream.
        start: the first public copy, on the links whose ends both begin from it.
    """

    def __init__(
        self,
        traffic: Traffic,
        site: SiteAccess,
        spec: StreamSpec,
        number: int,
        start: Tensor | None,
        forget: float,
    ) -> None:
        self._traffic = traffic
        self._site = site
        self._mailbox = site.rounds
        self._spec = spec
        self._number = number
        self._forget = forget
        self.has_sent = False
        self._last_step_size = -1.0
        """The γ of the last `pull`. It is negative before the first."""
        self._count_round: Callable[[], None] = lambda: None
        self._debt = Debt(traffic, spec.context)
        self._saved: dict[str, Tensors] = {}
        """By neighbour, the ends in a loaded state. The first `send` takes them up, or counts their links as closed."""
        self._ends: dict[OpenLink, End] = {}
        if start is not None:
            continued = [link for link in self._mailbox.open_links(number) if link.is_continued]
            self._ends = {link: End(self._new_state(start), lineage=self) for link in continued}

    @property
    def is_due(self) -> bool:
        """Whether `pull` may have anything to add: a debt, or a round that may arrive at any step."""
        return self._debt.rows is not None or not all(end.is_at_rest for end in self._ends.values())

    def send(self, x: Tensor, rate: float) -> None:
        traffic = self._traffic
        purpose = traffic.take_purpose()
        standing = self._mailbox.come_to_send(self._number, traffic.step)
        self._follow_links(standing.links)
        self.has_sent = True
        self._count_round = Exchange(traffic, lambda: None)
        header = RoundHeader(
            stream=self._number,
            number=0,
            position=standing.position,
            step=traffic.step,
            purpose=purpose,
            degree=standing.degree,
            rate=rate,
            last_factor=self._last_step_size,
            reading=standing.reading,
        )
        made: dict[object, Outgoing] = {}
        for link, end in self._ends.items():
            if end.needs_opening:
                self._open(link, end, x, header)
            if end.is_at_rest:
                self._send_round(link, end, x, header, made)
        traffic.outbox.then(self._mailbox.flush)

    def pull(self, x: Tensor, step: float) -> None:
        self._count_round()
        self._mailbox.listen()
        for link, end in self._ends.items():
            if end.is_at_rest:
                continue
            if end.first_step_size is None:
                end.first_step_size = step
            if self._traffic.step >= end.wait_from:
                self._mailbox.wait_for_round(self._number, link.serial)
            if end.sent:
                self._apply(link, end, end.sent, x, step)
        self._mailbox.flush()
        self._last_step_size = step
        self._debt.repay(x, 1 / self._forget)

    # Saving

    def links_at_rest(self) -> set[OpenLink]:
        """Return the links that a saved state could take up again."""
        return {link for link, end in self._ends.items() if end.is_at_rest}

    def save(self, kept: Collection[OpenLink]) -> tuple[dict[str, Tensors], Tensor | None]:
        """Return the ends of the `kept` links by neighbour, and the debt that there would be if all others closed."""
        ends = dict(self._saved)
        debt = self._debt.rows
        for link, end in self._ends.items():
            ledger = end.state.ledgers
            if link in kept:
                ends[link.name] = self._worth_saving(end.state.state_dict())
            elif ledger is not None:
                debt = ledger if debt is None else debt + ledger
        return ends, debt

    def load(self, ends: dict[str, Tensors], debt: Tensor | None) -> None:
        self.has_sent = False
        self._ends = {}
        self._saved = ends
        self._debt.rows = debt

    def _worth_saving(self, tensors: Tensors) -> Tensors:
        """Leave out the copies of whole rows, which the next round replaces."""
        return {name: tensor for name, tensor in tensors.items() if not (self._spec.is_whole and name in COPIES)}

    # Links that open and close

    def _follow_links(self, links: list[OpenLink]) -> None:
        """Make an end for each new link. What has flowed over one that has closed becomes a debt."""
        ends = {link: self._ends.get(link) or self._end_for(link) for link in links}
        for link, end in self._ends.items():
            if link not in ends:
                end.state.close(OURS, self._debt)
        for saved in self._saved.values():
            if "ledger" in saved:
                self._debt.add(OURS, saved["ledger"])
        self._ends = ends
        self._saved = {}

    def _end_for(self, link: OpenLink) -> End:
        state = self._new_state(None)
        if not link.is_continued:
            self._mailbox.note_untried(self._number, link.serial)
        elif link.name in self._saved:
            state.load_state_dict(state.state_dict() | self._saved.pop(link.name))
            state.needs_opening[:] = False
        return End(state)

    def _new_state(self, start: Tensor | None) -> LinkState:
        return LinkState(self._traffic, self._spec, ONE_LINK, start, can_close=True)

    def _open(self, link: OpenLink, end: End, x: Tensor, header: RoundHeader) -> None:
        """Start both copies at the lower-numbered site's row, if we have that by now."""
        if link.is_low:
            self._post(link, header, self._traffic.outbox.stage([float_piece(x[0])]))
            end.state.open(OURS, x)
            return
        arrived = self._mailbox.take(self._number, link.serial)
        if arrived is None:
            return
        theirs, body = arrived
        if theirs.number or len(body) != x.nbytes:
            self._mailbox.reject(self._number, link.serial, "it sent a damaged first row")
            return
        row = unpack_floats(body, x.dtype, x.shape[1]).to(x.device)
        if is_bounded([row]):
            end.state.open(OURS, row)
        else:
            self._mailbox.reject(self._number, link.serial, RUNAWAY_VALUES)

    # One round on one link

    def _send_round(
        self, link: OpenLink, end: End, x: Tensor, header: RoundHeader, made: dict[object, Outgoing]
    ) -> None:
        """Send a round. `made` has, by lineage, the messages that this step has compressed for other links."""
        state = end.state
        state.begin_round(OURS)
        lineage = None if self._spec.is_whole else end.lineage  # copies that were just cleared are all equal
        if lineage not in made or state.channel.state:  # a compressor with a state has its own on each link
            message = state.compress(x, OURS, header.purpose)
            made[lineage] = Outgoing(message.rows.scaled(header.rate), state.channel.pack(message, 0), object())
        outgoing = made[lineage]
        state.add_to_copies(OURS, outgoing.change)
        end.lineage = outgoing.next_lineage
        end.sent = header._replace(number=end.rounds + 1)
        end.first_step_size = None
        # A site that is ahead gets less lag, or a quick one would leave a slow one ever further behind.
        end.wait_from = header.step + max(0, self._site.lag + min(0, end.lead))
        self._post(link, end.sent, outgoing.body)

    def _apply(self, link: OpenLink, end: End, ours: RoundHeader, x: Tensor, step: float) -> None:
        """Check the neighbour's round if it has come, and apply it. A bad one closes the link instead."""
        arrived = self._mailbox.take(self._number, link.serial)
        if arrived is None:
            return
        theirs, body = arrived
        try:
            if theirs.number != end.rounds + 1 or not math.isfinite(theirs.last_factor):
                raise BadFrameError(DAMAGED_ROUND)
            change = decode_round(end.state.channel, body, link.agent, theirs.step, theirs.purpose, theirs.rate)
        except BadFrameError as error:
            self._mailbox.reject(self._number, link.serial, str(error))
            return
        # Flows must cancel, so both ends need one γ, though they may be at different steps of a schedule. Each header
        # has the γ that its sender used last, or a negative one if there was none. Ends that are at one step, with no
        # lag, know that they agree, and take the method's present γ.
        step_size = min(ours.last_factor, theirs.last_factor)
        if step_size < 0 or (ours.step == theirs.step and not self._site.lag):
            step_size = step if end.first_step_size is None else end.first_step_size
        # Real links always have Metropolis weights, as both ends can work them out from their degrees alone.
        weight = 1 / (1 + max(ours.degree, theirs.degree, 1))
        end.state.add_to_copies(THEIRS, change)
        end.state.apply(x, OURS, np.array([step_size * weight]))
        end.rounds += 1
        end.sent = None
        end.lead = theirs.step - ours.step
        self._mailbox.note_applied(self._number, link.serial, theirs.step)

    def _post(self, link: OpenLink, header: RoundHeader, body: Callable[[], bytes]) -> None:
        def post() -> None:
            data = body()
            self._mailbox.post(link.serial, header, data)
            self._traffic.bytes_sent += len(data)

        self._traffic.outbox.then(post)
