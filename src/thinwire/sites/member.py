"""A site's part in training: opening links, giving and taking a point, and waiting without deadlock.

Every site comes to the same `send`s in the same order, and its *position* is the last that it has come to. A site waits
only for a neighbour whose position is before its own, and tells its own before it waits. So no cycle of sites can wait
on each other, however their links opened.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from torch import Tensor

from thinwire.errors import RunError
from thinwire.link_events import FINISHED, LinkEvent
from thinwire.sites.frames import BadFrameError, Kind
from thinwire.sites.messages import ROUND, TAG, Offer, Passed, Position, Ready, RoundHeader, Want, split, tensors_like
from thinwire.sites.peers import Peer, Peers
from thinwire.transport.tensors import Tensors, pack

log = logging.getLogger("thinwire.sites")

MOST_STREAMS = 2**14
SLACK = 5
"""The steps by which a site may trail a neighbour, beyond what `lag` explains, before it skips ahead."""


class Point(NamedTuple):
    step: int
    x: Tensor | None


class LostError(RunError):
    """This site cannot go on without those that it has lost."""


@dataclass(eq=False)
class Link:
    peer: Peer
    theirs: Offer
    is_low: bool
    is_founding: bool
    """Whether both ends' copies hold the starting point."""
    inbox: dict[int, deque[tuple[RoundHeader, bytes]]] = field(default_factory=lambda: defaultdict(deque))
    untried: set[int] = field(default_factory=set)
    """The streams whose first round is not done."""
    position: Position = (0, 0)
    told: Position = (0, 0)
    told_at: float = 0.0
    lead: int = 0
    """By how many steps the neighbour was ahead in the last round."""
    paused_for: int = -1
    """The number of the last mean that the neighbour has stopped to wait for."""


@dataclass
class _Talk:
    """What has been said on a connection before its link opens."""

    ready: Ready | None = None
    ours: Offer | None = None
    theirs: Offer | None = None
    has_told_ready: bool = False
    want: Want | None = None
    is_asked: bool = False
    answer: bytes | None = None


class Member:
    """Call `found` if this site is a founder, then `tend` between steps, and `join` whenever that says so."""

    def __init__(self, peers: Peers, name: str, agent: int, timeout: float) -> None:
        """`name` is this process's own: a site that restarts has another."""
        self.peers, self.name, self._agent, self.timeout = peers, name, agent, timeout
        self.links: dict[Peer, Link] = {}
        self.position: Position = (0, 0)
        self.step = self.means = 0
        self.facts: str | None = None
        """The digest of the agreed facts, once they are."""
        self.point: Callable[[], Tensor] | None = None
        """Gives a neighbour our point, once we have one."""
        self.tensors: Tensors = {}
        """The model's, for a neighbour whose own differ."""
        self.on_event: Callable[[LinkEvent], None] = lambda event: None
        self.has_missed_round = False
        self._talks = defaultdict[Peer, _Talk](_Talk)
        peers.on_fault = self._note_fault
        peers.handlers |= {Kind.READY: self._hear_ready, Kind.OFFER: self._hear_offer, Kind.WANT: self._hear_want}
        peers.handlers |= {Kind.TENSORS: self._hear_tensors, Kind.ROUND: self._hear_round}
        peers.handlers[Kind.POSITION] = self._hear_position

    @property
    def ready(self) -> dict[Peer, int]:
        """The neighbours that have a point, each with its step when it said so."""
        return {peer: talk.ready.step for peer, talk in self._talks.items() if talk.ready}

    def found(self, founders: list[str], start: int | None, patience: float) -> None:
        """Open the links to the other founders before the first step, so that no round is left out."""
        peers, began = self.peers, self.peers.now()
        while True:
            self._answer()
            self._offer(start)
            awaited = {*founders} & {*peers.lines.neighbours} - {peer.name for peer in self.links}
            waited = peers.now() - began
            if not awaited or waited > (self.timeout if awaited & peers.connected.keys() else patience):
                break
            peers.listen()
        for peer, talk in list(self._talks.items()):
            if talk.ours and peer not in self.links:
                peers.drop(peer, "it did not start in time")

    def tend(self, may_join: bool = True) -> bool:
        """Answer the neighbours, and open new links. Returns whether this site is cut off, and must `join`."""
        self.peers.listen(0)
        self._answer()
        if may_join and not self.links and (self.has_missed_round or self.peers.connected or not self.point):
            return True
        self._offer(None)
        for link in self.links.values():
            if self.is_paused(link) and self.peers.now() - link.told_at > self.timeout / 4:
                self._tell(link)
        return False

    def join(self, like: Tensor | None, is_stopped: Callable[[], bool] = bool) -> Point | None:
        """Wait for a link. If a neighbour is ahead, or we have no point, returns its point, to start afresh from.

        Without one to be `like`, no point is taken.
        """
        peers, taken, began = self.peers, None, self.peers.now()
        while not self.links and not is_stopped():
            self._answer()
            ready = self.ready
            donor = max(ready, key=ready.__getitem__, default=None)
            if donor and like is not None and taken is None and (ready[donor] > self.step or not self.point):
                if answer := self.ask(donor, [], {"x": like}):
                    taken = Point(answer[0], x := answer[1]["x"].to(like.device))
                    self.step, self.point, began = taken.step, x.clone, peers.now()
                continue
            self._offer(None)
            if not self.links and peers.now() - began > self.timeout:
                reasons = peers.missing() or "Its neighbours are connected, but are not training"
                raise LostError(f"this site has had no link for {self.timeout:g} seconds. {reasons}")
            if not self.links:
                peers.listen()
        self.has_missed_round = False
        return taken

    def ask(self, peer: Peer, names: list[str], template: Tensors) -> tuple[int, Tensors] | None:
        """A neighbour's step with its tensors of these names, or with its point. None if its link closes first."""
        talk, began = self._talks[peer], self.peers.now()
        talk.is_asked = True
        self.peers.send(peer, Kind.WANT, Want(names=names).encode())
        while talk.answer is None and not peer.cause:
            self._answer()
            self.drop_if_late(peer, began, "the model")
            self.peers.listen()
        payload, talk.answer = talk.answer, None
        try:
            if payload is not None:
                (step,), data = split(TAG, payload)
                if step >= 2**32:
                    raise BadFrameError("it sent a damaged step")
                return step, tensors_like(template, data)
        except BadFrameError as error:
            self.peers.drop(peer, str(error))
        return None

    def step_to_skip_to(self, lag: int) -> int:
        """Parts that were cut off from each other have counted on apart. The one behind takes the later step."""
        slack = SLACK + 4 * lag
        ahead = (link.position[0] for link in self.links.values() if link.lead > slack)
        return max((step for step in ahead if step > self.step + slack), default=self.step)

    def may_wait_for(self, link: Link) -> bool:
        """A new link holds nobody up, but a site that has no other would be training alone."""
        is_new = link.untried and not all(other.untried for other in self.links.values())
        return link.position < self.position and not (is_new or link.peer.cause or self.is_paused(link))

    def wait(self) -> None:
        for link in self.links.values():
            if link.told < self.position:
                self._tell(link)
        self.peers.listen()

    def is_paused(self, link: Link) -> bool:
        return link.paused_for >= self.means

    def drop_if_late(self, peer: Peer, since: float, what: str) -> None:
        if self.peers.now() - max(since, peer.heard_at) > self.timeout:
            self.peers.drop(peer, f"{what} was {self.timeout:g} seconds late")

    def link_of(self, peer: Peer) -> Link:
        if peer not in self.links:
            raise BadFrameError("it sent a frame before its link was open")
        return self.links[peer]

    def drop_all(self, cause: str) -> None:
        for peer in [peer for peer, talk in self._talks.items() if talk.has_told_ready]:
            self.peers.drop(peer, cause)
        self.position, self.has_missed_round = (0, 0), True

    def serve(self) -> None:
        """For the time before training, when a neighbour may ask for the model."""
        for peer, talk in self._talks.items():
            if talk.want and all(name in self.tensors for name in talk.want.names) and (talk.want.names or self.point):
                tensors = {name: self.tensors[name].clone() for name in talk.want.names}
                if not tensors and self.point:
                    tensors = {"x": self.point()}
                self.peers.send(peer, Kind.TENSORS, TAG.pack(self.step) + pack(tensors))
                talk.want = None

    def _answer(self) -> None:
        self.serve()
        for peer in list(self.peers.connected.values()):
            talk = self._talks[peer]
            if talk.ready and self.facts is not None and talk.ready.facts != self.facts:
                self.peers.drop(peer, "it belongs to a run that began apart from ours. Restart one with --overwrite")
            elif self.point and self.facts is not None and not talk.has_told_ready:
                talk.has_told_ready = True
                self.peers.send(peer, Kind.READY, Ready(step=self.step, facts=self.facts).encode())

    def _offer(self, start: int | None) -> None:
        for peer, talk in self._talks.items():
            if talk.ready and talk.has_told_ready and not talk.ours:
                talk.ours = Offer(member=self.name, agent=self._agent, start=start, means=self.means)
                self.peers.send(peer, Kind.OFFER, talk.ours.encode())
                self._open(peer, talk)

    def _open(self, peer: Peer, talk: _Talk) -> None:
        if (ours := talk.ours) and (theirs := talk.theirs):
            is_low = (ours.agent, ours.member) < (theirs.agent, theirs.member)
            link = Link(peer, theirs, is_low, ours.start is not None and ours.start == theirs.start)
            # In the order of the agents, so that sums round alike in every run.
            self.links = dict(sorted((self.links | {peer: link}).items(), key=lambda item: item[1].theirs.agent))
            self._record(peer.name, "opened", "", is_usual=not self.step)

    def _tell(self, link: Link) -> None:
        link.told, link.told_at = self.position, self.peers.now()
        self.peers.send(link.peer, Kind.POSITION, Passed(position=self.position).encode())

    def _hear_ready(self, peer: Peer, payload: bytes) -> None:
        self._talks[peer].ready = Ready.decode(payload)

    def _hear_offer(self, peer: Peer, payload: bytes) -> None:
        talk = self._talks[peer]
        if talk.theirs or not talk.ready:
            raise BadFrameError("it offered a link out of turn")
        talk.theirs = Offer.decode(payload)
        self._open(peer, talk)

    def _hear_want(self, peer: Peer, payload: bytes) -> None:
        self._talks[peer].want = Want.decode(payload)

    def _hear_tensors(self, peer: Peer, payload: bytes) -> None:
        talk = self._talks[peer]
        if not talk.is_asked:
            raise BadFrameError("it sent a model that was not asked for")
        talk.is_asked, talk.answer = False, payload

    def _hear_round(self, peer: Peer, payload: bytes) -> None:
        link, (fields, body) = self.link_of(peer), split(ROUND, payload)
        header = RoundHeader(*fields)
        if len(link.inbox[header.stream]) > 1 or len(link.inbox) > MOST_STREAMS:
            raise BadFrameError("it sent rounds without waiting for ours")
        link.inbox[header.stream].append((header, body))
        if header.number:  # a round follows the row that opens a stream
            link.position = header.step, header.purpose

    def _hear_position(self, peer: Peer, payload: bytes) -> None:
        self.link_of(peer).position = Passed.decode(payload).position

    def _note_fault(self, name: str, peer: Peer | None) -> None:
        was_open = peer in self.links
        if peer:
            self._talks.pop(peer, None)
            self.links = {other: link for other, link in self.links.items() if other is not peer}
        cause = self.peers.faults[name]
        self._record(name, "closed" if was_open else "failed", cause, is_usual=FINISHED in cause)

    def _record(self, neighbour: str, event: str, cause: str, is_usual: bool) -> None:
        words = (
            f"no link to {neighbour}" if event == "failed" else f"the link to {neighbour} {event} at step {self.step}"
        )
        log.log(logging.INFO if is_usual else logging.WARNING, "%s", ": ".join(filter(None, [words, cause])))
        self.on_event(
            LinkEvent(datetime.now(UTC).isoformat(timespec="milliseconds"), self.step, neighbour, event, cause)
        )
