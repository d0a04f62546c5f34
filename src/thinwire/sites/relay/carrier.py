"""Checks relayed messages, passes them on, and fills the gaps that a change of links leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from thinwire.exchange.channel import Channel
from thinwire.exchange.traffic import Traffic
from thinwire.sites.decoding import decode_relayed
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.membership import Phase
from thinwire.sites.messages import Announcement, Inventory, MessageName, RelayHeader, Seal
from thinwire.sites.neighbour import Link
from thinwire.sites.relay.log import Relayed, last_seals
from thinwire.sites.relay.routes import SiteMap
from thinwire.sites.runner import MembershipRunner

MOST_UNCHECKED = 2**16


class CarriedStream(NamedTuple):
    """What the carrier needs of the stream that a message belongs to."""

    channel: Channel
    """Decodes its messages, so that they can be checked."""
    traffic: Traffic
    """Counts their bytes."""


@dataclass
class LinkHistory:
    """What has crossed one link."""

    process: str
    told: dict[str, int] = field(default_factory=dict)
    """For each process, the version of its `Announcement` that the neighbour has."""
    seals: dict[int, Seal] = field(default_factory=dict)
    """The neighbour's last few."""
    told_seal: Seal | None = None
    unchecked: list[Relayed] = field(default_factory=list)
    """What it has sent that we cannot judge yet."""


class Carrier:
    """Carries the relayed messages of all streams, on the links that the membership keeps open."""

    def __init__(self, dispatcher: Dispatcher, runner: MembershipRunner) -> None:
        self._dispatcher = dispatcher
        self._runner = runner
        self._membership = runner.membership
        self._log = runner.membership.relayed
        self._process = runner.membership.process
        self._streams: dict[int, CarriedStream] = {}
        self._histories: dict[Link, LinkHistory] = {}
        self._announcements: dict[str, Announcement] = {}
        self._routes = SiteMap(self._process, {})
        self._asked: set[MessageName] = set()
        hearers: dict[Kind, Callable[[Link, bytes], None]] = {
            Kind.RELAYED: lambda link, data: self._hear_message(link, Relayed(*RelayHeader.decode(data))),
            Kind.ANNOUNCEMENT: lambda link, data: self._hear_announcement(link, Announcement.decode(data)),
            Kind.INVENTORY: lambda link, data: self._hear_inventory(link, Inventory.decode(data)),
            Kind.SEAL: lambda link, data: self._hear_seal(link, Seal.decode(data)),
        }
        for kind, hear in hearers.items():
            dispatcher.handlers[kind] = partial(self._hear, hear)
        dispatcher.on_tick.append(lambda waiting_since: self._tick())

    # What the links and the mailbox call

    def add_stream(self, number: int, stream: CarriedStream) -> None:
        self._log.is_used = True
        self._streams[number] = stream

    def send(self, message: Relayed) -> None:
        """Start one of our own messages on its way."""
        self._follow_membership()
        self._log.add(message)
        for link in self._histories:
            self._push(link, message)
        self._seal(message.header.name.step)

    def wait_for_round(self, ours: MessageName) -> None:
        """Wait for the message that each connected site sends where we sent this one, if it will send any."""
        self._follow_membership()
        if not self._has_round(ours):
            self._dispatcher.wait(partial(self._has_round, ours))

    def _has_round(self, ours: MessageName) -> bool:
        others = [each for each in self._routes.reached if each.process != self._process]
        return self._routes.are_settled and not any(self._is_awaited(each, ours) for each in others)

    def _is_awaited(self, site: Announcement, ours: MessageName) -> bool:
        """Whether to wait for a site's message of the round in which we sent `ours`.

        We do, unless it waits for a mean, has skipped this step, or has sent at this position or a later one. So we
        wait only for sites that are behind us, and no cycle of sites can wait on each other.
        """
        waits_for_mean = site.awaited_mean is not None and site.awaited_mean >= self._membership.means
        if waits_for_mean or site.came_to >= ours.step:
            return False
        unchecked = [message.header.name for history in self._histories.values() for message in history.unchecked]
        heard = [*self._log.newest.values(), *unchecked]
        return all(name.position < ours.position for name in heard if name.sender == site.sender)

    # Following the links

    def _tick(self) -> None:
        if self._log.is_used:
            self._follow_membership()
            for link in list(self._histories):
                self._check_messages(link)
            self._follow_membership()  # a check may have closed a link

    def _follow_membership(self) -> None:
        """Tell the others if our links or our place in the run have changed."""
        self._runner.act()
        membership = self._membership
        links = membership.links
        has_other_links = links != list(self._histories)
        if has_other_links:
            known = self._histories
            self._histories = {link: known.get(link) or self._new_history(link) for link in links}
        last = self._announcements.get(self._process)
        ours = Announcement(
            process=self._process,
            version=last.version if last else 0,
            neighbours=sorted(history.process for history in self._histories.values()),
            sender=self._log.sender,
            came_to=membership.came_to,
            awaited_mean=membership.means if membership.phase is Phase.AVERAGING else None,
        )
        if ours != last or has_other_links:  # a link that has opened anew has lost all that was under way on it
            self._announcements[self._process] = ours.model_copy(update={"version": ours.version + 1})
            self._draw_routes(must_compare=has_other_links)
        self._tell_seal()

    def _new_history(self, link: Link) -> LinkHistory:
        return LinkHistory(self._membership.neighbours[link.name].status.process)

    def _hear_announcement(self, link: Link, announcement: Announcement) -> None:
        known = self._announcements.get(announcement.process)
        if announcement.process != self._process and (not known or known.version < announcement.version):
            self._announcements[announcement.process] = announcement
            self._histories[link].told[announcement.process] = announcement.version
            self._draw_routes()

    def _draw_routes(self, must_compare: bool = False) -> None:
        """Pass the announcements on. If the routes are new, list our messages, as some took the old ones."""
        before = self._routes
        self._routes = SiteMap(self._process, self._announcements)
        for link, history in self._histories.items():
            for announcement in self._routes.reached:
                if history.told.get(announcement.process, -1) < announcement.version:
                    history.told[announcement.process] = announcement.version
                    self._send(link, Kind.ANNOUNCEMENT, announcement.encode())
        if must_compare or (before.links, before.senders) != (self._routes.links, self._routes.senders):
            self._asked.clear()
            self._offer(list(self._log.messages))
        for name, neighbour in self._membership.neighbours.items():
            theirs = self._announcements.get(neighbour.status.process)
            if theirs and neighbour.link:
                self._membership.hear_progress(name, theirs.came_to)

    # Messages

    def _hear_message(self, link: Link, message: Relayed) -> None:
        unchecked = self._histories[link].unchecked
        if len(unchecked) > MOST_UNCHECKED:
            raise BadFrameError("it sent rounds without waiting for ours")
        unchecked.append(message)
        self._check_messages(link)

    def _check_messages(self, link: Link) -> None:
        """Take in those of a link's messages that we can judge by now. A bad one closes the link."""
        history = self._histories[link]
        messages = history.unchecked
        history.unchecked = []
        for message in messages:
            if link.is_closed:
                return
            if not self._can_judge(message.header):
                history.unchecked.append(message)
            elif message.header.name not in self._log.messages and self._accepts(link, message):
                self._log.add(message)
                self._pass_on(message, came_by=link)

    def _can_judge(self, header: RelayHeader) -> bool:
        """Whether to judge a message now. One that looks wild waits for our own round, which may move as far."""
        if header.stream not in self._streams:  # the method has not started
            return False
        has_come_there = header.name.position <= self._membership.position
        if has_come_there or self._membership.phase is Phase.AVERAGING:
            return True
        reading = header.reading
        looks_wild = reading.is_bounded and reading.is_wild_to(self._runner.gauge.reading)
        return not looks_wild

    def _accepts(self, link: Link, message: Relayed) -> bool:
        """Whether a message is sound. A neighbour answers for those that it passes on, as they are in its point too."""
        header = message.header
        if not self._membership.accuse_if_unsound(link, header.reading):
            try:
                decode_relayed(self._streams[header.stream].channel, message)  # only to check it
            except BadFrameError as error:
                self._membership.reject(link, str(error))
        if header.agent == link.agent and not link.is_closed:
            self._membership.hear_progress(link.name, header.name.step, header.reading)
        return not link.is_closed

    def _pass_on(self, message: Relayed, came_by: Link) -> None:
        """Push a message down its tree. One that we had to ask for is off its route, and so is only offered."""
        name = message.header.name
        children = self._routes.children(name.sender)
        if children is None or name in self._asked:
            self._asked.discard(name)
            self._offer([name], came_by)
            return
        for link, history in self._histories.items():
            if history.process in children and link is not came_by:
                self._push(link, message)

    def _offer(self, names: list[MessageName], came_by: Link | None = None) -> None:
        for link in self._histories:
            if names and link is not came_by:
                self._send(link, Kind.INVENTORY, Inventory(has=names).encode())

    def _hear_inventory(self, link: Link, inventory: Inventory) -> None:
        for name in inventory.wants:
            if message := self._log.messages.get(name):
                self._push(link, message)
        if wanted := [name for name in inventory.has if self._log.wants(name) and name not in self._asked]:
            self._asked.update(wanted)
            self._send(link, Kind.INVENTORY, Inventory(wants=wanted).encode())

    def _push(self, link: Link, message: Relayed) -> None:
        self._send(link, Kind.RELAYED, message.header.encode() + message.body)
        self._streams[message.header.stream].traffic.bytes_sent += len(message.body)

    # Seals

    def _seal(self, step: int) -> None:
        """Seal the rounds that every sound neighbour has left behind, and forget their messages."""
        # A neighbour may trail by the allowed gap without skipping, and its message is due a round and a lag later.
        latest = self._membership.widest_gap + self._runner.model.round_steps + self._runner.lag
        if not self._log.seal_up_to(step - latest):
            return
        self._tell_seal()
        for link in self._histories:
            self._compare_seals(link)
        self._log.trim(self._routes.senders, room=self._dispatcher.limits[Kind.POINT])

    def _tell_seal(self) -> None:
        for link, history in self._histories.items():
            if history.told_seal is not self._log.seal:
                history.told_seal = self._log.seal
                self._send(link, Kind.SEAL, self._log.seal.encode())

    def _hear_seal(self, link: Link, seal: Seal) -> None:
        history = self._histories[link]
        history.seals = last_seals(history.seals, seal)
        self._log.release(link.name, seal.step)
        self._compare_seals(link)

    def _compare_seals(self, link: Link) -> None:
        """Note whether the neighbour's point is to replace ours, by the last step that both have sealed."""
        their_seals = self._histories[link].seals
        if common_steps := their_seals.keys() & self._log.seals.keys():
            ours = self._log.seals[max(common_steps)]
            theirs = their_seals[max(common_steps)]
            is_better = (theirs.count, theirs.digest) > (ours.count, ours.digest)
            link.has_better_point = theirs.digest != ours.digest and is_better

    # Frames

    def _hear(self, hear: Callable[[Link, bytes], None], peer: Peer, payload: bytes) -> None:
        neighbour = self._membership.neighbours.get(peer.name)
        if neighbour and neighbour.link:  # else we have closed it, and the neighbour did not know yet
            link = neighbour.link
            self._follow_membership()
            hear(link, payload)
            self._runner.act()

    def _send(self, link: Link, kind: Kind, payload: bytes) -> None:
        if not link.is_closed:
            self._dispatcher.send(self._dispatcher.connected[link.name], kind, payload)
