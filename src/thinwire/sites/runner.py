"""Runs a site's `Membership` over its connections: frames become its inputs, and its actions become frames."""

import logging
from collections.abc import Callable
from functools import partial

from thinwire.exchange.soundness import Gauge
from thinwire.link_events import FINISHED, LinkEvent
from thinwire.log_lines import time_now
from thinwire.sites.actions import HangUp, Report, Send
from thinwire.sites.dispatcher import Dispatcher, Peer
from thinwire.sites.frames import Kind
from thinwire.sites.membership import Membership, Rules
from thinwire.sites.messages import (
    AskPoint,
    Mean,
    PointFacts,
    RoundHeader,
    Status,
    Stopped,
    Sum,
    Uneven,
    Waiting,
    note_and_tensors,
)
from thinwire.sites.model import SiteModel
from thinwire.sites.neighbour import Link
from thinwire.teams.team import IsStopped, never

log = logging.getLogger("thinwire.sites")

HEARERS: dict[Kind, Callable[[Membership, str, bytes], None]] = {
    Kind.STATUS: lambda site, name, data: site.hear_status(name, Status.decode(data)),
    Kind.ROUND: lambda site, name, data: site.hear_round(name, *RoundHeader.decode(data)),
    Kind.ASK_POINT: lambda site, name, data: site.hear_ask(name, AskPoint.decode(data)),
    Kind.POINT: lambda site, name, data: site.hear_point(name, *note_and_tensors(PointFacts, data)),
    Kind.WAITING: lambda site, name, data: site.hear_waiting(name, Waiting.decode(data)),
    Kind.SUM: lambda site, name, data: site.hear_sum(name, *note_and_tensors(Sum, data)),
    Kind.MEAN: lambda site, name, data: site.hear_mean(name, *note_and_tensors(Mean, data)),
    Kind.UNEVEN: lambda site, name, data: site.hear_uneven(Uneven.decode(data)),
    Kind.STOPPED: lambda site, name, data: site.hear_stopped(Stopped.decode(data)),
}
LOG_LINES = {
    "opened": "the link to {site} opened at step {step}",
    "closed": "the link to {site} closed at step {step}",
    "failed": "no link to {site}",
    "broke": "this site's model broke at step {step}, and it will take a neighbour's",
    "stopped": "{site} has stopped, and sites that still have a link go on without its data",
}


class MembershipRunner:
    """Feeds the membership with frames and the time, and waits for as long as it says."""

    def __init__(self, dispatcher: Dispatcher, rules: Rules, gauge: Gauge) -> None:
        self._dispatcher = dispatcher
        self._timeout = rules.timeout
        self.name = rules.name
        self.lag = rules.lag
        self.gauge = gauge
        self.model = SiteModel()
        self.membership = Membership(rules, self.model, gauge, dispatcher.missing)
        self.on_event: Callable[[LinkEvent], None] = lambda event: None
        for kind in HEARERS:
            dispatcher.handlers[kind] = partial(self._hear, kind)
        dispatcher.on_connect.append(lambda peer: self.membership.connected(peer.name))
        dispatcher.on_fault = self._note_fault
        dispatcher.on_tick.append(self._tick)

    @property
    def degree(self) -> int:
        """How many neighbours the sites file gives us."""
        return len(self._dispatcher.endpoint.neighbours)

    def listen(self) -> None:
        """Take in what has come, without waiting."""
        self._wait(lambda: True)

    def wait_for_round(self, link: Link, stream: int) -> None:
        """Wait until the neighbour's round has come, or there is no reason to wait for it."""

        def is_over() -> bool:
            return bool(link.inbox[stream]) or not self.membership.may_wait_for(link)

        if not is_over():
            self.membership.tell_position()
            self._wait(is_over)

    def settle(self, is_stopped: IsStopped = never) -> None:
        """Wait for as long as the membership's phase says, and then bring the model to its step and point."""
        membership = self.membership
        self._wait(lambda: not membership.is_waiting or is_stopped())
        taken, failure = membership.collect()
        self.model.jump_to(membership.step)
        if taken is not None:
            self.model.rejoin(taken.tensors, taken.had_broken)
        if failure:
            raise failure

    def require_no_mean_at(self, name: str) -> None:
        """In lockstep, fail if this neighbour waits for a mean while we wait for its next step."""
        self.membership.call_off_mean_at(name)
        self.act()
        _, failure = self.membership.collect()
        if failure:
            raise failure

    def act(self) -> None:
        """Carry out what the membership has decided."""
        while self.membership.actions:
            match self.membership.actions.pop(0):
                case Send(name, kind, payload) if name in self._dispatcher.connected:
                    self._dispatcher.send(self._dispatcher.connected[name], kind, payload)
                case HangUp(name, cause) if name in self._dispatcher.connected:
                    self._dispatcher.drop(self._dispatcher.connected[name], cause)
                case Report(site, event, cause):
                    self._record(site, event, cause)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        self.act()
        self._dispatcher.wait(is_over)

    def _hear(self, kind: Kind, peer: Peer, payload: bytes) -> None:
        HEARERS[kind](self.membership, peer.name, payload)
        self.act()

    def _tick(self, waiting_since: float) -> None:
        """Hang up on neighbours that are stuck in a step, and let the membership draw its conclusions.

        A neighbour that runs tells us so well within our timeout.
        """
        self.act()
        now = self._dispatcher.now()
        for name in list(self.membership.neighbours):
            peer = self._dispatcher.connected[name]
            if now - max(waiting_since, peer.heard_at) > self._timeout:
                self._dispatcher.drop(peer, f"its next step was {self._timeout:g} seconds late")
        self.membership.advance(now)
        self.act()

    def _note_fault(self, name: str, peer: Peer | None) -> None:
        if peer:
            self.membership.disconnected(name, peer.cause)
            self.act()
        else:
            self._record(name, "failed", self._dispatcher.faults[name])

    def _record(self, site: str, event: str, cause: str) -> None:
        step = self.membership.step
        line = LOG_LINES[event].format(site=site, step=step)
        is_usual = FINISHED in cause or (event == "opened" and not step)
        log.log(logging.INFO if is_usual else logging.WARNING, "%s", f"{line}: {cause}" if cause else line)
        self.on_event(LinkEvent(time_now(), step, site, event, cause))
