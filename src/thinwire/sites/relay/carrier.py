"""Checks relayed messages, passes them on, and fills the gaps that a change of links leaves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from thinwire.exchange.soundness import NOT_FINITE, WILD
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.membership import SLACK, Phase
from thinwire.sites.messages import Inventory, MessageName, RelayHeader, Seal, Standing
from thinwire.sites.neighbour import Link
from thinwire.sites.relay.log import Message, last_seals
from thinwire.sites.relay.routes import Routes
from thinwire.sites.runner import MembershipRunner

MOST_UNCHECKED = 2**16


class Stream(Protocol):
    """What the carrier needs of the stream that a message belongs to."""

    def require_sound(self, message: Message) -> None: ...
    def count_sent(self, message: Message) -> None: ...


@dataclass
class Contact:
    """What has crossed one link."""

    process: str
    told: dict[str, int] = field(default_factory=dict)
    """For each process, the version of its `Standing` that the neighbour has."""
    seals: dict[int, Seal] = field(default_factory=dict)
    """The neighbour's last few."""
    told_seal: Seal | None = None
    unchecked: list[Message] = field(default_factory=list)
    """What it has sent that we cannot judge yet."""


class Carrier:
    """Carries the relayed messages of all streams, on the links that the membership keeps open."""

    def __init__(self, dispatcher: Dispatcher, runner: MembershipRunner) -> None:
        self._dispatcher = dispatcher
        self._runner = runner
        self._membership = runner.membership
        self._log = runner.membership.relayed
        self._process = runner.membership.process
        self._streams: dict[int, Stream] = {}
        self._contacts: dict[Link, Contact] = {}
        self._standings: dict[str, Standing] = {}
        self._routes = Routes(self._process, {})
        self._asked: set[MessageName] = set()
        hearers: dict[Kind, Callable[[Link, bytes], None]] = {
            Kind.RELAYED: lambda link, data: self._hear_message(link, Message(*RelayHeader.decode(data))),
            Kind.STANDING: lambda link, data: self._hear_standing(link, Standing.decode(data)),
            Kind.INVENTORY: lambda link, data: self._hear_inventory(link, Inventory.decode(data)),
            Kind.SEAL: lambda link, data: self._hear_seal(link, Seal.decode(data)),
        }
        for kind, hear in hearers.items():
            dispatcher.handlers[kind] = partial(self._hear, hear)
        dispatcher.on_tick.append(lambda waiting_since: self._tick())

    # What a stream calls

    def add_stream(self, number: int, stream: Stream) -> None:
        self._log.is_used = True
        self._streams[number] = stream

    def send(self, message: Message) -> None:
        """Start one of our own messages on its way."""
        self._follow_membership()
        self._log.add(message)
        for link in self._contacts:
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

    def _is_awaited(self, site: Standing, ours: MessageName) -> bool:
        """Whether a site has yet to come to where we sent `ours`. As in `Membership`, no cycle can wait so."""
        waits_for_mean = site.mean is not None and site.mean >= self._membership.means
        if waits_for_mean or site.came_to >= ours.step:
            return False
        unchecked = [message.header.name for contact in self._contacts.values() for message in contact.unchecked]
        heard = [*self._log.newest.values(), *unchecked]
        return all(name.position < ours.position for name in heard if name.sender == site.sender)

    # Following the links

    def _tick(self) -> None:
        if self._log.is_used:
            self._follow_membership()
            for link in list(self._contacts):
                self._check_messages(link)
            self._follow_membership()  # a check may have closed a link

    def _follow_membership(self) -> None:
        """Tell the others if our links or our standing have changed."""
        self._runner.act()
        membership = self._membership
        links = membership.links
        has_other_links = links != list(self._contacts)
        if has_other_links:
            known = self._contacts
            self._contacts = {link: known.get(link) or self._new_contact(link) for link in links}
        last = self._standings.get(self._process)
        ours = Standing(
            process=self._process,
            version=last.version if last else 0,
            neighbours=sorted(contact.process for contact in self._contacts.values()),
            sender=self._log.sender,
            came_to=membership.came_to,
            mean=membership.means if membership.phase is Phase.AVERAGING else None,
        )
        if ours != last or has_other_links:  # a link that has opened anew has lost all that was under way on it
            self._standings[self._process] = ours.model_copy(update={"version": ours.version + 1})
            self._draw_routes(must_compare=has_other_links)
        self._tell_seal()

    def _new_contact(self, link: Link) -> Contact:
        return Contact(self._membership.neighbours[link.name].status.process)

    def _hear_standing(self, link: Link, standing: Standing) -> None:
        known = self._standings.get(standing.process)
        if standing.process != self._process and (not known or known.version < standing.version):
            self._standings[standing.process] = standing
            self._contacts[link].told[standing.process] = standing.version
            self._draw_routes()

    def _draw_routes(self, must_compare: bool = False) -> None:
        """Pass the standings on. If the routes are new, list our messages, as some may have gone along the old ones."""
        before = self._routes
        self._routes = Routes(self._process, self._standings)
        for link, contact in self._contacts.items():
            for standing in self._routes.reached:
                if contact.told.get(standing.process, -1) < standing.version:
                    contact.told[standing.process] = standing.version
                    self._send(link, Kind.STANDING, standing.encode())
        if must_compare or (before.links, before.senders) != (self._routes.links, self._routes.senders):
            self._asked.clear()
            self._offer(list(self._log.messages))
        for name, neighbour in self._membership.neighbours.items():
            theirs = self._standings.get(neighbour.status.process)
            if theirs and neighbour.link:
                self._membership.hear_progress(name, theirs.came_to)

    # Messages

    def _hear_message(self, link: Link, message: Message) -> None:
        unchecked = self._contacts[link].unchecked
        if len(unchecked) > MOST_UNCHECKED:
            raise BadFrameError("it sent rounds without waiting for ours")
        unchecked.append(message)
        self._check_messages(link)

    def _check_messages(self, link: Link) -> None:
        """Take in those of a link's messages that we can judge by now. A bad one closes the link."""
        contact = self._contacts[link]
        messages = contact.unchecked
        contact.unchecked = []
        for message in messages:
            if link.is_closed:
                return
            if not self._can_judge(message.header):
                contact.unchecked.append(message)
            elif message.header.name not in self._log.messages and self._accepts(link, message):
                self._log.add(message)
                self._pass_on(message, came_by=link)

    def _can_judge(self, header: RelayHeader) -> bool:
        """Whether to judge a message now. One that looks wild waits for our own round, which may move as far."""
        if header.stream not in self._streams:  # the method has not started
            return False
        is_early = header.name.position > self._membership.position and self._membership.phase is not Phase.AVERAGING
        return not (is_early and header.reading.is_bounded and header.reading.is_wild_to(self._runner.gauge.reading))

    def _accepts(self, link: Link, message: Message) -> bool:
        """Whether a message is sound. A neighbour answers for those that it passes on, as they are in its point too."""
        header = message.header
        if not header.reading.is_bounded:
            self._membership.accuse(link, NOT_FINITE)
        elif header.reading.is_wild_to(self._runner.gauge.reading):
            self._membership.accuse(link, WILD)
        else:
            try:
                self._streams[header.stream].require_sound(message)
            except BadFrameError as error:
                self._membership.reject(link, str(error))
        if header.agent == link.agent and not link.is_closed:
            self._membership.hear_progress(link.name, header.name.step, header.reading)
        return not link.is_closed

    def _pass_on(self, message: Message, came_by: Link) -> None:
        """Push a message down its tree. One that we had to ask for is off its route, and so is only offered."""
        name = message.header.name
        children = self._routes.children(name.sender)
        if children is None or name in self._asked:
            self._asked.discard(name)
            self._offer([name], came_by)
            return
        for link, contact in self._contacts.items():
            if contact.process in children and link is not came_by:
                self._push(link, message)

    def _offer(self, names: list[MessageName], came_by: Link | None = None) -> None:
        for link in self._contacts:
            if names and link is not came_by:
                self._send(link, Kind.INVENTORY, Inventory(has=names).encode())

    def _hear_inventory(self, link: Link, inventory: Inventory) -> None:
        for name in inventory.wants:
            if message := self._log.messages.get(name):
                self._push(link, message)
        if wanted := [name for name in inventory.has if self._log.wants(name) and name not in self._asked]:
            self._asked.update(wanted)
            self._send(link, Kind.INVENTORY, Inventory(wants=wanted).encode())

    def _push(self, link: Link, message: Message) -> None:
        self._send(link, Kind.RELAYED, message.header.encode() + message.body)
        self._streams[message.header.stream].count_sent(message)

    # Seals

    def _seal(self, step: int) -> None:
        """Seal the rounds that every sound neighbour has left behind, and forget their messages."""
        runner = self._runner
        if not self._log.seal_up_to(step - SLACK - 5 * runner.lag - 2 * runner.model.round_steps):
            return
        self._tell_seal()
        for link in self._contacts:
            self._compare_seals(link)
        self._log.trim(self._routes.senders, room=self._dispatcher.limits[Kind.POINT])

    def _tell_seal(self) -> None:
        for link, contact in self._contacts.items():
            if contact.told_seal is not self._log.seal:
                contact.told_seal = self._log.seal
                self._send(link, Kind.SEAL, self._log.seal.encode())

    def _hear_seal(self, link: Link, seal: Seal) -> None:
        contact = self._contacts[link]
        contact.seals = last_seals(contact.seals, seal)
        self._log.release(link.name, seal.step)
        self._compare_seals(link)

    def _compare_seals(self, link: Link) -> None:
        """Note whether the neighbour's point is to replace ours, by the last step that both have sealed."""
        their_seals = self._contacts[link].seals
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
